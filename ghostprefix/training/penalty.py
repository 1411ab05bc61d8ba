"""A loss term against massive activations: one token's values far above the other tokens'."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..data.corpus import Batch
from ..errors import TrainingError
from ..ghost import layers_of
from .trainer import Objective

ALLOWANCE = 3  # times the median token's peak


def excess(states: Tensor, mask: Tensor | None) -> Tensor:
    """How far, as a logarithm, each sequence's largest magnitude is over its allowance; averaged."""
    peaks = states.abs().amax(-1).float().clamp(min=1e-12)  # [B, T]
    is_padding = torch.zeros_like(peaks, dtype=torch.bool) if mask is None else mask.to(peaks.device) == 0
    typical = peaks.detach().masked_fill(is_padding, torch.nan).nanmedian(1).values
    return (peaks.masked_fill(is_padding, 0).amax(1) / (ALLOWANCE * typical)).log().relu().mean()


def penalised(objective: Objective, model: nn.Module, weight: float) -> Objective:
    layers = [layer.module for layer in layers_of(model)]

    def loss(training_model: Any, batch: Batch) -> Tensor:
        with _outputs_of(layers) as outputs:
            main = objective(training_model, batch)
        if torch.is_grad_enabled() and not any(states.requires_grad for states in outputs):
            raise TrainingError("the penalty needs the layers' gradients. Use checkpointing that is not reentrant.")
        excesses = [excess(states, batch.get("attention_mask")) for states in outputs[-len(layers) :]]
        return main + weight * torch.stack(excesses).mean()

    return loss


@contextmanager
def _outputs_of(layers: list[nn.Module]) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        outputs.append(output if isinstance(output, Tensor) else output[0])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        yield outputs
