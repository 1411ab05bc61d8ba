"""`refit`: give a model in memory the ghost at its stock quality, and say what that cost."""

import logging
from collections.abc import Iterable
from os import PathLike
from typing import Any

import torch
from torch import nn

from .. import defaults
from ..data.corpus import Corpus
from ..data.options import DataOptions
from ..errors import UnsupportedModelError
from ..ghost import Asked, context_of, ghost_count, is_encoder, transformers_models_in
from ..models.evaluation import Scores, evaluating
from ..models.loading import sequence_length
from ..output.text import number
from ..randomness import keeping_random_state
from ..refitting import choosing
from ..wrapping.api import stock_softmax, wrap
from ..wrapping.biases import is_refitted
from ..wrapping.folding import give_refit
from ..wrapping.refits import AdapterRefits, Refit, trying
from ..wrapping.state import record_of

log = logging.getLogger(__name__)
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

    The model keeps its quality, which `wrap` alone does not, and loses its massive activations. It gets three biases
    in each layer, and a few neurons are silenced. Under an adapter, the adapter carries those changes and the base
    stays as published. Two lines on stderr say what it cost. If it would not help, the model is only wrapped, and the
    lines say why.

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
        UnsupportedModelError: The model cannot be wrapped, or does not continue text.
        ValueError: `data` or another argument cannot be used.

    Example:
        >>> result = ghostprefix.refit(model, tokenizer)
        >>> model.save_pretrained("refitted")
    """
    reading = DataOptions.among(locals())
    ghost_count(model)  # which refuses a name
    inner = next(iter(transformers_models_in(model)), None)
    if inner is None or is_encoder(inner.config) or inner.get_output_embeddings() is None:
        raise UnsupportedModelError(
            f"the refit needs a transformers model that continues text, and {type(model).__name__} is none. Use `wrap`."
        )
    seq_len = sequence_length(seq_len, defaults.FINETUNE.seq_len, context_of(inner.config))
    corpus = Corpus.read(data, tokenizer, seq_len, reading, max_tokens=_TOKENS_READ)
    corpus.require_vocabulary(inner.config.get_text_config().vocab_size)
    to_choose, to_score = split_for_refit(corpus)
    result, _ = try_refit(wrap(model, n=n, allow_untested=allow_untested), tokenizer, to_choose, to_score)
    return result


def refit_for_a_window(model: Any, tokenizer: Any, window: int) -> None:
    """Refit a model that has just been wrapped, for tokens that look back `window` tokens at most."""
    log.warning("A stock model loses its sink when the first token leaves the window, so it is refitted first.")
    seq_len = min(defaults.FINETUNE.seq_len, window)
    corpus = Corpus.read(None, tokenizer, seq_len, max_tokens=_TOKENS_READ)
    try_refit(model, tokenizer, *split_for_refit(corpus), window)


def split_for_refit(corpus: Corpus) -> tuple[Corpus, Corpus]:
    """Return the first sequences, to choose on, and the others. A single sequence has to serve as both."""
    enough = (count for count in range(1, len(corpus)) if corpus.part(None, count).tokens >= choosing.TOKENS)
    count = next(enough, len(corpus) - 1)
    return corpus.part(None, count or 1), corpus.part(count, None)


def scores_of(model: nn.Module, corpus: Corpus) -> Scores:
    with evaluating(model):
        return Scores.of(model, corpus.batches_to_score(defaults.FINETUNE.batch_size))


def stock_scores_of(model: nn.Module, corpus: Corpus) -> Scores:
    with stock_softmax(model):
        return scores_of(model, corpus)


def try_refit(
    model: nn.Module, tokenizer: Any, to_choose: Corpus, to_score: Corpus, window: int | None = None
) -> tuple[dict[str, Any], Refit | None]:
    """Refit a wrapped model if that helps. Returns what `refit` does, and the refit if it was kept."""
    stock, wrapped = stock_scores_of(model, to_score), scores_of(model, to_score)
    result: dict[str, Any] = {
        "kept": False,
        "reason": None,
        "scored_tokens": to_score.scored_tokens,
        "perplexity_stock": stock.perplexity,
        "perplexity_before": wrapped.perplexity,
        "largest_activation_stock": stock.largest_activation,
        **dict.fromkeys(("perplexity", "largest_activation", "token", "reach", "silenced_neurons")),
    }
    try:
        _require_no_refit_yet(model)
        with evaluating(model), torch.no_grad():
            choice = choosing.choose(transformers_models_in(model)[0], tokenizer, to_choose, window)
    except UnsupportedModelError as obstacle:
        return _reported(result | {"reason": str(obstacle)}), None
    with trying(model, choice.refit):
        refitted = scores_of(model, to_score)
    result |= vars(refitted) | {"token": tokenizer.decode([choice.token]), "reach": choice.reaches}
    result |= {"silenced_neurons": sum(map(len, choice.refit.silenced.values()))}
    if not _helps(refitted, wrapped):
        reason = f"a refit would take its perplexity from {number(wrapped.perplexity)} to {number(refitted.perplexity)}"
        return _reported(result | {"reason": reason}), None
    give_refit(model, choice.refit)
    return _reported(result | {"kept": True}), choice.refit


def _require_no_refit_yet(model: nn.Module) -> None:
    if is_refitted(model) or AdapterRefits.of(model).is_in_use:
        raise UnsupportedModelError("it has been refitted already")
    if (record := record_of(model)) and not record.needs_hooks:
        raise UnsupportedModelError("it is an export, whose ghost is among its weights")


def _helps(refitted: Scores, wrapped: Scores) -> bool:
    """Return whether the refit lowers perplexity, or removes massive activations at a small cost in it."""
    removes_sink = refitted.largest_activation < wrapped.largest_activation / 2
    return refitted.perplexity < wrapped.perplexity * (1 + defaults.QUALITY_LIMIT * removes_sink)


def _reported(result: dict[str, Any]) -> dict[str, Any]:
    """Log the outcome as a warning, which is the lowest level that a library's user sees."""
    stock, now = result["perplexity_stock"], result["perplexity" if result["kept"] else "perplexity_before"]
    cost = f"{now / stock - 1:+.1%} over stock softmax ({number(stock)} to {number(now)})"
    cost += f", on {result['scored_tokens']:,} tokens"
    if result["kept"]:
        before, after = number(result["largest_activation_stock"]), number(result["largest_activation"])
        log.warning("Refitted: perplexity is %s.\nThe largest activation went from %s to %s.", cost, before, after)
    else:
        log.warning(
            "The model keeps its weights, because %s.\nWith the ghost, perplexity is %s.", result["reason"], cost
        )
    return result
