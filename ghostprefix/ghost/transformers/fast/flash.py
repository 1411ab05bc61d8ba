"""Add the ghost under flash attention, which takes no dense mask, so each packed document gets its own zero keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....errors import UnsupportedModelError
from ...compiler import require_on_device
from ...slot import GhostCache, Kwargs
from .cache import CopyFreeCache
from .memo import once_a_forward


class FlashCache(CopyFreeCache):
    window: int | None = None
    places: Tensor | None = None  # if documents are packed: of the real keys, row after row, among all `total` keys
    total = 0

    def store_and_add_ghost(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.places is None:
            keys, values = super().store_and_add_ghost(keys, values, *args, **kwargs)
            self.require_ghost_in_window(keys.shape[-2])
            return keys, values
        if self.cache is not None:
            keys, values = self.cache.update(keys, values, *args, **kwargs)
        return self._spread(keys, self.places), self._spread(values, self.places)

    def require_ghost_in_window(self, keys: Any) -> None:
        if self.window is not None and keys > self.window:
            raise UnsupportedModelError(
                f"flash attention's sliding window of {self.window} tokens would slide past the ghost. "
                "Use attn_implementation='sdpa' for sequences this long."
            )

    def _spread(self, states: Tensor, places: Tensor) -> Tensor:
        """Lay [B, H, T, D] out as [1, H, total, D], with zeros before each document.

        Given the documents' bounds, flash attention ignores rows.
        """
        tokens = states.transpose(1, 2).flatten(0, 1)
        if len(tokens) != len(places):
            raise UnsupportedModelError("under flash attention, a static cache needs an attention mask.")
        return tokens.new_zeros((self.total, *tokens.shape[1:])).index_copy_(0, places, tokens)[None].transpose(1, 2)


def reveal(attention: Any, hidden: Tensor, kwargs: Kwargs, plain: GhostCache) -> FlashCache:
    """Add the ghost to the padding mask or to the documents' bounds, and return the cache that lays its keys out.

    Nothing here waits for the device, but to find documents from positions alone, once a forward.
    """
    ghost = FlashCache(plain.cache, plain.rows, plain.keys)
    ghost.window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None)) or None
    (batch, length), n, rows = hidden.shape[:2], ghost.keys, ghost.rows
    if kwargs.get("attention_mask") is not None:
        kwargs["attention_mask"] = _visible_first(kwargs["attention_mask"], n)
        return ghost
    bounds, key_bounds, longest = (kwargs.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q"))
    if bounds is None or key_bounds is None or longest is None:
        if batch != 1 or not rows or kwargs.get("position_ids") is None:
            return ghost
        # Stated even for one document: the ghost's position id would mislead transformers' own detection.
        bounds = key_bounds = once_a_forward(_bounds_in, kwargs["position_ids"])
        longest = once_a_forward(_longest_in, bounds)
    if isinstance(longest, Tensor) and not torch.compiler.is_compiling():
        longest = once_a_forward(int, longest)
    past = 0 if ghost.cache is None else int(ghost.cache.get_seq_length(attention.layer_idx))
    if past and len(bounds) > 2:
        raise UnsupportedModelError("under flash attention, packed documents cannot continue a cache.")
    ghost.require_ghost_in_window(longest + past + n)
    spread = once_a_forward(_with_ghosts, bounds, key_bounds, batch, length, past, n, rows)
    kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"], ghost.places = spread
    kwargs["max_length_q"], kwargs["max_length_k"] = longest + rows, longest + past + n
    ghost.total = batch * length + past + n * (len(bounds) - 1)
    return ghost


def _visible_first(mask: Tensor, n: int) -> Tensor:
    return F.pad(mask, (n, 0), value=1)  # [B, K] -> [B, n + K]


def _bounds_in(positions: Tensor) -> Tensor:
    row = positions.reshape(-1, positions.shape[-1])[0]
    restarts = (row[1:] == row.min()).nonzero().flatten() + 1
    return F.pad(F.pad(restarts, (1, 0)), (0, 1), value=len(row)).int()


def _longest_in(bounds: Tensor) -> int:
    return int(bounds.diff().max())


def _with_ghosts(
    bounds: Tensor, key_bounds: Tensor, batch: int, length: int, past: int, n: int, rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries' bounds, the keys' bounds, and the real keys' places."""
    row_ends = torch.arange(1, batch + 1, device=bounds.device) * length
    is_whole = (bounds == row_ends[:, None]).any(1).all() & (bounds[-1] == row_ends[-1])
    require_on_device(
        is_whole & (bounds == key_bounds).all() if bounds.shape == key_bounds.shape else torch.zeros_like(is_whole),
        "`cu_seq_lens_q` and `cu_seq_lens_k` must be equal, and a document must end with each row.",
    )
    # Ghost rows join their row's first document. Causal masks align at the last key, so the others need none.
    queries = bounds + rows * ((bounds + length - 1) // length)
    documents = torch.arange(len(bounds), device=bounds.device, dtype=bounds.dtype)
    keys, tokens = bounds + past * documents, torch.arange(batch * length + past, device=bounds.device)
    return queries, keys + n * documents, tokens + n * torch.bucketize(tokens, keys.long(), right=True)
