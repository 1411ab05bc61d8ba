"""The zero token, put in at the call of torch's own attention, which is after every bias and rotary position.

A whole n is that many zero keys and values. Any other n is one, which scores ln n through a spare channel:

    [q, ln n / scale] · [0, 1] · scale = ln n        [q, ln n / scale] · [k, 0] · scale = q · k · scale

Neither needs a mask, so a causal call keeps its fast kernel, and a learned n gets its gradient through the query.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UnsupportedModelError

SPARE = 8  # channels; a GPU's kernels need a head's width to be a multiple of 8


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
    if hasattr(attn_mask, "variant"):  # torch's CausalBias, which holds no values
        shift = key.shape[-2] - query.shape[-2] if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(shift)
    rows = count if is_causal else 0  # zero queries keep the causal diagonal in place
    if attn_mask is not None:
        attn_mask = _with_visible_ghosts(attn_mask, query.shape[-2], key.shape[-2], rows, count)
    width, value_width, spare = query.shape[-1], value.shape[-1], 0 if log_n is None else SPARE
    scale = width**-0.5 if scale is None else scale
    queries = F.pad(query, (0, spare, rows, 0)) if spare or rows else query
    keys, values = F.pad(key, (0, spare, count, 0)), F.pad(value, (0, spare, count, 0))
    if log_n is not None:
        queries[..., width : width + 2] = _in_two_parts(_by_head(log_n, query) / scale).unsqueeze(-2)
        keys[..., :count, width : width + 2] = 1
    output = kernel(queries, keys, values, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[
        ..., rows:, :value_width
    ]
    if output.shape != query.shape:
        return output.contiguous()
    return torch.empty_like(query, dtype=output.dtype).copy_(output)  # callers `view` it as the kernel lays it out


def kernel(*args: Any, **kwargs: Any) -> Tensor:
    """Call stock SDPA.

    After a graph break, a graph runs within the mode that it was traced in, which must not act twice.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.aten.scaled_dot_product_attention.default(*args, **kwargs)
    return F.scaled_dot_product_attention(*args, **kwargs)


def _with_visible_ghosts(mask: Tensor, queries: int, keys: int, rows: int, count: int) -> Tensor:
    mask = mask.expand(*mask.shape[:-2], queries if rows or mask.ndim < 2 else -1, keys)
    return F.pad(mask, (count, 0, rows, 0), value=0 if mask.is_floating_point() else 1)


def _by_head(log_n: Tensor | float, query: Tensor) -> Tensor:
    if not isinstance(log_n, Tensor):
        return query.new_full((), log_n, dtype=torch.promote_types(query.dtype, torch.float32))
    if log_n.numel() == 1:
        return log_n.view(())
    if log_n.numel() != query.shape[1:-2].numel():
        raise UnsupportedModelError(f"n is learned for {len(log_n)} heads, and the queries are {list(query.shape)}.")
    return log_n.view(query.shape[1:-2])


def _in_two_parts(x: Tensor) -> Tensor:
    """Split x into its first 8 bits and the rest, so that a query in half precision holds it to 16 bits."""
    first = x.detach().bfloat16().to(x.dtype)
    return torch.stack([first, x - first], -1)
