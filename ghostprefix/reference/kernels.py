"""torch's attention function, written out around a softmax that the caller supplies."""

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
