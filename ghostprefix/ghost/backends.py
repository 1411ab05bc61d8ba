"""Make the ghost visible to every token, in the mask format of each attention back end."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from ..compat import attention_backend
from ..errors import UnsupportedModelError
from .hooks import Call


def kind_of(implementation: str | None) -> str:
    """One of "dense", "flex" and "flash"."""
    if implementation in (None, "eager", "sdpa"):
        return "dense"
    if implementation == "flex_attention":
        return "flex"
    if implementation and "flash" in implementation and "paged" not in implementation:
        return "flash"
    raise UnsupportedModelError(
        f"the ghost is not known to be exact under attn_implementation={implementation!r}. "
        "Use 'sdpa', 'eager', 'flex_attention' or flash attention."
    )


def unpaged(cache: Any) -> Any:
    if "Paged" in type(cache).__name__:
        raise UnsupportedModelError("a paged cache has no place for the ghost. Use `generate`, not `generate_batch`.")
    return cache


def reveal_ghost(attention: nn.Module, call: Call, cache: Any, n: int, rows: int) -> "FlashLayout | None":
    """Give the call's mask `n` columns and `rows` rows for the ghost. Flash also needs its keys laid out."""
    config = getattr(attention, "config", None)
    if kind_of(None if config is None else attention_backend(config)) == "flash":
        return _reveal_to_flash(attention, call, cache, n, rows)
    mask = call["attention_mask"]
    if mask is not None:  # no mask stays no mask, which keeps SDPA on its causal kernel
        extend: Any = _extend_block_mask if isinstance(mask, BlockMask) else _extend_dense_mask
        call["attention_mask"] = extend(mask, n, rows)
    return None


def _extend_dense_mask(mask: Tensor, n: int, rows: int) -> Tensor:
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        raise UnsupportedModelError("attention got a mask that is not [batch, heads, queries, keys].")
    if mask.shape[-2] == 1:  # one row that serves all queries
        rows = 0
    visible, hidden = (0.0, torch.finfo(mask.dtype).min) if mask.is_floating_point() else (1, 0)
    mask = F.pad(mask, (n, 0, rows, 0), value=visible)
    if rows:
        mask[..., :rows, n:] = hidden
    return mask


def _extend_block_mask(mask: BlockMask, n: int, rows: int) -> BlockMask:
    # Building one visits every pair of tokens, so all layers share the result.
    extended = vars(mask).setdefault("with_ghost", {})
    if (n, rows) not in extended:
        sees = mask.mask_mod

        def sees_with_ghost(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            real = sees(batch, head, (query - rows).clamp(min=0), (key - n).clamp(min=0))
            return (key < n) | ((query >= rows) & real)

        batch, heads, queries, keys = mask.shape
        device = mask.kv_indices.device
        extended[n, rows] = create_block_mask(sees_with_ghost, batch, heads, queries + rows, keys + n, device)
    return extended[n, rows]


@dataclass
class FlashLayout:
    """Flash attention takes no dense mask, so each packed document needs ghosts of its own among the keys."""

    n: int
    window: int | None
    bounds: Tensor | None = None  # where each document's keys start, and the last one's end
    longest: int | None = None

    def insert_ghosts(self, states: Tensor) -> Tensor:
        length = states.shape[-2]
        if self.window is not None and (self.longest or length) + self.n > self.window:
            raise UnsupportedModelError(
                f"flash attention's sliding window of {self.window} tokens would slide past the ghost. "
                "Use attn_implementation='sdpa' for sequences this long."
            )
        if self.bounds is None:
            return F.pad(states, (0, 0, self.n, 0))
        if length != self.bounds[-1]:
            raise UnsupportedModelError("under flash attention, a static cache needs an attention mask.")
        tokens = torch.arange(length, device=states.device)
        documents_so_far = torch.bucketize(tokens, self.bounds.to(tokens), right=True)
        shape = (*states.shape[:-2], length + self.n * (len(self.bounds) - 1), states.shape[-1])
        return states.new_zeros(shape).index_copy(-2, tokens + self.n * documents_so_far, states)


def _reveal_to_flash(attention: Any, call: Call, cache: Any, n: int, rows: int) -> FlashLayout:
    window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None)) or None
    if call["attention_mask"] is not None:
        call["attention_mask"] = F.pad(call["attention_mask"], (n, 0), value=1)  # [B, K] -> [B, n + K]
        return FlashLayout(n, window)
    queries = _document_bounds(call, rows)
    if queries is None:
        return FlashLayout(n, window)
    past = 0 if cache is None else int(cache.get_seq_length(attention.layer_idx))
    if past and len(queries) > 2:
        raise UnsupportedModelError("under flash attention, packed documents cannot continue a cache.")
    # Ghost rows join the first document. Causal masks align at the last key, so the others need none.
    documents = torch.arange(len(queries)).to(queries)
    keys = queries + past * documents
    longest = int(keys.diff().max())
    call["cu_seq_lens_q"], call["cu_seq_lens_k"] = queries + rows * documents.sign(), keys + n * documents
    call["max_length_q"], call["max_length_k"] = longest - past + rows, longest + n
    return FlashLayout(n, window, keys, longest)


def _document_bounds(call: Call, rows: int) -> Tensor | None:
    """Stated even for one document: the ghost's position id would mislead transformers' own detection."""
    batch, length = call["hidden_states"].shape[:2]
    bounds, positions = call["cu_seq_lens_q"], call["position_ids"]
    if bounds is not None:
        if batch != 1 or not torch.equal(bounds, call["cu_seq_lens_k"]):
            raise UnsupportedModelError("`cu_seq_lens_q` and `cu_seq_lens_k` must be equal, for one packed row.")
        return bounds
    if batch != 1 or not rows or positions is None:
        return None
    restarts = (positions[0, 1:] == positions.min()).nonzero().flatten() + 1
    return F.pad(F.pad(restarts, (1, 0)), (0, 1), value=length - rows).int()
