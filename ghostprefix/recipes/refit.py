"""`refit`: give a model in memory the ghost at its stock quality, and say what that cost."""

import logging
import math
from collections.abc import Iterable
from os import PathLike
from typing import Any

import torch
from torch import nn

from .. import defaults
from ..data.corpus import Corpus
from ..data.options import DataOptions
from ..errors import InputError, UnsupportedModelError
from ..ghost import Asked, context_of, ghost_count, is_encoder, transformers_models_in
from ..models.evaluation import Scores, evaluating
from ..models.loading import sequence_length
from ..output.text import number
from ..randomness import keeping_random_state
from ..refitting import choosing
from ..wrapping.api import give_refit, restoring, stock_softmax, wrap
from ..wrapping.folding import has_folded_refit
from ..wrapping.state import state_of

log = logging.getLogger(__name__)
_HAS_ONE, _IS_EXPORT = "it has been refitted already", "it is an export, whose ghost is among its weights"
_TOKENS_READ = choosing.TOKENS + defaults.ENOUGH_SCORED_TOKENS


@keeping_random_state()
def refit(
    model: nn.Module,
    tokenizer: Any,
    data: str | PathLike[str] | Iterable[Any] | None = None,
    *,
    n: Asked = None,
    seq_len: int | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    allow_untested: bool = False,
) -> dict[str, Any]:
    """Wrap a pretrained model, and move its attention sink to the ghost, in place and without training.

    The model keeps its quality, which `wrap` alone does not, and loses its massive activations. The ghost gets a few
    biases in each layer, and silences a few neurons. No weight is written, so `disabled` and `unwrap` give the
    published model back. Two lines on stderr say what it cost. If it would not help, and the ghost alone costs little,
    the model is only wrapped, and the lines say why.

    Args:
        model: A transformers model that continues text, with or without a PEFT adapter.
        tokenizer: The model's tokenizer.
        data: Text to choose the refit on, and to score it on: a file, a folder, a hub data set, or rows in memory.
            About a thousand tokens are read. By default it is Python's reference text.
        n: The n of softmax_n, as in `wrap`.
        seq_len: The most tokens in a sequence of `data`. The default is 256.
        text_column: The column of `data` to read as plain text.
        encoding: The encoding of text files, if it is not UTF-8.
        allow_untested: Accept a model type that has not been tested, as in `wrap`.

    Returns:
        A dictionary. `kept` says whether the model was refitted, and `reason` why not. `perplexity_stock`,
        `perplexity_before` and `perplexity` are of the stock, the wrapped and the refitted model, on `scored_tokens`
        tokens. `largest_activation_stock` and `largest_activation` are the largest values in the residual stream.
        `token`, `reach` and `silenced_neurons` are what was chosen.

    Raises:
        UnsupportedModelError: The model cannot be wrapped, or does not continue text. Or no refit helps, and the ghost
            alone raises its perplexity by over 10%. After any error, the model is as it came.
        ValueError: `data` or another argument cannot be used, or the model overflows in float16.

    Example:
        >>> result = ghostprefix.refit(model, tokenizer)
        >>> model.save_pretrained("refitted")
    """
    reading = DataOptions.among(locals())
    ghost_count(model)  # which refuses a name
    if not can_be_refitted(model):
        raise UnsupportedModelError(
            f"the refit needs a transformers model that continues text, and {type(model).__name__} is none. Use `wrap`."
        )
    texts = _texts(model, tokenizer, data, seq_len, reading)
    with restoring(model) as undo:
        result = try_refit(wrap(model, n=n, allow_untested=allow_untested), tokenizer, *texts)
        require_quality(result, way_out="`wrap`")
        undo.pop_all()
    return result


def can_be_refitted(model: nn.Module) -> bool:
    inner = next(iter(transformers_models_in(model)), None)
    return inner is not None and not is_encoder(inner.config) and inner.get_output_embeddings() is not None


def refit_for_a_command(model: Any, tokenizer: Any, window: int | None = None) -> None:
    """Refit a stock model that a command has just wrapped. Its tokens look back `window` tokens at most."""
    if can_be_refitted(model):
        log.warning("The model has no ghost of its own, so it is refitted first. --no-refit only wraps it.")
        texts = _texts(model, tokenizer, None, None, window=window)
        require_quality(try_refit(model, tokenizer, *texts, window), way_out="--no-refit")


def _texts(
    model: Any, tokenizer: Any, data: Any, seq_len: int | None, reading: DataOptions | None = None, window: Any = None
) -> tuple[Corpus, Corpus]:
    config = transformers_models_in(model)[0].config
    seq_len = sequence_length(seq_len, defaults.FINETUNE.seq_len, context_of(config), window)
    corpus = Corpus.read(data, tokenizer, seq_len, reading, max_tokens=_TOKENS_READ)
    corpus.require_vocabulary(config.get_text_config().vocab_size)
    return split_for_refit(corpus)


