"""Work out where attention goes from the arguments of a call of SDPA, without a whole matrix of weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias

from ..internals import SDPA, Tensors
from ..options import Json
from .sequences import Sequences, first_of
from .sinks import attention_on_sinks, even_spread

_QUERIES_AT_ONCE = 128


def shares(sequences: Sequences, has_ghost: bool, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensors:
    """Return each sequence's mean attention on its first token, on the ghost and on sinks, from the arguments of SDPA.

    Attention averages its values. So on values that are 1 for some keys and 0 for the rest, it gives those keys' share,
    and no matrix of weights is needed.
    """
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
    found = {"first_token_attention": sequences.mean(first), "ghost_attention": sequences.mean(ghost)}
    return found | {"sink_attention": sequences.mean(_on_sinks(sequences.real, is_ghost, query, key, options))}


def _on_sinks(real: Tensor, is_ghost: Tensor, query: Tensor, key: Tensor, options: Json) -> Tensor:
    """Return the attention that each token gets as a sink, summed over the `real` queries."""
    (rows, length), keys, mask = real.shape, key.shape[-2], options.get("attn_mask")
    if key.ndim > 3:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = options.get("scale", query.shape[-1] ** -0.5)
    received, even = torch.zeros(2, rows, keys, device=key.device)
    for start in range(-length, 0, _QUERIES_AT_ONCE):
        part = slice(start, min(start + _QUERIES_AT_ONCE, 0) or None)
        scores = (query[..., part, :] @ key.mT).float() * scale
        if options.get("is_causal") or isinstance(mask, CausalBias):
            scores = scores + torch.full_like(scores[(0,) * (scores.ndim - 2)], -torch.inf).triu(keys + start + 1)
        elif mask is not None:
            its_rows = mask if mask.shape[-2] == 1 else mask[..., part, :]
            scores = scores + its_rows if mask.is_floating_point() else scores.where(its_rows, -torch.inf)
        weights = scores.softmax(-1).nan_to_num().reshape(rows, -1, *scores.shape[-2:]).mean(1)
        weights = weights * real[:, part, None] * ~is_ghost[:, None]
        received, even = received + weights.sum(1), even + even_spread(weights > 0)
    on_sinks = attention_on_sinks(received, even)
    # Keys beyond a row's own tokens, as in a cache, count with its first.
    beyond = on_sinks[:, : max(keys - length, 0)].sum(1, keepdim=True)
    return F.pad(on_sinks, (length - keys, 0)) + beyond * first_of(real)
