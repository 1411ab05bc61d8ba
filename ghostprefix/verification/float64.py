"""Run a model in float64 one operation at a time, without copying or changing its weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..internals import Tensors, viewed_tensor, without_function_modes
from ..running import evaluating
from .reference.swap import implementation

BLOCK = 2**20  # weights widened at a time: small enough to stay in the cache and reuse freed memory
SKETCH = 8  # random projections kept of each gradient
_NARROWING = {Tensor.float, Tensor.half, Tensor.bfloat16}
_TABLE_ARGUMENT = {F.embedding: 1, Tensor.__getitem__: 0}  # of the functions that select rows
_QUERIES = {"__get__", "size", "dim", "numel", "stride", "is_floating_point", "is_contiguous", "data_ptr"}


class _Widen(torch.autograd.Function):
    """Widens part of a weight. Its gradient goes to `sketch`, as random projections, and is then freed."""

    @staticmethod
    def forward(ctx: Any, sketch: Tensor, weight: Tensor, seed: int, dtype: torch.dtype) -> Tensor:
        ctx.seed = seed
        return weight.to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        matrix = gradient.reshape(-1, gradient.shape[-1] if gradient.ndim else 1)
        generator = torch.Generator().manual_seed(ctx.seed)
        left, right = (torch.randn(size, SKETCH, generator=generator).to(matrix) for size in matrix.shape)
        return (left * (matrix @ right)).sum(0).cpu(), None, None, None


class Float64(TorchFunctionMode):
    """Widens every operand, and overrides the casts to float32 that models make inside norms and softmax."""

    def __init__(self, model: nn.Module, *, in_blocks: bool = True, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.in_blocks, self.dtype = in_blocks, dtype
        self.names = {id(p): name for name, p in model.named_parameters() if p.is_floating_point()}
        self.sketches = {name: torch.zeros(SKETCH).double().requires_grad_() for name in self.names.values()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _QUERIES:
            return func(*args, **kwargs)
        if func in _NARROWING:
            return self._widen(args[0]).to(self.dtype)
        if func is torch.full and len(args) > 1 and isinstance(args[1], float):
            kwargs = {"dtype": self.dtype, **kwargs}
        if func is F.linear and not kwargs and self.in_blocks:
            return self._linear(*args)
        table = args[_TABLE_ARGUMENT[func]] if func in _TABLE_ARGUMENT else None
        if isinstance(table, nn.Parameter):
            with torch.no_grad():
                selected = func(*args, **kwargs).detach()
            return self._widen_weight(table, selected)
        result = func(*self._widen(args), **{name: self._widen(value) for name, value in kwargs.items()})
        return self._widen(result) if isinstance(result, Tensor) else result

    def _widen(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._widen, value))
        if isinstance(value, torch.dtype):
            return self.dtype if value.is_floating_point else value
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.names:
            return self._widen_weight(value, value.detach())
        if value.is_complex():
            return value.to(self.dtype.to_complex())
        return value.to(self.dtype) if value.is_floating_point() else value

    def _widen_weight(self, weight: Tensor, part: Tensor, seed: int = 0) -> Tensor:
        if id(weight) not in self.names or not torch.is_grad_enabled():
            return part.to(self.dtype)
        wide = _Widen.apply(self.sketches[self.names[id(weight)]], part, seed, self.dtype)
        wide.narrow_source = part
        return wide

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = self._widen(x)
        if id(weight) in self.names and weight.ndim == 2:
            x, blocks = x.contiguous(), weight.detach().split(math.ceil(BLOCK / weight.shape[1]))
            y = torch.cat([F.linear(x, self._widen_weight(weight, b, i)) for i, b in enumerate(blocks)], -1)
        else:
            y = F.linear(x, self._widen(weight))
        return y if bias is None else y + self._widen(bias)


def _pack(saved: Tensor) -> Any:
    """Save a widened weight for backward as its narrow source, so that the wide copy can be freed."""
    with without_function_modes():
        source = getattr(viewed_tensor(saved), "narrow_source", None)
        if source is None:
            return saved.detach()
        return source, saved.dtype, saved.size(), saved.stride(), saved.storage_offset()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    source, dtype, *view = packed
    return source.to(dtype, copy=True).as_strided(*view)


@contextmanager
def in_float64(model: nn.Module, *, in_blocks: bool = True, dtype: torch.dtype = torch.float64) -> Iterator[Tensors]:
    """Make a model compute in float64 inside the `with` block, without converting its weights.

    It yields a small stand-in for each parameter, whose gradient is a sketch of that parameter's gradient. `in_blocks`
    saves memory, but two runs' sketches then agree only if both give the same weights to `F.linear`. `dtype` is for a
    model that will not run in float64.
    """
    mode = Float64(model, in_blocks=in_blocks, dtype=dtype)
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack), mode:
        yield mode.sketches


@contextmanager
def exactly(model: nn.Module, backend: str = "eager") -> Iterator[Tensors]:
    """Do as `in_float64` does, in eval mode and on back ends that have float64."""
    with evaluating(model), implementation(model, attn=backend, experts="eager"), in_float64(model) as sketches:
        yield sketches
