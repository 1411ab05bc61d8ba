"""Swap the softmax inside a model's own attention, which keeps its scaling, capping and masks."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import backend_field
from .kernels import multihead_written_out, sdpa_written_out
from .softmax import softmax_n

# Gets the attention module's name, its scores and its weights.
Observer = Callable[[str, Tensor, Tensor], None]
# One n for all, or one for each attention module. There, a tensor is ln n for each head.
Counts = float | Mapping[nn.Module, float | Tensor]
SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)


_MULTIHEAD = inspect.signature(F.multi_head_attention_forward)


class _Swap(TorchFunctionMode):
    """Computes explicit softmax_n wherever `attentions` call torch's attention, or with `by_hand` a softmax too."""

    def __init__(
        self, attentions: dict[str, nn.Module], n: Counts, observer: Observer | None, *, by_hand: bool
    ) -> None:
        super().__init__()
        self.n, self.observer, self.by_hand = n, observer, by_hand
        self.names = {id(module): name for name, module in attentions.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return sdpa_written_out(self._softmax, *args, **kwargs)
        if func is F.multi_head_attention_forward and not self.by_hand:
            return multihead_written_out(self._softmax, **_MULTIHEAD.bind(*args, **kwargs).arguments)
        # Scores are [B, H, Q, K], or [B * H, Q, K] inside attention. Routers have fewer axes.
        if self.by_hand and func in SOFTMAXES and args[0].ndim >= (3 if self._callers() else 4):
            return self._softmax(args[0], args[1] if len(args) > 1 else kwargs["dim"], kwargs.get("dtype"))
        return func(*args, **kwargs)

    def _callers(self) -> list[nn.Module]:
        """Return the attentions that are running, innermost first. A method may be called without its hooks."""
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return [owner for owner in owners if isinstance(owner, nn.Module) and id(owner) in self.names]

    def _softmax(self, scores: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
        n: Any = self.n
        callers = self._callers()
        if isinstance(n, Mapping):
            n = next((n[module] for module in callers if module in n), 0)
        if isinstance(n, Tensor):
            heads = scores.shape[1:-2]
            n = n.exp().view(*(heads if heads.numel() == n.numel() else [-1]), 1, 1)
        if isinstance(n, Tensor) or n:
            weights = softmax_n(scores.to(dtype or scores.dtype), dim, n)
        else:
            weights = scores.softmax(dim, dtype=dtype)
        if self.observer:
            self.observer(self.names[id(callers[0])] if callers else "", scores, weights)
        return weights


@contextmanager
def implementation(model: nn.Module, **choices: str) -> Iterator[None]:
    """Choose back ends for the block, such as `attn="eager"` and `experts="eager"`."""
    configs = {id(m.config): m.config for m in model.modules() if "config" in vars(m)}
    with ExitStack() as undo:
        for config in configs.values():
            for kind, choice in choices.items():
                if hasattr(config, name := backend_field(kind)):
                    undo.callback(setattr, config, name, getattr(config, name))
                    setattr(config, name, choice)
        yield


@contextmanager
def explicit_softmax(
    model: nn.Module, n: Counts = 1, observer: Observer | None = None, *, backend: str = "eager"
) -> Iterator[None]:
    """Make a transformers model attend with explicit softmax_n inside the block. With `n=0` it is only observed."""
    named = {name: each for name, each in model.named_modules() if re.search("Attention|Attn|MLA", type(each).__name__)}
    with implementation(model, attn=backend), _Swap(named, n, observer, by_hand=True):
        yield


def explicit_attention(model: nn.Module, n: Counts = 1, observer: Observer | None = None) -> TorchFunctionMode:
    """Return the context of `explicit_softmax` for a model of one's own."""
    return _Swap(dict(model.named_modules()), n, observer, by_hand=False)
