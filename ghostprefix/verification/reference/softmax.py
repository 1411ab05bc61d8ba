"""softmax_n, by its formula."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def softmax_one(x: Tensor, dim: int = -1, n: float | Tensor = 1) -> Tensor:
    """Compute `exp(x_i) / (n + sum_j exp(x_j))` by the formula, without overflow.

    Args:
        x: The scores.
        dim: The axis to normalise along.
        n: A positive number, or a tensor that broadcasts against the sums and gets a gradient.

    Returns:
        A tensor like `x`, whose entries add up to less than 1 along `dim`. A row of `-inf` gives zeros.

    Raises:
        ValueError: `n` is not a positive number.
        TypeError: `x` is not floating-point.

    Example:
        >>> ghostprefix.softmax_one(torch.zeros(3))  # a quarter each
    """
    if not isinstance(n, Tensor) and not 0 < n < math.inf:
        raise ValueError(f"n must be a positive number, not {n!r}.")
    return softmax_n(x, dim, n)


def softmax_n(x: Tensor, dim: int, n: float | Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"softmax_one needs a floating-point tensor, not {x.dtype}.")
    if x.numel() == 0:
        return x.clone()
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    wide = wide.clamp(max=torch.finfo(wide.dtype).max)  # a half-precision score may have overflowed
    # Unlike softmax this is not shift-invariant, so n is scaled with the shift, which must not be negative.
    shift = wide.detach().amax(dim, keepdim=True).clamp(min=0)
    numerator = (wide - shift).exp()
    return (numerator / (n * (-shift).exp() + numerator.sum(dim, keepdim=True))).to(x.dtype)


def sdpa_written_out(
    softmax: Callable[[Tensor], Tensor],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention` with `softmax` in place of its own."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal or hasattr(attn_mask, "variant"):  # torch's CausalBias
        ends_together = not is_causal and attn_mask.variant.name == "LOWER_RIGHT"
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        attn_mask = attn_mask.tril((key.shape[-2] - query.shape[-2]) * ends_together)
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.where(attn_mask, -torch.inf)
    is_blind = scores.isneginf().all(-1, keepdim=True)  # the kernel gives such a row zeros
    output = F.dropout(softmax(scores).masked_fill(is_blind, 0), dropout_p) @ value
    # Callers `view` it as the kernel lays it out.
    return torch.empty_like(query, dtype=output.dtype).copy_(output) if output.shape == query.shape else output
