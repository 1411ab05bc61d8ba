"""How many zero tokens an n takes, and their score. A learned n is a parameter of each attention."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import subclass
from .hooks import ATTRIBUTE

LEARNED = "ghost_log_n"  # [heads]
_START = "_ghostprefix_first_log_n"


@dataclass
class ZeroTokens:
    """The zero tokens that make an n. A whole n is that many zero tokens. Any other is one, whose score is ln n."""

    n: float
    learns: bool = False

    @property
    def count(self) -> int:
        return self.n if isinstance(self.n, int) and not (self.learns and self.n) else 1

    def log_n_in(self, attention: nn.Module) -> Tensor | float | None:
        if self.learns and self.n:
            return getattr(attention, LEARNED)
        return None if isinstance(self.n, int) else math.log(self.n)


class HoldsLearnedN:
    """Keeps ln n in float32 through the module's casts: half precision would round its updates away."""

    def _apply(self: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        log_n = getattr(self, LEARNED, None)

        def convert_or_keep(tensor: Tensor) -> Tensor:
            new = convert(tensor)
            if log_n is None or (tensor is not log_n and tensor is not log_n.grad):
                return new
            dtype = new.dtype if _is_sharded(new) else torch.promote_types(new.dtype, torch.float32)
            # `to_empty` leaves no values, and the model's own `init_weights` does not know of n.
            return (
                torch.full_like(new, vars(self)[_START], dtype=dtype)
                if tensor.is_meta
                else tensor.to(new.device, dtype)
            )

        return getattr(type(self), subclass.STOCK)._apply(self, convert_or_keep, *args, **kwargs)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == LEARNED and _is_sharded(value) and value.requires_grad:
            others = (p.dtype for path, p in self.named_parameters() if p.requires_grad and path != LEARNED)
            dtype = next(others, value.dtype)
            if dtype != value.dtype:
                warnings.warn(
                    f"FSDP trains a layer in one dtype, so the learned n is now {dtype} too, and loses small updates. "
                    "To avoid that, shard float32 weights with a MixedPrecisionPolicy.",
                    stacklevel=1,
                )
                value = nn.Parameter(value.detach().to(dtype))
        getattr(type(self), subclass.STOCK).__setattr__(self, name, value)


def add_learned_to(attention: nn.Module, heads: int, start: float, like: Tensor) -> None:
    """Give an attention a trainable ln n for each head, unless it has one."""
    subclass.extend(attention, HoldsLearnedN)
    vars(attention)[_START] = math.log(start)
    if not hasattr(attention, LEARNED):
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        log_n = torch.full([heads], math.log(start), dtype=dtype, device=like.device)
        attention.register_parameter(LEARNED, nn.Parameter(log_n))


def learned_in(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if name.rpartition(".")[2] == LEARNED}


def remove_learned(model: nn.Module) -> None:
    for name in learned_in(model):
        attention = model.get_submodule(name.rpartition(".")[0])
        delattr(attention, LEARNED)
        vars(attention).pop(_START, None)
        if ATTRIBUTE not in vars(attention):
            subclass.restore(attention)


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")
