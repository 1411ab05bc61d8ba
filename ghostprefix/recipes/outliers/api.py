"""`outliers`: measure a model in memory, or several by name."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import defaults
from ...data.corpus import Corpus
from ...data.ids import Ids
from ...data.options import DataOptions
from ...errors import InputError
from ...ghost import Inputs, borrowed, context_of, inner_model, is_own
from ...models.blocks import Named
from ...models.loading import LoadOptions, sequence_length
from ...options import Options, require_whole
from ...output import figures
from ...output.notebook import shown_in_notebooks
from ...randomness import keeping_random_state
from ...wrapping.api import disabled, ghost_attached, requested_record
from ...wrapping.folding import is_folded, stock_softmax_refusal
from ..refit import refit_for_a_command
from . import plot as plotting
from . import scoring
from .measuring import measure, measure_on_inputs, only_backbone
from .tables import tables

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Text(Options):
    data: str | PathLike[str] | None
    calibration_data: str | PathLike[str] | None
    seq_len: int | None
    tokens: int
    text_column: str | None
    encoding: str | None

    def read(self, tokenizer: Any, *contexts: int | None) -> tuple[Corpus, Corpus]:
        """Read the text to measure on, and other text to calibrate on."""
        require_whole(1, tokens=self.tokens)
        seq_len = sequence_length(self.seq_len, defaults.OUTLIERS_SEQ_LEN, *contexts)

        def read(data: Any, tokens: int) -> Corpus:
            options = DataOptions() if data is None else DataOptions.among(vars(self))
            return Corpus.read(data, tokenizer, seq_len, options, max_tokens=tokens)

        corpus = Corpus.read(self.data, tokenizer, seq_len, DataOptions.among(vars(self)), max_tokens=self.tokens)
        if self.data is None and self.calibration_data is None:  # the built-in text goes on
            return corpus, read(None, corpus.tokens + self.tokens).part(len(corpus), None)
        return corpus, read(self.calibration_data, self.tokens)


@keeping_random_state()
def outliers(
    model: nn.Module | str | PathLike[str],
    tokenizer: Any = None,
    data: str | PathLike[str] | Tensor | None = None,
    *,
    inputs: Inputs | None = None,
    blocks: Named = None,
    calibration_data: str | PathLike[str] | Tensor | None = None,
    seq_len: int | None = None,
    tokens: int = defaults.OUTLIERS_TOKENS,
    text_column: str | None = None,
    encoding: str | None = None,
    progress: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Measure a model's outliers, its attention sinks and what quantization would cost it.

    The model is measured as it is, wrapped or not, and is left as it was. The last four arguments say how to load a
    name.

    Args:
        model: A model in memory, your own too, or a hub name or a folder.
        tokenizer: The tokenizer of a model in memory, or in its place a tensor of ids.
        data: A file, a folder, a hub data set, or a tensor of ids. The default is Python's reference text.
        inputs: In place of text, the arguments to call any model in memory with, such as images. A tuple or a dict.
        blocks: The modules whose outputs to measure, as for `Monitor`.
        calibration_data: Other text, from which some of the quantized figures take their ranges.
        seq_len: The most tokens in a sequence. The default is 256.
        tokens: About how many tokens to measure on at most.
        text_column: The column of `data` to read as plain text.
        encoding: The encoding of text files, if it is not UTF-8.
        progress: Show progress on stderr.
        dtype: The type to load the weights in: "auto", "float32", "bfloat16" or "float16".
        device: The device to run on, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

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
    arguments = dict(locals())
    if isinstance(tokenizer, Tensor):
        tokenizer, data = None, tokenizer
    if not isinstance(model, nn.Module):
        if isinstance(data, Tensor) or inputs is not None or blocks is not None:
            raise InputError(
                "ids, `inputs` and `blocks` are for a model in memory. `ghostprefix.load` opens one by its name."
            )
        return _shown(compare_outliers([model], **arguments)[0])
    LoadOptions.among(arguments).require_unused("outliers")
    if inputs is not None:
        if any(each is not None for each in (tokenizer, data, calibration_data)):
            raise InputError("give either `inputs` or text, and not both.")
        with _as_it_is(model) as plain:
            return _shown(measure_on_inputs(plain, inputs, blocks))
    context = None if is_own(model) else context_of(only_backbone(model).module.config)
    corpus: Corpus | Ids
    other: Corpus | Ids | None
    if isinstance(data, Tensor):
        if not isinstance(calibration_data, Tensor | None):
            raise InputError("beside a tensor of ids, `calibration_data` must be ids too.")
        corpus, other = Ids(data, context), None if calibration_data is None else Ids(calibration_data, context)
        require_whole(2, **{"the tokens in a row": data.shape[-1]})
    elif callable(tokenizer):
        corpus, other = _Text.among(arguments).read(tokenizer, context)
    else:
        raise InputError(f"a model in memory needs its tokenizer, a tensor of ids, or `inputs`. Not {tokenizer!r}.")
    with _as_it_is(model) as plain:
        found = measure(plain, tokenizer, corpus, other=other, blocks=blocks, progress=progress)
        return _shown({**found, "data": corpus.summary()})


@contextmanager
def _as_it_is(model: nn.Module) -> Iterator[nn.Module]:
    if is_own(model):
        with borrowed(model := inner_model(model)):
            yield model
        return
    # An export's ghost token was left out of the corpus, so that it enters no statistic.
    with nullcontext() if (record := requested_record(model, None)).needs_hooks else ghost_attached(model, record):
        yield model


def _shown(result: dict[str, Any]) -> dict[str, Any]:
    return shown_in_notebooks(
        result, lambda x: tables([x]), lambda x: plotting.figure_of([x]) if "layers" in x else None
    )


def compare_outliers(
    names: Sequence[str | PathLike[str]],
    *,
    tokenizer: Any = None,
    compare: bool = False,
    plot: Path | None = None,
    progress: bool = False,
    **arguments: Any,
) -> list[dict[str, Any]]:
    """Measure several models by name. `compare` measures each both without and with the ghost."""
    text, loading = _Text.among(arguments), LoadOptions.among(arguments | {"ghost": compare or None})
    if plot:
        figures.require_figure_path(plot)
    if tokenizer is not None and not callable(tokenizer):
        raise InputError(f"{tokenizer!r} is not a tokenizer. To measure on a file, pass it as `data`.")
    sources, tasks = [loading.open(name) for name in names], []
    if any(source.is_int8 for source in sources):
        if compare or plot:
            raise InputError("an int8 model is only scored. Leave out --compare and --plot.")
        return scoring.scores(sources, loading, lambda tokenizer, *contexts: text.read(tokenizer, *contexts)[0])
    for source in sources:  # all that can fail early does
        if loading.ghosts(source):
            loading.require_support(source)
        if compare and is_folded(source.config):
            raise stock_softmax_refusal(source.name)
        its_tokenizer = source.tokenizer() if tokenizer is None else tokenizer
        tasks.append((source, its_tokenizer, *text.read(its_tokenizer, *(each.context for each in sources))))
    log.info("%s", tasks[0][2].describe())

    results: list[dict[str, Any]] = []
    for source, its_tokenizer, corpus, other in tasks:
        model = loading.model(source, n=loading.ghosts(source), default_dtype=loading.fast_dtype)
        if loading.ghosts(source) and loading.refit and not source.saved_n:
            refit_for_a_command(model, its_tokenizer)
        with ghost_attached(model, source.record) if source.record and source.is_export else nullcontext():
            found = [measure(model, its_tokenizer, corpus, other=other, progress=progress)]
            if compare:
                with disabled(model):
                    found.insert(0, measure(model, its_tokenizer, corpus, other=other, progress=progress))
        for result in found:
            without = ", ghost off" if source.saved_n else ""  # which is not the stock model, if it was trained
            suffix = "" if not compare else " + ghost" if result["n"] else without
            results.append({**result, "name": source.name + suffix, "data": corpus.summary()})
        del model  # before the next one loads
    if plot:
        figures.save(plotting.figure_of(results), plot)
    return results
