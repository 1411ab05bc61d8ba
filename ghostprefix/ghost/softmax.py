"""The zero token, put in at a softmax that attention calls by hand.

There it is one more score in front of the others. Its value is zero, so its weight is dropped afterwards.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .compiler import is_transforming
from .sdpa import by_head, zero_column

_CACHE = 2**18  # scores that a CPU takes at a time, so that their copy with the ghost stays in its cache


def attend(count: int, log_n: Tensor | float | None, scores: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    """Call stock softmax with a ghost that counts as `count` zero tokens, or that scores `log_n`."""
    ghost = by_head(math.log(count) if log_n is None else log_n, scores)
    ghost = ghost[..., None, None] if ghost.ndim else ghost
    # Half precision would round ln n, so the scores then go in as float32, in which the kernel adds them up anyway.
    ghost = ghost.to(scores.dtype) if log_n is None and count == 1 else ghost
    dtype = kernel(scores.detach().narrow(dim, 0, 1), dim, dtype).dtype  # which autocast may choose
    if is_transforming():
        return _weights(ghost, scores, dim, dtype).to(dtype).contiguous()
    return _AtStockCost.apply(ghost, scores, dim, dtype)


def _weights(ghost: Tensor, scores: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    padded = torch.cat([zero_column(scores, dim).to(ghost.dtype) + ghost, scores], dim)
    return kernel(padded, dim, torch.promote_types(padded.dtype, dtype)).narrow(dim, 1, scores.shape[dim])


class _AtStockCost(torch.autograd.Function):
    """Computes `_weights` with no more memory than stock softmax, by keeping no second matrix for backward."""

    @staticmethod
    def forward(ctx: Any, ghost: Tensor, scores: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        weights = scores.new_empty(scores.shape, dtype=dtype)
        ctx.save_for_backward(weights)
        is_in_blocks = scores.is_cpu and scores.numel() > _CACHE and dim in (-1, scores.ndim - 1) and scores.ndim > 1
        blocks = (x.tensor_split(scores.numel() // _CACHE, -2) if is_in_blocks else [x] for x in (scores, weights))
        for rows, result in zip(*blocks, strict=True):
            result.copy_(_weights(ghost, rows, dim, dtype))
        ctx.dim, ctx.ghost_dtype = dim, ghost.dtype
        return weights

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        (weights,) = ctx.saved_tensors
        of_scores = torch._softmax_backward_data(gradient, weights, ctx.dim, weights.dtype)
        # Raising every score alike changes nothing, so the gradients of a row's scores add up to zero.
        of_ghost = -of_scores.sum(ctx.dim, keepdim=True, dtype=ctx.ghost_dtype) if ctx.needs_input_grad[0] else None
        return of_ghost, of_scores, None, None


def kernel(scores: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    """Call stock softmax, under a name that no mode acts on when a compiled graph runs within it."""
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.aten.softmax.int(scores, dim, dtype)
    return torch.softmax(scores, dim, dtype=dtype)


def is_softmax(func: Any) -> bool:
    return func is F.softmax or func is torch.softmax or func is Tensor.softmax or func is torch.special.softmax


def arguments(input: Tensor, dim: int | None = None, dtype: Any = None, **others: Any) -> tuple[Tensor, int, Any]:
    """Return the scores, the axis and the dtype of a call to any of torch's softmax functions."""
    implicit = 0 if input.ndim in (0, 1, 3) else 1  # torch's rule for a call that names no axis
    return input, others.get("axis", implicit) if dim is None else dim, dtype
