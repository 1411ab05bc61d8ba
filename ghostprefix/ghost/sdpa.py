"""The zero token, put in at the call of torch's own attention, which is after every bias and rotary position.

A whole n is that many zero keys and values. Any other n is one, which scores ln n through a spare channel:

    [q, ln n / scale] · [0, 1] · scale = ln n        [q, ln n / scale] · [k, 0] · scale = q · k · scale

Neither needs a mask, so a causal call keeps its fast kernel, and a learned n gets its gradient through the query.
A head that has no room for a spare channel gets one zero token, and a second call tells how much that one took.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant, causal_lower_right

from ..errors import UnsupportedModelError
from ..internals import SDPA

SPARE = 8  # channels; a GPU's kernels need a head's width to be a multiple of 8
WIDEST = 256  # of the heads that a GPU's flash kernel takes


def attend(
    count: int,
    log_n: Tensor | float | None,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Call `F.scaled_dot_product_attention` with `count` zero tokens.

    `log_n` is their score, for all heads or for each.
    """
    if query.is_nested:
        raise UnsupportedModelError("a nested tensor has no place for the ghost. Pad the batch, and give a mask.")
    (width, value_width), length = (int(query.shape[-1]), int(value.shape[-1])), query.shape[-2]
    scale = width**-0.5 if scale is None else scale
    if isinstance(attn_mask, CausalBias) and attn_mask.variant == CausalVariant.UPPER_LEFT:
        attn_mask, is_causal = None, True
    rows = count if is_causal else 0  # zero queries keep the causal diagonal in place
    mask = None if attn_mask is None else _with_visible_ghosts(attn_mask, length, key.shape[-2], rows, count)
    needs_two_calls = log_n is not None and width <= WIDEST < width + SPARE
    spare = 0 if log_n is None or needs_two_calls else SPARE
    queries, keys, values = query, F.pad(key, (0, spare, count, 0)), F.pad(value, (0, spare, count, 0))
    if log_n is not None and spare:
        queries, scale = (query, scale) if scale else (query * 0, 1.0)  # a scale of 0 would take the ghost's score too
        channels = F.pad(_in_two_parts(by_head(log_n, query) / scale).unsqueeze(-2), (0, spare - 2)).to(query.dtype)
        queries = torch.cat([queries, zero_column(query, -1) + channels], -1)
        keys[..., :count, width : width + 2] = 1
    queries = F.pad(queries, (0, 0, rows, 0)) if rows else queries
    call = partial(kernel, queries, keys, attn_mask=mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    output = call(values, dropout_p=dropout_p)[..., rows:, :value_width]
    if log_n is not None and needs_two_calls:
        marks = torch.zeros_like(values)
        marks[..., :count, 0] = marks[..., count:, 1] = 1
        on_ghost, on_tokens = call(marks)[..., rows:, :2].split(1, -1)
        output = (output / (on_tokens + on_ghost * by_head(log_n, query).exp()[..., None, None])).to(output.dtype)
    return (
        _laid_out_like(query, output) if value_width == width and output.shape == query.shape else output.contiguous()
    )


def kernel(*args: Any, **kwargs: Any) -> Tensor:
    """Call stock SDPA.

    After a graph break, a graph runs within the mode that it was traced in, which must not act twice.
    """
    if torch.compiler.is_dynamo_compiling() and not isinstance(kwargs.get("attn_mask"), CausalBias):
        return torch.ops.aten.scaled_dot_product_attention.default(*args, **kwargs)
    return SDPA(*args, **kwargs)


def _laid_out_like(query: Tensor, output: Tensor) -> Tensor:
    """Return the output in the query's order in memory, as the kernel does. Callers `view` it so."""
    if not torch.jit.is_tracing():
        return torch.empty_like(query, dtype=output.dtype).copy_(output)
    order = sorted(range(query.ndim), key=query.stride, reverse=True)  # the tracer's ONNX exporter has no `copy_`
    return output.permute(order).contiguous().movedim(tuple(range(query.ndim)), order)


def _with_visible_ghosts(mask: Tensor, queries: int, keys: int, rows: int, count: int) -> Tensor:
    if isinstance(mask, CausalBias):  # it holds no values, and ends on the last key
        return causal_lower_right(queries, keys + count)
    mask = mask.expand(*mask.shape[:-2], queries if rows or mask.ndim < 2 else -1, keys)
    return F.pad(mask, (count, 0, rows, 0), value=0 if mask.is_floating_point() else 1)


def by_head(log_n: Tensor | float, query: Tensor) -> Tensor:
    """Return ln n in at least float32: one number, or in the shape of the axes between batch and queries."""
    if not isinstance(log_n, Tensor):
        return query.new_full((), log_n, dtype=torch.promote_types(query.dtype, torch.float32))
    if log_n.numel() == 1:
        return log_n.view(())
    if log_n.numel() != query.shape[1:-2].numel():
        raise UnsupportedModelError(f"n is learned for {len(log_n)} heads, and the queries are {list(query.shape)}.")
    return log_n.view(query.shape[1:-2])


def zero_column(x: Tensor, dim: int) -> Tensor:
    """Return zeros in the shape of one slice of x. It reads no size, which the tracer's ONNX exporter might fix."""
    return x.detach().narrow(dim, 0, 1).clamp(0, 0)


def _in_two_parts(x: Tensor) -> Tensor:
    """Split x into its first 8 bits and the rest, so that a query in half precision holds it to 16 bits."""
    first = x.detach().bfloat16().to(x.dtype)
    return torch.stack([first, x - first], -1)
