"""Bigram-Backcopy (Guo et al., "Active-Dormant Attention Heads"), on which a sink grows in seconds.

After a BOS, each symbol depends on the last one alone. But after a trigger, the symbol before the trigger comes again.
So attention is needed at triggers, and has nothing to do elsewhere.
"""

import string
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ...data.corpus import Corpus
from ...measuring.heads import observe
from ...measuring.monitor import Monitor
from ...options import Json, require_number
from ...running import evaluating
from ..arguments import usual_schedule

TRIGGERS = "#*+"
SYMBOLS = TRIGGERS + string.ascii_lowercase + "XYZ"
BOS = "<s>"
SEQUENCES = 8192
_SHOWN_TOKENS = 20


def schedule(steps: int) -> Json:
    """Return the task's optimizer settings. Weight decay makes the sink the cheapest way to stay quiet."""
    optimizer = {"weight_decay": 0.2, "adam_beta2": 0.95, "max_grad_norm": 0.0, "lr_scheduler_type": "cosine"}
    return usual_schedule(steps) | optimizer | {"warmup_steps": steps // 50, "logging_steps": max(steps // 10, 1)}


def new_tokenizer() -> Any:
    backend = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate([*SYMBOLS, BOS])}, BOS))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, len(SYMBOLS))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS)


def _transitions() -> Tensor:
    """Return the bigram probabilities, which are skewed as words are. They are the task, so no seed changes them."""
    noise = torch.randn(len(SYMBOLS), len(SYMBOLS), generator=torch.Generator().manual_seed(0))
    return (1.5 * noise - 0.8 * torch.arange(1, len(SYMBOLS) + 1).log()).softmax(-1)


def _next_symbol(before: Tensor, last: Tensor) -> Tensor:
    """Return the next symbol's true probabilities, given the last two ids. No trigger follows the BOS."""
    first = (torch.arange(len(SYMBOLS)) >= len(TRIGGERS)) / (len(SYMBOLS) - len(TRIGGERS))
    usual = torch.cat([_transitions(), first[None]])[last]
    return usual.where(last[..., None] >= len(TRIGGERS), F.one_hot(before, len(SYMBOLS) + 1)[..., :-1])


def rows(length: int) -> list[Json]:
    """Return the task's data. Each row is a completion, so that it starts a sequence."""
    require_number("--seq-len", length, 4)
    ids, generator = torch.full((SEQUENCES, 2), len(SYMBOLS)), torch.Generator().manual_seed(1)
    for _ in range(length - 1):
        ids = torch.cat([ids, _next_symbol(ids[:, -2], ids[:, -1]).multinomial(1, generator=generator)], 1)
    texts = ("".join(SYMBOLS[index] for index in row) for row in ids[:, 2:].tolist())
    return [{"prompt": "", "completion": text} for text in texts]


def perfect_loss(corpus: Corpus) -> float:
    ids = _ids_in(corpus)
    chances = _next_symbol(ids.roll(1, 1), ids)[:, :-1]
    return -chances.gather(-1, ids[:, 1:, None]).log().mean().item()


@torch.no_grad()
def measure(model: Any, corpus: Corpus) -> dict[str, float]:
    ids = _ids_in(corpus).to(model.device)
    with evaluating(model), Monitor(model, attention=True) as monitor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    return {"loss": loss.item(), "perplexity": loss.exp().item(), **monitor.read()}


@torch.no_grad()
def attention_map(model: Any, corpus: Corpus) -> Json:
    """Return the attention on one sequence with some triggers, averaged over heads.

    Each row starts with the ghost's share.
    """
    shown, maps = _ids_in(corpus)[:, :_SHOWN_TOKENS], []
    ids = shown[((shown < len(TRIGGERS)).sum(1) - 3).abs().argmin()]

    def keep(name: str, on_ghost: Tensor, on_tokens: Tensor) -> None:
        maps.append(torch.cat([on_ghost[..., None], on_tokens], -1).mean((0, 1)))

    observe(model, {"input_ids": ids[None].to(model.device), "use_cache": False}, keep)
    return {"tokens": [[*SYMBOLS, BOS][index] for index in ids], "weights": torch.stack(maps).mean(0).tolist()}


def _ids_in(corpus: Corpus) -> Tensor:
    return next(corpus.batches(len(corpus)))["input_ids"]
