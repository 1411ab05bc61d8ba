"""`refit`: give a model in memory the ghost without the loss of quality, for those who train it themselves."""

import logging
from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch import nn

from .. import defaults
from ..data.corpus import Corpus
from ..data.options import DataOptions
from ..errors import UnsupportedModelError
from ..ghost import Asked, context_of, ghost_count, is_encoder, transformers_models_in
from ..models.evaluation import evaluating, perplexity
from ..models.loading import sequence_length
from ..saved.record import UNSAVED
from ..saved.wrapping import stock_softmax, wrap
from ..training.refit import obstacle, refit_if_better

log = logging.getLogger(__name__)
_TOKENS_READ = 2**18


def refit(
    model: nn.Module,
    tokenizer: Any,
    data: str | PathLike[str] | Iterable[Any],
    *,
    n: Asked = None,
    seq_len: int | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    allow_untested: bool = False,
) -> dict[str, Any]:
    """Wrap a stock model, and move its attention sink to the ghost by least squares on `data`, in place.

    `data` is what the commands read, or rows in memory, such as strings or a `datasets.Dataset` of chats. Under a
    new LoRA adapter on every linear map, only the adapter changes. The weights stay as they were unless wrapping
    costs 3% of perplexity on the end of `data`, and the refit lowers it.
    Returns `{"kept", "reason", "perplexity_before", "perplexity"}`.
    """
    reading = DataOptions.among(locals())
    ghost_count(model)  # which refuses a name
    config = transformers_models_in(model)[0].config
    if is_encoder(config):
        raise UnsupportedModelError("the refit needs a model that continues text, and this is an encoder.")
    seq_len = sequence_length(seq_len, defaults.FINETUNE.seq_len, context_of(config))
    corpus = Corpus.read(data, tokenizer, seq_len, reading, max_tokens=_TOKENS_READ)
    corpus.require_vocabulary(config.get_text_config().vocab_size)
    corpus, held_out = corpus.split(defaults.HANDOVER.eval_tokens, scored=defaults.ENOUGH_SCORED_TOKENS)
    scores = stock_and_wrapped(wrap(model, n=n, allow_untested=allow_untested), held_out)
    result = try_refit(model, tokenizer, corpus, held_out, scores)
    if result["kept"] and not hasattr(model, "peft_config"):
        vars(transformers_models_in(model)[0])[UNSAVED] = uuid4()
    return result


def held_out_perplexity(model: nn.Module, held_out: Corpus) -> float:
    with evaluating(model):
        return perplexity(model, held_out.batches_to_score(defaults.FINETUNE.batch_size))


def stock_and_wrapped(model: nn.Module, held_out: Corpus) -> tuple[float, float]:
    with stock_softmax(model):
        stock = held_out_perplexity(model, held_out)
    return stock, held_out_perplexity(model, held_out) if ghost_count(model) else stock


def try_refit(
    model: nn.Module,
    tokenizer: Any,
    corpus: Corpus,
    held_out: Corpus,
    scores: tuple[float, float],
    *,
    tokens: int = defaults.REFIT_TOKENS,
    scratch: Path | None = None,
) -> dict[str, Any]:
    """Refit the model if that can pay, keep the result if it does, and say which. `scores` are `stock_and_wrapped`."""
    result = {"kept": False, "reason": obstacle(model), "perplexity_before": scores[1], "perplexity": None}
    judged, (stock, before), enough = held_out, scores, defaults.ENOUGH_SCORED_TOKENS // 2
    if not result["reason"] and held_out.scored_tokens < enough and len(corpus) > 1:
        # Nothing has trained yet, so the training text that the refit does not see is held out too.
        corpus, judged = corpus.split(1, scored=enough)
        stock, before = stock_and_wrapped(model, judged)
    if not result["reason"] and judged.scored_tokens < enough:
        result["reason"] = "there is too little text to tell whether it helps"
    if not result["reason"] and (cost := before / stock - 1) < defaults.WORTH_A_REFIT:
        result["reason"] = f"wrapping changes perplexity by {cost:+.1%}, which leaves a refit nothing to gain"
    if result["reason"]:
        log.info("There is no refit, because %s.", result["reason"])
        return result
    log.info("Wrapping costs %.1f%% of perplexity. Refitting the layers to win that back", 100 * cost)
    options = {"special_ids": tokenizer.all_special_ids, "teacher_has_ghost": False, "tokens": tokens}
    loss = partial(held_out_perplexity, model, judged)
    outcome = refit_if_better(model, corpus, loss, before=before, scratch=scratch, **options)
    fate = "kept" if outcome.is_kept else "undone"
    log.info("The refit was %s: held-out perplexity went from %.2f to %.2f", fate, outcome.before, outcome.after)
    after = outcome.after if judged is held_out else held_out_perplexity(model, held_out) if outcome.is_kept else None
    reason = None if outcome.is_kept else "it did not lower held-out perplexity"
    return result | {"kept": outcome.is_kept, "reason": reason, "perplexity": after}
