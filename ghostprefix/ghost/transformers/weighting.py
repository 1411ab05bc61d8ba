"""Give a transformers model an n that is learned or not whole, as one zero token whose score is ln n.

Under SDPA it goes in at the kernel, by sdpa.py. For eager attention and a lone token, a mask of floats carries ln n.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UnsupportedModelError
from ...internals import IS_TRANSFORMERS_5
from ..slot import GhostCache, Kwargs
from .backends import backend_of, kind_of


def require_dense(attention: nn.Module) -> None:
    if kind_of(backend_of(attention)) != "dense":
        raise UnsupportedModelError(
            f"an n that is learned or not whole needs a mask of floats, which {backend_of(attention)} does not take. "
            "Use attn_implementation='sdpa' or 'eager'."
        )


def float_mask(attention: Any, hidden: Tensor, kwargs: Kwargs, ghost: GhostCache) -> Tensor:
    """Return the call's mask as additive floats, building the causal one if it has none."""
    require_dense(attention)
    mask, (batch, length) = kwargs.get("attention_mask"), hidden.shape[:2]
    if mask is not None:
        return mask if mask.is_floating_point() else _as_floats(mask, hidden.dtype)
    queries = length if IS_TRANSFORMERS_5 else torch.arange(length)
    keys = length if ghost.cache is None else ghost.cache.get_mask_sizes(queries, attention.layer_idx)[0]
    is_causal = kwargs.get("is_causal")
    is_causal = getattr(attention, "is_causal", True) if is_causal is None else is_causal
    is_causal = is_causal and length > 1 and backend_of(attention) == "sdpa"  # eager attention hides by mask alone
    sees = torch.ones((length if is_causal else 1, keys), dtype=torch.bool, device=hidden.device)
    return _as_floats(sees.tril() if is_causal else sees, hidden.dtype).expand(batch, 1, length, keys)


def weighted(mask: Tensor, log_n: Tensor | float, column: int) -> Tensor:
    scores = log_n.to(mask).view(-1, 1, 1) if isinstance(log_n, Tensor) else mask.new_full((1, 1, 1), log_n)
    return mask + F.pad(scores, (column, mask.shape[-1] - column - 1))  # [B, 1, Q, K] + [H, 1, K]


def _as_floats(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask == 0, torch.finfo(dtype).min)
