"""Resume a LoRA run of run-folder format 2 that began with a refit.

Its adapter has twice the rank that was asked for. The first half holds that refit, and is frozen.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback

from .arguments import lora_config
from .options import TrainOptions

_MATRIX = re.compile(r"lora_([AB])\.default$")  # A has a row for each rank, and B a column


def with_doubled_rank(options: TrainOptions) -> TrainOptions:
    config = lora_config(options)
    growth = 2**0.5 if config.use_rslora else 2  # of alpha, which keeps the scale
    doubled = {
        "lora.r": 2 * config.r,
        "lora.lora_alpha": growth * config.lora_alpha,
        "lora.rank_pattern": {name: 2 * rank for name, rank in config.rank_pattern.items()},
        "lora.alpha_pattern": {name: growth * alpha for name, alpha in config.alpha_pattern.items()},
    }
    return replace(options, overrides=(options.overrides or {}) | doubled)


class FreezeFirstHalf(TrainerCallback):
    """Keeps gradients away from the first half of the ranks, and undoes the weight decay that they still get."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.kept = []
        for name, linear in model.named_modules():
            if matrix := _MATRIX.search(name):
                axis, weight = "AB".index(matrix[1]), linear.weight
                linear.register_forward_hook(partial(_with_first_half_detached, axis))
                is_frozen = torch.zeros(weight.shape, dtype=torch.bool, device=weight.device)
                is_frozen.chunk(2, axis)[0].fill_(True)
                if isinstance(weight, DTensor):
                    is_frozen = distribute_tensor(is_frozen, weight.device_mesh, weight.placements)
                self.kept.append((weight, is_frozen, weight.detach().clone()))

    @torch.no_grad()
    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        for weight, is_frozen, original in self.kept:
            weight.copy_(original.where(is_frozen, weight))


def _with_first_half_detached(axis: int, linear: Any, args: Any, output: Tensor) -> Tensor:
    frozen, trained = linear.weight.chunk(2, axis)
    return F.linear(args[0], torch.cat([frozen.detach(), trained], axis), linear.bias)
