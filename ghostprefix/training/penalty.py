"""A loss term against massive activations: one token's values far above the other tokens'."""

from typing import Any

import torch
from torch import Tensor, nn

from ..data.corpus import Batch
from ..errors import TrainingError
from ..ghost import layers_of
from ..models.activations import capturing
from .trainer import Objective

ALLOWANCE = 3  # times the median token's peak


def excess(states: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean logarithm of how far each sequence's largest magnitude is over its allowance."""
    peaks = states.abs().amax(-1).float().clamp(min=1e-12)  # [B, T]
    is_padding = torch.zeros_like(peaks, dtype=torch.bool) if mask is None else mask.to(peaks.device) == 0
    typical = peaks.detach().masked_fill(is_padding, torch.nan).nanmedian(1).values
    return (peaks.masked_fill(is_padding, 0).amax(1) / (ALLOWANCE * typical)).log().relu().mean()


def penalised(objective: Objective, model: nn.Module, weight: float) -> Objective:
    layers = [layer.module for layer in layers_of(model)]

    def loss(training_model: Any, batch: Batch) -> Tensor:
        with capturing(layers) as calls:
            main = objective(training_model, batch)
        outputs = [states[-1] for states in calls.values()]
        if torch.is_grad_enabled() and not any(states.requires_grad for states in outputs):
            raise TrainingError("the penalty needs the layers' gradients. Use checkpointing that is not reentrant.")
        excesses = [excess(states, batch.get("attention_mask")) for states in outputs]
        return main + weight * torch.stack(excesses).mean()

    return loss
