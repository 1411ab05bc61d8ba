"""Raise if a patched `forward` skips the hooked attention modules."""

import threading
from typing import Any

from torch import nn

from ...errors import UnsupportedModelError
from ..counts import N
from ..hooks import Hooks, hooks_in
from ..slot import Args, Kwargs
from .anatomy import home_of


class _Counts(threading.local):
    def __init__(self) -> None:
        self.attended = 0
        self.on_entry: dict[int, int] = {}


_counts = _Counts()


def is_patched(module: nn.Module) -> bool:
    return not home_of(forward_of(module)).startswith("transformers.")


def watch(module: nn.Module, attentions: list[nn.Module], n: N, *, at_least: int) -> None:
    """Make each later call of `module` raise unless it calls `at_least` of `attentions`."""
    for part, hooks in ((module, RequireCalls(n, at_least)), *((attention, CountCalls(n)) for attention in attentions)):
        if not any(type(other) is type(hooks) for other in hooks_in(part, recurse=False)):
            hooks.attach(part)


class CountCalls(Hooks):
    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        _counts.attended += 1

    def is_paused(self) -> bool:
        return False


class RequireCalls(Hooks):
    def __init__(self, n: N, at_least: int) -> None:
        super().__init__(n)
        self.at_least = at_least

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        _counts.on_entry[id(self)] = _counts.attended

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        if _counts.attended - _counts.on_entry.pop(id(self)) < self.at_least:
            raise UnsupportedModelError(
                f"the patched `forward` of {type(module).__name__} went round its attention's hooks, and ran stock "
                "softmax. It must call `self_attn(...)`, and not `self_attn.forward(...)` or code of its own."
            )


def forward_of(module: nn.Module) -> Any:
    """Return a module's `forward`, looking through accelerate's wrapper for offloading, which only moves tensors."""
    own = vars(module)
    return own["_old_forward"] if "_hf_hook" in own and "_old_forward" in own else module.forward
