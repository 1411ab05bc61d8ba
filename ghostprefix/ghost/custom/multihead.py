"""Give `nn.MultiheadAttention` the ghost.

It calls SDPA where no mode sees it, or attends by hand to return its weights.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UnsupportedModelError
from ..slot import Args, Kwargs


def through(sdpa: Callable[..., Tensor], args: Args, kwargs: Kwargs) -> Tensor:
    """Return the output of `F.multi_head_attention_forward(*args, **kwargs)`, with `sdpa` as its kernel."""
    heads, weight, bias, bias_k, _, has_zero_token, dropout, out_weight, out_bias = args[4:]
    _require_no_sink(bias_k, has_zero_token)
    inputs = [x if x.ndim == 3 else x[:, None] for x in args[:3]]  # [T, B, D]
    weights = [kwargs[f"{name}_proj_weight"] for name in "qkv"] if weight is None else weight.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    parts = [
        F.linear(inputs[i], weights[i], biases[i]).unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for i in range(3)
    ]
    mask, padding = kwargs["attn_mask"], kwargs["key_padding_mask"]
    is_causal = bool(kwargs["is_causal"]) and padding is None
    if kwargs["is_causal"] and mask is None:
        raise RuntimeError("nn.MultiheadAttention's `is_causal` is a hint, and needs `attn_mask` too.")
    mask = None if is_causal else _as_floats(mask, parts[0].dtype)
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, heads))
    if (padding := _as_floats(padding, parts[0].dtype)) is not None:
        padding = padding.view(len(parts[0]), 1, 1, -1)
        mask = padding if mask is None else mask + padding
    output = sdpa(*parts, mask, dropout if kwargs["training"] else 0.0, is_causal)
    output = F.linear(output.permute(2, 0, 1, 3).flatten(2), out_weight, out_bias)
    return output if args[0].ndim == 3 else output[:, 0]


def with_weights(count: int, log_n: Tensor | float | None, args: Args, kwargs: Kwargs) -> tuple[Tensor, Tensor]:
    """Return the output and the weights, by torch's own zero token, `add_zero_attn`.

    It scores 0, so the real scores are lowered by ln n instead.
    """
    query, key, heads = args[0], args[1], args[4]
    _require_no_sink(args[7], args[9])
    mask: Any = _as_floats(kwargs["attn_mask"], query.dtype)
    if log_n is not None or count > 1:
        shift = log_n.to(query) if isinstance(log_n, Tensor) else query.new_full((1,), log_n or math.log(count))
        shift = shift.expand(heads).repeat(query.shape[1] if query.ndim == 3 else 1).view(-1, 1, 1)
        mask = (query.new_zeros(len(query), len(key)) if mask is None else mask) - shift
    changed = {**kwargs, "attn_mask": mask, "key_padding_mask": _as_floats(kwargs["key_padding_mask"], query.dtype)}
    output, weights = F.multi_head_attention_forward(*args[:9], True, *args[10:], **changed)  # type: ignore[call-arg]
    assert weights is not None
    return output, weights[..., :-1]


def _require_no_sink(bias_k: Tensor | None, has_zero_token: bool) -> None:
    if bias_k is not None or has_zero_token:
        raise UnsupportedModelError(
            "`add_zero_attn` and `add_bias_kv` give attention a sink of its own. Turn them off."
        )


def _as_floats(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return a mask as additive floats. In `nn.MultiheadAttention`'s boolean masks, true means hidden."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