def require_quality(result: dict[str, Any], *, way_out: str) -> dict[str, Any]:
    """Return the result of `try_refit`, or raise if that has left a model much worse than the stock one."""
    stock, now = result["perplexity_stock"], result["perplexity" if result["kept"] else "perplexity_before"]
    limit = stock * (1 + (defaults.REFIT_LIMIT if result["kept"] else defaults.GHOST_ALONE_LIMIT))
    if result["reason"] in (_HAS_ONE, _IS_EXPORT) or now <= limit:
        return result
    how = "even after a refit" if result["kept"] else f"and it cannot be refitted, because {result['reason']}"
    raise UnsupportedModelError(
        f"the ghost takes this model's perplexity from {number(stock)} to {number(now)}, {how}. Use {way_out} if you "
        "mean to train it, or to try the ghost alone."
    )


def split_for_refit(corpus: Corpus) -> tuple[Corpus, Corpus]:
    """Return the first sequences, to choose on, and the others. A single sequence has to serve as both."""
    enough = (count for count in range(1, len(corpus)) if corpus.part(None, count).tokens >= choosing.TOKENS)
    count = next(enough, len(corpus) - 1)
    return corpus.part(None, count or 1), corpus.part(count, None)


def scores_of(model: nn.Module, corpus: Corpus) -> Scores:
    with evaluating(model):
        return Scores.of(model, corpus.batches_to_score(defaults.FINETUNE.batch_size))


def stock_scores_of(model: nn.Module, corpus: Corpus) -> Scores:
    """Return the scores under stock softmax. Weights that hold a refit have none."""
    if has_folded_refit(model):
        return Scores(math.nan, math.nan)
    with stock_softmax(model):
        return scores_of(model, corpus)


def scores_before(model: nn.Module, corpus: Corpus) -> dict[str, Any]:
    """Return the part of `refit`'s result that scores a model with its ghost off, and as it is."""
    stock = stock_scores_of(model, corpus)
    if transformers_models_in(model)[0].dtype == torch.float16 and stock.largest_activation == math.inf:
        raise InputError("this model overflows in float16. Refit it in float32 or bfloat16, and cast it afterwards.")
    return {
        "scored_tokens": corpus.scored_tokens,
        "perplexity_stock": stock.perplexity,
        "perplexity_before": (scores_of(model, corpus) if ghost_count(model) else stock).perplexity,
        "largest_activation_stock": stock.largest_activation,
    }


def try_refit(
    model: nn.Module, tokenizer: Any, to_choose: Corpus, to_score: Corpus, window: int | None = None
) -> dict[str, Any]:
    """Refit a wrapped model if that helps, and return what `refit` does."""
    result = {"kept": False, "reason": None, **scores_before(model, to_score)}
    result |= dict.fromkeys(("perplexity", "largest_activation", "token", "reach", "silenced_neurons"))
    try:
        _require_no_refit_yet(model)
        with evaluating(model), torch.no_grad():
            choice = choosing.choose(transformers_models_in(model)[0], tokenizer, to_choose, window)
    except UnsupportedModelError as obstacle:
        return _reported(result | {"reason": str(obstacle)})
    give_refit(model, choice.refit)
    silenced = sum(len(neurons) for name, neurons in choice.refit.changes.items() if name.endswith("silenced"))
    result |= vars(scores_of(model, to_score))
    result |= {"token": tokenizer.decode([choice.token]), "reach": choice.reaches, "silenced_neurons": silenced}
    if not _helps(result):
        give_refit(model, None)
        before, after = number(result["perplexity_before"]), number(result["perplexity"])
        return _reported(result | {"reason": f"a refit would take its perplexity from {before} to {after}"})
    return _reported(result | {"kept": True})


def _require_no_refit_yet(model: nn.Module) -> None:
    state = state_of(model)
    assert state is not None
    if not state.record.needs_hooks:
        raise UnsupportedModelError(_IS_EXPORT)
    if has_folded_refit(model) or any(ghost and ghost.refit for ghost in state.ghosts.values()):
        raise UnsupportedModelError(_HAS_ONE)


def _helps(result: dict[str, Any]) -> bool:
    """Return whether the refit lowers perplexity, or removes massive activations at a small cost in it."""
    removes_sink = result["largest_activation"] < result["largest_activation_stock"] / 2
    return result["perplexity"] < result["perplexity_before"] * (1 + defaults.QUALITY_LIMIT * removes_sink)


def _reported(result: dict[str, Any]) -> dict[str, Any]:
    """Log the outcome as a warning, which is the lowest level that a library's user sees."""
    stock, now = result["perplexity_stock"], result["perplexity" if result["kept"] else "perplexity_before"]
    cost = f"{now / stock - 1:+.1%} over stock softmax ({number(stock)} to {number(now)})"
    cost = number(now) if math.isnan(stock) else cost
    cost += f", on {result['scored_tokens']:,} tokens"
    if result["kept"]:
        before, after = number(result["largest_activation_stock"]), number(result["largest_activation"])
        log.warning("Refitted: perplexity is %s.\nThe largest activation went from %s to %s.", cost, before, after)
    else:
        log.warning(
            "The model gets no new refit, because %s.\nWith the ghost, perplexity is %s.", result["reason"], cost
        )
    return result
