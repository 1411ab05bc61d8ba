"""Swap the softmax inside a model's own attention, which keeps its scaling, capping and masks."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import backend_field
from .softmax import softmax_n

# Gets the attention module's name, its scores and its weights.
Observer = Callable[[str, Tensor, Tensor], None]
# One n for all, or one for each attention module. There, a tensor is ln n for each head.
Counts = float | Mapping[nn.Module, float | Tensor]
SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)


class _Swap(TorchFunctionMode):
    def __init__(self, n: float, by_name: dict[str, float | Tensor], observer: Observer | None) -> None:
        super().__init__()
        self.n, self.by_name, self.observer = n, by_name, observer
        self.running: list[str] = []
        self.thread = threading.get_ident()

    def enter(self, name: str) -> None:
        if threading.get_ident() == self.thread:
            self.running.append(name)

    def leave(self) -> None:
        if threading.get_ident() == self.thread:
            self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return sdpa_written_out(lambda scores: self._softmax(scores, -1), *args, **kwargs)
        # Scores are [B, H, Q, K], or [B * H, Q, K] inside attention. Routers have fewer axes.
        if func not in SOFTMAXES or args[0].ndim < (3 if self.running else 4):
            return func(*args, **kwargs)
        return self._softmax(args[0], args[1] if len(args) > 1 else kwargs["dim"], kwargs.get("dtype"))

    def _softmax(self, scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        n = next((self.by_name[name] for name in reversed(self.running) if name in self.by_name), self.n)
        if isinstance(n, Tensor) or n:
            n = n.exp().view(-1, 1, 1) if isinstance(n, Tensor) else n
            weights = softmax_n(scores.to(dtype or scores.dtype), dim, n)
        else:
            weights = scores.softmax(dim, dtype=dtype)
        if self.observer:
            self.observer(self.running[-1] if self.running else "", scores, weights)
        return weights


def sdpa_written_out(
    softmax: Callable[[Tensor], Tensor],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal or hasattr(attn_mask, "variant"):  # torch's CausalBias
        ends_together = not is_causal and attn_mask.variant.name == "LOWER_RIGHT"
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        attn_mask = attn_mask.tril((key.shape[-2] - query.shape[-2]) * ends_together)
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.where(attn_mask, -torch.inf)
    is_blind = scores.isneginf().all(-1, keepdim=True)  # the kernel gives such a row zeros
    output = F.dropout(softmax(scores).masked_fill(is_blind, 0), dropout_p) @ value
    # Callers `view` it as the kernel lays it out.
    return torch.empty_like(query, dtype=output.dtype).copy_(output) if output.shape == query.shape else output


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
    """Inside the block, `model` attends with explicit softmax_n. With `n=0` its softmax is only observed."""
    if isinstance(n, Mapping):
        swap = _Swap(0, {name: n[module] for name, module in model.named_modules() if module in n}, observer)
    else:
        swap = _Swap(n, {}, observer)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if re.search("Attention|Attn|MLA", type(module).__name__):
                stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: swap.enter(name)))
                stack.enter_context(module.register_forward_hook(lambda *_: swap.leave(), always_call=True))
        stack.enter_context(implementation(model, attn=backend))
        stack.enter_context(swap)
        yield
