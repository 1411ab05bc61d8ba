"""Make the ghost visible to every token, in the mask format of each attention back end."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from ..compat import attention_backend
from ..errors import UnsupportedModelError
from . import flash, flex
from .cache import GhostCache, unpaged
from .hooks import Kwargs, once

_DENSE = (None, "eager", "sdpa")


def kind_of(implementation: str | None) -> str:
    """One of "dense", "flex" and "flash"."""
    if implementation in _DENSE:
        return "dense"
    if implementation == "flex_attention":
        return "flex"
    if implementation and "flash" in implementation and "paged" not in implementation:
        return "flash"
    raise UnsupportedModelError(
        f"the ghost is not known to be exact under attn_implementation={implementation!r}. "
        "Use 'sdpa', 'eager', 'flex_attention' or flash attention."
    )


def backend_of(attention: nn.Module) -> str | None:
    config = getattr(attention, "config", None)
    return None if config is None else attention_backend(config)


def is_dense(attention: nn.Module) -> bool:
    return backend_of(attention) in _DENSE


def reveal_ghost(
    attention: nn.Module, hidden: Tensor, kwargs: Kwargs, ghost: GhostCache, *, may_add_a_token: bool
) -> None:
    """Give the call's mask the ghost's rows and columns. Flash also needs its keys laid out."""
    unpaged(ghost.cache)
    backend, mask, length, n = backend_of(attention), kwargs.get("attention_mask"), hidden.shape[1], ghost.slots
    if kind_of(backend) == "flash":
        ghost.layout = flash.reveal_ghost(attention, hidden, kwargs, ghost)
    elif isinstance(mask, BlockMask):
        kwargs["attention_mask"] = once(flex.extended, mask, n, ghost.rows)
    elif mask is not None:  # no mask stays no mask, which keeps SDPA on its causal kernel
        if (
            may_add_a_token
            and ghost.rows
            and backend == "sdpa"
            and _has_tail_bug(hidden.device)
            and (length + n) % 32 == 1
        ):
            ghost.rows = ghost.slots = n + 1  # one more zero token, which nobody sees
        kwargs["attention_mask"] = once(_extended, mask, n, ghost.slots, ghost.rows)


@torch.compiler.assume_constant_result
def _has_tail_bug(device: torch.device) -> bool:
    """The memory-efficient kernel misreads the mask for a last block of one query, if heads share their keys.

    https://github.com/pytorch/pytorch/issues/191937
    """
    return device.type == "cuda" and torch.__version__ < "2.14.1"


def _extended(mask: Any, n: int, slots: int, rows: int) -> Tensor:
    """With `slots` more columns, of which the last `n` are visible. What the ghost's own rows see is dropped."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        raise UnsupportedModelError("attention got a mask that is not [batch, heads, queries, keys].")
    if mask.shape[-2] == 1:  # one row that serves all queries
        rows = 0
    visible, hidden = (0.0, torch.finfo(mask.dtype).min) if mask.is_floating_point() else (1, 0)
    mask = F.pad(mask, (slots, 0, rows, 0), value=visible)
    if slots > n:
        mask[..., : slots - n] = hidden
    return mask
