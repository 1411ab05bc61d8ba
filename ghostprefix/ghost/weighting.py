"""A ghost whose score is ln n counts as n ghosts, for any n. The score comes through a mask of floats."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import compat
from ..errors import UnsupportedModelError
from .backends import backend_of, is_dense
from .cache import GhostCache
from .hooks import Kwargs, once


def require_dense(attention: nn.Module) -> None:
    if not is_dense(attention):
        raise UnsupportedModelError(
            f"an n that is learned or not whole needs a mask of floats, which {backend_of(attention)} does not take. "
            "Use attn_implementation='sdpa' or 'eager'."
        )


def float_mask(attention: Any, hidden: Tensor, kwargs: Kwargs, ghost: GhostCache) -> Tensor:
    """What the call's mask, or its lack of one, means."""
    require_dense(attention)
    mask, (batch, length) = kwargs.get("attention_mask"), hidden.shape[:2]
    if mask is not None:
        return mask if mask.is_floating_point() else once(_as_floats, mask, hidden.dtype)
    keys = length if ghost.cache is None else compat.key_count(ghost.cache, length, attention.layer_idx)
    is_causal = kwargs.get("is_causal", getattr(attention, "is_causal", True)) and backend_of(attention) == "sdpa"
    return once(_implied, None, (batch, 1, length, keys), is_causal and length > 1, hidden.dtype, hidden.device)


def weighted(mask: Tensor, log_n: Tensor | float, column: int) -> Tensor:
    scores = log_n.to(mask).view(-1, 1, 1) if isinstance(log_n, Tensor) else mask.new_full((1, 1, 1), log_n)
    return mask + F.pad(scores, (column, mask.shape[-1] - column - 1))  # [B, 1, Q, K] + [H, 1, K]


def _as_floats(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask == 0, torch.finfo(dtype).min)


def _implied(_: None, shape: tuple[int, ...], is_causal: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    sees = torch.ones((shape[2] if is_causal else 1, shape[3]), dtype=torch.bool, device=device)
    return _as_floats(sees.tril() if is_causal else sees, dtype).expand(shape)
