"""softmax_n, by its formula."""

import math

import torch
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
