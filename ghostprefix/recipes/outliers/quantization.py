"""Simulate quantized matrix products in the decoder layers. The model's weights are never written."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ...ghost import Layer

GROUP = 32  # 4-bit weights that share a scale
_TINY = torch.finfo(torch.float32).tiny


def is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_floating_point()


def matrices_in(layers: list[Layer]) -> list[Tensor]:
    modules = (module for layer in layers for module in layer.module.modules())
    return [m.weight for m in modules if isinstance(m, nn.Linear | Conv1D) and is_plain(m.weight)]


def _asymmetric(rows: Tensor, low: Tensor, high: Tensor, top: int) -> Tensor:
    """Round each row to `top + 1` levels from its `low` to its `high`, widened so that zero is a level."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / top).clamp(min=_TINY)
    zero = (-low / scale).nan_to_num().round().clamp(0, top).int()
    return torch.fake_quantize_per_channel_affine(rows, scale, zero, 0, 0, top)


class _Products(TorchFunctionMode):
    """Passes the operands of each watched product through `operands`."""

    def __init__(self, matrices: list[Tensor]) -> None:
        super().__init__()
        self.watched = {id(matrix) for matrix in matrices}

    def operands(self, key: int, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """`weight` is [outputs, inputs]."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and id(args[1]) in self.watched:
            args = (*self.operands(id(args[1]), args[0], args[1]), *args[2:])
        elif func is torch.addmm and len(args) > 2 and id(args[2]) in self.watched:  # GPT-2's Conv1D
            x, weight = self.operands(id(args[2]), args[1], args[2].T)
            args = (args[0], x, weight.T)
        return func(*args, **kwargs or {})


class Calibration(_Products):
    """Finds the range of each product's input. Sees one sequence at a time; set `length` before each."""

    def __init__(self, matrices: list[Tensor], ghost_rows: set[int]) -> None:
        super().__init__(matrices)
        self.ghost_rows, self.length = ghost_rows, 0
        self.ranges: dict[int, tuple[Tensor, Tensor]] = {}

    def operands(self, key: int, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.flatten(0, -2)
        if len(rows):  # an expert may get no token
            low, high = rows[-self.length if len(rows) - self.length in self.ghost_rows else 0 :].float().aminmax()
            old_low, old_high = self.ranges.get(key, (low, high))
            self.ranges[key] = low.minimum(old_low), high.maximum(old_high)
        return x, weight


class W8A8(_Products):
    """Weights symmetric per output channel. Inputs asymmetric per tensor, with static ranges."""

    def __init__(self, matrices: list[Tensor], calibration: Calibration) -> None:
        super().__init__(matrices)
        self.ranges = calibration.ranges

    def operands(self, key: int, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = (weight.abs().amax(1).float() / 127).clamp(min=_TINY)
        zero = torch.zeros_like(scale, dtype=torch.int32)
        weight = torch.fake_quantize_per_channel_affine(weight.float(), scale, zero, 0, -127, 127).to(weight)
        if key in self.ranges and x.numel():
            low, high = self.ranges[key]
            x = _asymmetric(x.reshape(1, -1).float(), low[None], high[None], 255).view_as(x).to(x)
        return x, weight


class W4(_Products):
    """Weights asymmetric, in groups along the input. Activations as they are."""

    def operands(self, key: int, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        groups = weight.reshape(-1, math.gcd(GROUP, weight.shape[1])).float()
        return x, _asymmetric(groups, groups.amin(1), groups.amax(1), 15).view(weight.shape).to(weight)
