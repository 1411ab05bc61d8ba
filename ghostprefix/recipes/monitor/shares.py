"""Attention on the first token and on the ghost, without a matrix of weights.

Attention averages its values. So on values that are 1 for some keys and 0 for the rest, it gives those keys' share.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ghost import multihead_through
from ...models.statistics import first_of


class Shares(TorchFunctionMode):
    """Calls `see` with the shares of the first token and the ghost, [B, Q, 2], as means over the heads."""

    def __init__(self, real: Tensor | None, see: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.real, self.see = real, see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            with torch.no_grad():
                self._measure(*args, **kwargs)
        elif func is F.multi_head_attention_forward:
            with torch.no_grad():
                multihead_through(self._measure, args, kwargs)
        return func(*args, **kwargs)

    def _measure(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,  # left out, so that no random number is drawn
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        # The ghost is among the keys already, with a value of zero, or it is added to the call below.
        candidates = value.any(-1).reshape(len(value), -1, value.shape[-2]).any(1)
        if self.real is not None and self.real.shape[1] <= candidates.shape[1]:
            candidates &= F.pad(self.real, (candidates.shape[1] - self.real.shape[1], 0))
        marks = torch.zeros_like(value)
        marks[..., 0] = first_of(candidates).view(len(value), *[1] * (value.ndim - 3), -1)
        marks[..., 1] = candidates.view(len(value), *[1] * (value.ndim - 3), -1)
        output = F.scaled_dot_product_attention(query, key, marks, attn_mask, 0.0, is_causal, **options)
        first, tokens = output[..., :2].reshape(len(query), -1, query.shape[-2], 2).float().mean(1).unbind(-1)
        self.see(torch.stack([first, 1 - tokens], -1))
        return output
