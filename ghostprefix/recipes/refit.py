"""`refit`: give a model in memory the ghost without the loss of quality, for those who train it themselves."""

import logging
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from .. import defaults
from ..data.corpus import Corpus
from ..data.options import DataOptions
from ..errors import UnsupportedModelError
from ..ghost import Asked, context_of, ghost_count, is_encoder, transformers_models_in
from ..models.evaluation import evaluating, perplexity
from ..models.loading import sequence_length
from ..saved.wrapping import wrap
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
    new LoRA adapter on every linear map, only the adapter changes. The weights stay as they were unless perplexity
    on the end of `data` falls. Returns `{"kept", "reason", "perplexity_before", "perplexity"}`.
    """
    reading = DataOptions.among(locals())
    ghost_count(model)  # which refuses a name
    config = transformers_models_in(model)[0].config
    if is_encoder(config):
        raise UnsupportedModelError("the refit needs a model that continues text, and this is an encoder.")
    seq_len = sequence_length(seq_len, defaults.FINETUNE.seq_len, context_of(config))
    corpus = Corpus.read(data, tokenizer, seq_len, reading, max_tokens=_TOKENS_READ)
    corpus.require_vocabulary(config.get_text_config().vocab_size)
    corpus, held_out = corpus.split(defaults.HANDOVER.eval_tokens)
    return try_refit(wrap(model, n=n, allow_untested=allow_untested), tokenizer, corpus, held_out)


def held_out_perplexity(model: nn.Module, held_out: Corpus) -> float:
    with evaluating(model):
        return perplexity(model, held_out.batches(defaults.FINETUNE.batch_size))


def try_refit(
    model: nn.Module,
    tokenizer: Any,
    corpus: Corpus,
    held_out: Corpus,
    *,
    before: float | None = None,
    scratch: Path | None = None,
) -> dict[str, Any]:
    """Says what it did."""
    if reason := obstacle(model):
        log.info("This model cannot be refitted, so training alone has to make up for the ghost: %s.", reason)
        return {"kept": False, "reason": reason, "perplexity_before": before, "perplexity": None}
    log.info("Refitting the layers, so that the ghost takes over the attention sink")
    options = {"special_ids": tokenizer.all_special_ids, "teacher_has_ghost": False, "tokens": defaults.REFIT_TOKENS}
    outcome = refit_if_better(
        model, corpus, lambda: held_out_perplexity(model, held_out), before=before, scratch=scratch, **options
    )
    fate = "kept" if outcome.is_kept else "undone"
    log.info("The refit was %s: held-out perplexity went from %.2f to %.2f", fate, outcome.before, outcome.after)
    reason = None if outcome.is_kept else "it did not lower held-out perplexity"
    return {"kept": outcome.is_kept, "reason": reason, "perplexity_before": outcome.before, "perplexity": outcome.after}
