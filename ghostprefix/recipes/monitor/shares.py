"""Attention on the first token and on the ghost, without a matrix of weights.

Attention averages its values. So on values that are 1 for some keys and 0 for the rest, it gives those keys' share.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias

from ...compat import SDPA
from ...models.sequences import Sequences, first_of


def shares(
    sequences: Sequences, has_ghost: bool, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> dict[str, Tensor]:
    """Return each sequence's mean attention on its first token and on the ghost, from the arguments of SDPA."""
    (rows, length), keys, mask = sequences.real.shape, key.shape[-2], options.get("attn_mask")
    if query.ndim < 3 or len(query) != rows or query.shape[-2] < length or len(key) != rows:
        raise ValueError(
            f"its queries are {[*query.shape]}, and its {rows} rows have {length} tokens: windows or heads are folded "
            "into the batch, or the queries are not those tokens."
        )
    # The ghost's key is zero but for its spare channels, which are the last.
    is_token = (value.any(-1) | key[..., : max(key.shape[-1] - 8, 1)].any(-1)).reshape(rows, -1, keys).any(1)
    is_ghost = (is_token.cumsum(-1) == 0) & has_ghost
    seen = ~is_ghost
    if mask is not None and not isinstance(mask, CausalBias):
        sees = (mask > -100 if mask.is_floating_point() else mask)[(None,) * (query.ndim - mask.ndim)]
        sees = sees.reshape(len(sees), -1, *sees.shape[-2:])[:, 0, -length:]
        seen = seen & (sees & sequences.real[..., None]).any(1)
    later_documents = F.pad(sequences.first & ~first_of(sequences.real), (keys - length, 0))
    marks = torch.zeros_like(value)
    for channel, marked in enumerate((first_of(seen) | later_documents, is_ghost)):
        marks[..., channel] = marked.view(rows, *[1] * (value.ndim - 3), keys)
    is_causal, enable_gqa = bool(options.get("is_causal")), bool(options.get("enable_gqa"))
    # Without dropout, so that no random number is drawn.
    output = SDPA(query, key, marks, mask, is_causal=is_causal, scale=options.get("scale"), enable_gqa=enable_gqa)
    first, ghost = output[..., -length:, :2].reshape(rows, -1, length, 2).float().mean(1).unbind(-1)
    return {"first_token_attention": sequences.mean(first), "ghost_attention": sequences.mean(ghost)}
