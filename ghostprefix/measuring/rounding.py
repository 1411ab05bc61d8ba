"""Simulate quantized matrix products in the decoder layers. The model's weights are never written."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ghost import Layer
from ..running import linears_in

GROUP = 32  # 4-bit weights that share a scale
_SUMS = (torch.add, Tensor.add, Tensor.__add__)
_TINY = torch.finfo(torch.float32).tiny


def is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_floating_point()


def matrices_in(layers: list[Layer]) -> list[Tensor]:
    linears = [linear for layer in layers for linear in linears_in(layer.module) if is_plain(linear.weight)]
    # nn.MultiheadAttention's, whose product is out of sight.
    return [x.weight for x in linears if not isinstance(x, nn.modules.linear.NonDynamicallyQuantizableLinear)]


def _asymmetric(rows: Tensor, low: Tensor, high: Tensor, top: int) -> Tensor:
    """Round each row to `top + 1` levels from its `low` to its `high`, widened so that zero is a level."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / top).clamp(min=_TINY)
    zero = (-low / scale).nan_to_num().round().clamp(0, top).int()
    return torch.fake_quantize_per_channel_affine(rows, scale, zero, 0, 0, top)


Key = tuple[str, int]  # "input" or "output", and a weight's id. Or a layer's name, and which of its sums.
Ranges = dict[Key, tuple[Tensor, Tensor]]


class _Simulation(TorchFunctionMode):
    """Passes each watched product's weight through `weight`, and its input through `activation`.

    Given `layers`, so too the products' outputs, and the sums that a layer makes itself: the residual sums.
    """

    def __init__(self, matrices: list[Tensor], layers: Sequence[Layer] = ()) -> None:
        super().__init__()
        self.watched, self.layers = {id(matrix) for matrix in matrices}, layers
        self.running: list[str | None] = []  # a layer's name, and None for each of its parts
        self.sums, self.hooks = 0, ExitStack()

    def weight(self, weight: Tensor) -> Tensor:
        """Return the weight to use in place of this one, of shape [outputs, inputs]."""
        return weight

    def activation(self, key: Key, x: Tensor) -> Tensor:
        return x

    def __enter__(self) -> Any:
        for layer in self.layers:
            # BERT and its kin add the residual in a part of the layer, such as `BertSelfOutput`.
            summing = {
                part: path
                for path, part in layer.module.named_modules(prefix=layer.name)
                if part is layer.module or _adds_the_residual(part)
            }
            parts = {part: None for module in summing for part in module.children()}
            for module, name in (parts | summing).items():
                self.hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                self.hooks.enter_context(module.register_forward_hook(self._leave))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.hooks.close()
        super().__exit__(*error)

    def _enter(self, name: str | None, *_: Any) -> None:
        self.running.append(name)
        self.sums = 0 if name else self.sums

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key: Key | None = None
        if func is F.linear and len(args) > 1 and id(args[1]) in self.watched:
            key = "output", id(args[1])
            args = (self.activation(("input", key[1]), args[0]), self.weight(args[1]), *args[2:])
        elif func is torch.addmm and len(args) > 2 and id(args[2]) in self.watched:  # GPT-2's Conv1D
            key = "output", id(args[2])
            args = (args[0], self.activation(("input", key[1]), args[1]), self.weight(args[2].T).T)
        elif func in _SUMS and self.running and (name := self.running[-1]):
            key, self.sums = (name, self.sums), self.sums + 1
        result = func(*args, **kwargs or {})
        return self.activation(key, result) if key and self.layers else result


def _adds_the_residual(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Output")


class Calibration(_Simulation):
    """Finds the range of each activation. Sees one sequence at a time; set `length` before each."""

    def __init__(self, matrices: list[Tensor], ghost_rows: set[int], layers: Sequence[Layer] = ()) -> None:
        super().__init__(matrices, layers)
        self.ghost_rows, self.length = ghost_rows, 0
        self.ranges: Ranges = {}

    def activation(self, key: Key, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        if len(rows):  # an expert may get no token
            low, high = rows[-self.length if len(rows) - self.length in self.ghost_rows else 0 :].float().aminmax()
            old_low, old_high = self.ranges.get(key, (low, high))
            self.ranges[key] = low.minimum(old_low), high.maximum(old_high)
        return x


class W8A8(_Simulation):
    """Rounds weights to 8 bits, symmetric per output channel, and activations too, asymmetric with static ranges."""

    def __init__(self, matrices: list[Tensor], calibration: Calibration, layers: Sequence[Layer] = ()) -> None:
        super().__init__(matrices, layers)
        self.ranges = calibration.ranges

    def weight(self, weight: Tensor) -> Tensor:
        scale = (weight.abs().amax(1).float() / 127).clamp(min=_TINY)
        zero = torch.zeros_like(scale, dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(weight.float(), scale, zero, 0, -127, 127).to(weight)

    def activation(self, key: Key, x: Tensor) -> Tensor:
        if key not in self.ranges or not x.numel():
            return x
        low, high = self.ranges[key]
        return _asymmetric(x.reshape(1, -1).float(), low[None], high[None], 255).view_as(x).to(x)


class W4(_Simulation):
    """Rounds weights to 4 bits, asymmetric in groups along the input, and leaves activations as they are."""

    def weight(self, weight: Tensor) -> Tensor:
        groups = weight.reshape(-1, math.gcd(GROUP, weight.shape[1])).float()
        return _asymmetric(groups, groups.amin(1), groups.amax(1), 15).view(weight.shape).to(weight)
