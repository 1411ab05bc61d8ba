"""The n of softmax_n: one number, one for each layer, or learned for each head."""

import math
from numbers import Real
from typing import Any

from torch import nn

from ..errors import InputError, UnsupportedModelError
from .learned import LEARNED as LEARNED
from .learned import add_learned_to
from .learned import learned_in as learned_in
from .transformers.anatomy import Layer

N = int | float | tuple[int | float, ...]
MOST_TOKENS = 1024  # a larger whole n is one token that scores ln n


def checked_n(n: Any) -> N:
    """Validate n and return it in one form, in which an `int` stands for that many zero tokens."""
    n = n.tolist() if hasattr(n, "tolist") else n
    is_list = isinstance(n, list | tuple)
    values = n if is_list else [n]
    if not all(isinstance(x, Real) and not isinstance(x, bool) and 0 <= float(x) < math.inf for x in values) or not any(
        values
    ):
        raise InputError(f"n must be a positive number, or a list with one for each layer, which may be 0. Not {n!r}.")
    values = tuple(int(x) if x == int(x) <= MOST_TOKENS else float(x) for x in values)
    return values if is_list else values[0]


def by_attention(layers: list[Layer], n: N) -> dict[nn.Module, int | float]:
    if isinstance(n, tuple) and len(n) != len(layers):
        raise InputError(f"n has {len(n)} entries, and the model has {len(layers)} layers.")
    each = n if isinstance(n, tuple) else [n] * len(layers)
    counts = {attention: x for layer, x in zip(layers, each, strict=True) for attention in layer.attentions.values()}
    if not any(counts.values()):
        raise InputError("n is 0 in every layer that has attention.")
    return counts


def add_learned(layers: list[Layer], n: N) -> None:
    for attention, start in by_attention(layers, n).items():
        if start:
            add_learned_to(attention, _heads_of(attention), start, like=next(attention.parameters()))


def _heads_of(attention: nn.Module) -> int:
    for owner in (attention, getattr(attention, "config", None)):
        for name in ("num_heads", "num_attention_heads", "n_heads"):
            heads = getattr(owner, name, None)
            if isinstance(heads, int):
                return heads
    raise UnsupportedModelError(f"{type(attention).__name__} does not say how many heads it has.")
