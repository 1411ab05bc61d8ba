"""torch's two attention functions, written out around a softmax that the caller supplies."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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


def multihead_written_out(softmax: Any, num_heads: int, in_proj_weight: Any, in_proj_bias: Any, **given: Any) -> Any:
    """Compute `F.multi_head_attention_forward` with `softmax` in place of its own."""
    width, is_batched, parts = given["embed_dim_to_check"], given["query"].ndim == 3, []
    for index, name in enumerate(("query", "key", "value")):
        weight = given[f"{name[0]}_proj_weight"] if in_proj_weight is None else in_proj_weight.chunk(3)[index]
        x = F.linear(given[name], weight, None if in_proj_bias is None else in_proj_bias.chunk(3)[index])
        parts.append(x.reshape(len(x), -1, num_heads, width // num_heads).movedim(0, 2))  # [B, H, T, D / H]
    query, key, value = parts
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if (mask := given.get("attn_mask")) is not None:
        scores = _masked(scores, mask if mask.ndim == 2 else mask.view(scores.shape))
    if (padding := given.get("key_padding_mask")) is not None:
        scores = _masked(scores, padding.view(len(scores), 1, 1, -1))
    weights = F.dropout(softmax(scores), given["dropout_p"], given["training"])
    output = F.linear((weights @ value).movedim(2, 0).flatten(2), given["out_proj_weight"], given["out_proj_bias"])
    weights = weights.mean(1) if given["average_attn_weights"] else weights
    output, weights = (output, weights) if is_batched else (output[:, 0], weights[0])
    return output, weights if given["need_weights"] else None


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return scores + mask if mask.is_floating_point() else scores.masked_fill(mask, -torch.inf)
