"""`outliers`: measure a model in memory, or several by name."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..api import disabled
from ..data.corpus import Corpus, Ids
from ..errors import InputError
from ..ghost import borrowed, context_of, inner_model, is_own
from ..loading.loader import Loader, require_no_loading, sequence_length
from ..loading.source import Source
from ..options import Json, Measuring, Name, Outliers, SideBySide, require_number, takes
from ..output import figures
from ..output.figures import shown_in_notebooks
from ..output.files import json_ready
from ..quantizing.engine import engine_of, read_record
from ..randomness import keeping_random_state
from ..refitting.refit import refit_for_a_command
from ..running import perplexity_of, scores_of
from ..saving.folding import is_folded, stock_softmax_refusal
from ..saving.installing import ghost_attached, requested_record
from .measure import measure, measure_on_inputs, only_backbone
from .report import figure_of, tables

log = logging.getLogger(__name__)


@takes(Outliers)
@keeping_random_state()
def outliers(options: Outliers) -> Json:
    """Measure a model's outliers, its attention sinks and what quantization would cost it.

    The model is measured as it is, wrapped or not, and is left as it was.

    Returns:
        A dictionary, as `--json` prints it for one model: `perplexity`, `max_inf_norm`, `mean_kurtosis`,
        `first_token_attention`, `ghost_attention` and more, with the same for each of its `layers`. A notebook shows it
        as a table and a figure.

    Raises:
        UnsupportedModelError: Text is given to a model that is no causal or masked language model.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> ghostprefix.outliers(model, tokenizer, "my-text.txt")["max_inf_norm"]
        >>> ghostprefix.outliers(my_gpt, ids)
        >>> ghostprefix.outliers(my_vit, inputs=(images,))
    """
    model, tokenizer, data, other = options.model, options.tokenizer, options.data, options.calibration_data
    if isinstance(tokenizer, Tensor):
        tokenizer, data = None, tokenizer
    if tokenizer is not None and not callable(tokenizer):
        raise InputError(f"{tokenizer!r} is not a tokenizer. To measure on a file, pass it as `data`.")
    if not isinstance(model, nn.Module):
        if isinstance(data, Tensor) or options.inputs is not None or options.blocks is not None:
            raise InputError(
                "ids, `inputs` and `blocks` are for a model in memory. `ghostprefix.load` opens one by its name."
            )
        return _shown(side_by_side([model], options, tokenizer)[0])
    require_no_loading(options, "outliers")
    if options.inputs is not None:
        if any(each is not None for each in (tokenizer, data, other)):
            raise InputError("give either `inputs` or text, and not both.")
        with _as_it_is(model) as plain:
            return _shown(measure_on_inputs(plain, options.inputs, options.blocks))
    context = None if is_own(model) else context_of(only_backbone(model).module.config)
    if isinstance(data, Tensor):
        if not isinstance(other, Tensor | None):
            raise InputError("beside a tensor of ids, `calibration_data` must be ids too.")
        require_number("the tokens in a row", data.shape[-1], 2)
        data, other = Ids(data, context), None if other is None else Ids(other, context)
    elif tokenizer is None:
        raise InputError("a model in memory needs its tokenizer, a tensor of ids, or `inputs`.")
    else:
        data, other = _texts(options, tokenizer, context)
    with _as_it_is(model) as plain:
        found = measure(plain, tokenizer, data, other=other, blocks=options.blocks, shows_progress=options.progress)
    return _shown(found | {"data": data.summary()})


def side_by_side(names: Sequence[Name], options: Measuring, tokenizer: Any = None) -> list[Json]:
    """Measure several models by name. With `compare`, each is measured both without and with the ghost."""
    compare, plot = (options.compare, options.plot) if isinstance(options, SideBySide) else (False, None)
    loading = Loader.of(options, ghost=compare or None)
    figures.require_figure_path(plot)
    sources, tasks = [loading.open(name) for name in names], []
    has_int8 = any(source.is_int8 for source in sources)
    if has_int8 and (compare or plot):
        raise InputError("an int8 model is only scored. Leave out --compare and --plot.")
    if has_int8 and len(sources) == 1:
        try:
            sources.insert(0, loading.open(read_record(sources[0])["location"]))
        except InputError as error:
            log.warning("It is scored without its source, which you can name before it: %s", error)
    for source in sources:  # all that can fail early does
        if loading.ghosts(source):
            loading.require_support(source)
        if compare and is_folded(source.config):
            raise stock_softmax_refusal(source.name)
        its_tokenizer = tokenizer or source.tokenizer()
        tasks.append((source, its_tokenizer, *_texts(options, its_tokenizer, *(each.context for each in sources))))
    log.info("%s", tasks[0][2].describe())
    results = []
    for source, its_tokenizer, corpus, other in tasks:
        measured = partial(
            measure, tokenizer=its_tokenizer, corpus=corpus, other=other, shows_progress=options.progress
        )
        named = {"name": source.name, "data": corpus.summary()}
        if has_int8:
            results.append(_perplexity_alone(source, loading, corpus) | named)
            continue
        model = loading.model(source, n=loading.ghosts(source), default_dtype=loading.fast_dtype)
        if loading.refits(source):
            refit_for_a_command(model, its_tokenizer)
        with ghost_attached(model, source.record) if source.record and source.is_export else nullcontext():
            if compare:
                with disabled(model):  # which is not the stock model, if it was trained with the ghost
                    without = {"name": f"{source.name}, ghost off"} if source.saved_n else {}
                    results.append(measured(model) | named | without)
                named["name"] = f"{source.name} + ghost"
            results.append(measured(model) | named)
        del model  # before the next one loads
    if plot:
        figures.save(figure_of(results), plot)
    return results


def _texts(options: Measuring, tokenizer: Any, *contexts: int | None) -> tuple[Corpus, Corpus]:
    """Read the text to measure on, and other text to calibrate on."""
    read = partial(Corpus, tokenizer=tokenizer, seq_len=sequence_length(options.seq_len, *contexts), reading=options)
    corpus = read(options.data, max_tokens=options.tokens)
    if options.data is None and options.calibration_data is None:  # the built-in text goes on
        return corpus, read(None, max_tokens=corpus.tokens + options.tokens).part(len(corpus))
    return corpus, read(options.calibration_data, max_tokens=options.tokens)


def _perplexity_alone(source: Source, loading: Loader, corpus: Corpus) -> Json:
    """Score a model, which is all that can be done with an int8 graph."""
    corpus.require_vocabulary(source.vocab_size)
    if source.is_int8:
        n, score = read_record(source)["n"], perplexity_of(engine_of(source).logits, corpus.batches_to_score(1))
    else:
        n = source.saved_n
        score = scores_of(loading.model(source, n=n, default_dtype=loading.fast_dtype), corpus).perplexity
    return {"n": json_ready(n), "tokens": corpus.tokens, "perplexity": score}


@contextmanager
def _as_it_is(model: nn.Module) -> Iterator[nn.Module]:
    if is_own(model):
        model = inner_model(model)
        with borrowed(model):
            yield model
        return
    # An export's ghost token was left out of the corpus, so that it enters no statistic.
    record = requested_record(model, None)
    with nullcontext() if record.needs_hooks else ghost_attached(model, record):
        yield model


def _shown(result: Json) -> Json:
    return shown_in_notebooks(result, lambda x: tables([x]), lambda x: figure_of([x]) if "layers" in x else None)
