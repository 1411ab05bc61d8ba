"""Perplexity of the labelled tokens of a corpus."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .data.corpus import IGNORED, Batch


def logits_for(model: Any, batch: Batch) -> Tensor:
    device = next(model.parameters()).device
    inputs = {name: tensor.to(device) for name, tensor in batch.items() if name != "labels"}
    return model(**inputs, use_cache=False).logits[
        :, -batch["input_ids"].shape[1] :
    ]  # prompt tuning adds rows


@torch.no_grad()
def perplexity(model: Any, batches: Iterable[Batch]) -> float:
    """The model should be in eval mode."""
    total, count = 0.0, 0
    for batch in batches:
        for logits, labels in zip(logits_for(model, batch), batch["labels"], strict=True):
            total += F.cross_entropy(
                logits[:-1].float(), labels[1:].to(logits.device), reduction="sum"
            ).item()
            count += int((labels[1:] != IGNORED).sum())
    return (
        torch.tensor(total / count, dtype=torch.float64).exp().item()
    )  # overflows to inf, and does not raise
