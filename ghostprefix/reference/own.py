"""Explicit softmax_n in a model of one's own: torch's two attention functions, written out."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .softmax import softmax_n
from .swap import Counts, Observer, sdpa_written_out

_MULTIHEAD = inspect.signature(F.multi_head_attention_forward)


class _Swap(TorchFunctionMode):
    def __init__(self, model: nn.Module, n: Counts, observer: Observer | None) -> None:
        super().__init__()
        self.n, self.observer = n, observer
        self.names = {id(module): name for name, module in model.named_modules()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return sdpa_written_out(partial(self._softmax, self._caller()), *args, **kwargs)
        if func is F.multi_head_attention_forward:
            return _multihead(partial(self._softmax, self._caller()), **_MULTIHEAD.bind(*args, **kwargs).arguments)
        return func(*args, **kwargs)

    def _caller(self) -> Any:
        """Read from the stack, because a module's methods may be called without its hooks."""
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self.names:
            frame = frame.f_back
        return frame.f_locals["self"] if frame else None

    def _softmax(self, module: Any, scores: Tensor) -> Tensor:
        n = self.n.get(module, 0) if isinstance(self.n, Mapping) else self.n
        if isinstance(n, Tensor):
            weights = softmax_n(scores, -1, n.exp().view(*scores.shape[1:-2], 1, 1))
        else:
            weights = softmax_n(scores, -1, n) if n else scores.softmax(-1)
        if self.observer:
            self.observer(self.names.get(id(module), ""), scores, weights)
        return weights


def _multihead(softmax: Any, num_heads: int, in_proj_weight: Any, in_proj_bias: Any, **given: Any) -> Any:
    width, is_batched, parts = given["embed_dim_to_check"], given["query"].ndim == 3, []
    for index, name in enumerate(("query", "key", "value")):
        weight = given[f"{name[0]}_proj_weight"] if in_proj_weight is None else in_proj_weight.chunk(3)[index]
        x = F.linear(given[name], weight, None if in_proj_bias is None else in_proj_bias.chunk(3)[index])
        parts.append(x.reshape(len(x), -1, num_heads, width // num_heads).movedim(0, 2))  # [B, H, T, D / H]
    query, key, value = parts
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if (mask := given.get("attn_mask")) is not None:
        scores = _masked(scores, mask if mask.ndim == 2 else mask.view(scores.shape))
    if (padding := given.get("key_padding_mask")) is not None:
        scores = _masked(scores, padding.view(len(scores), 1, 1, -1))
    weights = F.dropout(softmax(scores), given["dropout_p"], given["training"])
    output = F.linear((weights @ value).movedim(2, 0).flatten(2), given["out_proj_weight"], given["out_proj_bias"])
    weights = weights.mean(1) if given["average_attn_weights"] else weights
    output, weights = (output, weights) if is_batched else (output[:, 0], weights[0])
    return output, weights if given["need_weights"] else None


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return scores + mask if mask.is_floating_point() else scores.masked_fill(mask, -torch.inf)


@contextmanager
def explicit_attention(model: nn.Module, n: Counts = 1, observer: Observer | None = None) -> Iterator[None]:
    """Inside the block, a stock `model` attends with explicit softmax_n. With `n=0` its softmax is only observed."""
    with _Swap(model, n, observer):
        yield
