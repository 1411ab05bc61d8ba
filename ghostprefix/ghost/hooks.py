"""A pair of forward hooks that can be paused, removed, copied and pickled with its module."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..errors import InputError, UnsupportedModelError
from ..internals import Function
from .compiler import mark_for_compiler, uncompiled_if_hooks_go_unnoticed
from .slot import Args, Kwargs

ATTRIBUTE = "_ghostprefix_hooks"
BASE = "__base__"  # the weights under all adapters, as PEFT calls them


class _ThisThread(threading.local):
    paused: tuple["Hooks", ...] = ()


_this_thread = _ThisThread()
_pausing = threading.Lock()


class Hooks:
    """Runs `before` and `after` round a module's call. A copy of the module gets independent hooks."""

    state: Any = None  # if a model's adapters differ in their ghost, this says what the active ones have
    index = 0  # among the attentions that learn n
    is_own = False  # whether they are for a model of one's own

    def __init__(self, n: Any) -> None:
        self.n = n
        self.pauses = 0  # over all threads; spares the usual call a thread-local lookup
        self.handles: list[RemovableHandle] = []

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs, /) -> tuple[Args, Kwargs] | None:
        return None

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any, /) -> Any:
        return None

    def around(self, module: nn.Module, method: Function, args: Args, kwargs: Kwargs, /) -> Any:
        """Call one method of the module. Hooks override this to run the method inside a block; see subclass.py."""
        return method(module, *args, **kwargs)

    def describe(self) -> str:
        """Return what printing the module says of its ghost."""
        return ""

    def register(self, module: nn.Module) -> None:
        vars(module).setdefault(ATTRIBUTE, []).append(self)
        mark_for_compiler(module, has_hooks=True)

    def attach(self, module: nn.Module) -> None:
        self.register(module)
        self.handles.append(module.register_forward_pre_hook(self._before, with_kwargs=True))
        # First in line, so that other hooks see outputs of the stock shape.
        self.handles.append(module.register_forward_hook(self._after, with_kwargs=True, prepend=True))

    def is_on(self, module: nn.Module) -> bool:
        """Return whether both hooks are still registered. Tools clear these dictionaries, and a handle cannot tell."""
        return self.handles[0].id in module._forward_pre_hooks and self.handles[1].id in module._forward_hooks

    def ask(self, state: Any) -> None:
        """Make each call look up in `state` which ghost the active adapter needs. Pass None to stop that."""
        _count_pause([self], (state is not None) - (self.state is not None))
        self.state = state

    def is_paused(self) -> bool:
        if self.state is not None and self.state.are_stock():
            return True
        return any([self is other for other in _this_thread.paused])  # an older compiler cannot trace a generator

    def require_same_side(self, was_paused: bool, gradient: Tensor) -> None:
        """Raise if `disabled` was entered or left since the forward pass.

        Checkpointing runs the layers again in backward.
        """
        if self.is_paused() != was_paused:
            raise UnsupportedModelError("when checkpointing, run forward and backward on the same side of `disabled`.")

    def _before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        return None if self.pauses and self.is_paused() else self.before(module, args, kwargs)

    def _after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        return None if self.pauses and self.is_paused() else self.after(module, args, kwargs, output)


def hooks_in(model: nn.Module, *, recurse: bool = True) -> list[Hooks]:
    if not isinstance(model, nn.Module):
        raise InputError(f"this takes a model in memory, not {model!r:.80}. `ghostprefix.load` opens one by its name.")
    modules = model.modules() if recurse else [model]
    return [hooks for module in modules for hooks in vars(module).get(ATTRIBUTE, ())]


def is_hooked(module: nn.Module) -> bool:
    """Return whether the module was given hooks, and still has them all."""
    own = vars(module).get(ATTRIBUTE, ())
    for hooks in own:
        if not hooks.is_on(module):
            return False
    return bool(own)


def remove_hooks(model: nn.Module, kind: Any = object) -> None:
    for module in (module for module in model.modules() if ATTRIBUTE in vars(module)):
        own = vars(module)[ATTRIBUTE]
        for hooks in [hooks for hooks in own if isinstance(hooks, kind)]:
            own.remove(hooks)
            for handle in hooks.handles:
                handle.remove()
        if not own:
            del vars(module)[ATTRIBUTE]
            mark_for_compiler(module, has_hooks=False)


@contextmanager
def paused(all_hooks: list[Hooks]) -> Iterator[None]:
    """Pause hooks in this thread alone: another thread must not get stock softmax unasked."""
    _count_pause(all_hooks, +1)
    try:
        # Checkpointing reruns layers during backward, which on a GPU would be another thread.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, unpaused(but=(*_this_thread.paused, *all_hooks)), uncompiled_if_hooks_go_unnoticed():
            yield
    finally:
        _count_pause(all_hooks, -1)


@contextmanager
def unpaused(but: tuple[Hooks, ...] = ()) -> Iterator[None]:
    outer, _this_thread.paused = _this_thread.paused, but
    try:
        yield
    finally:
        _this_thread.paused = outer


def _count_pause(all_hooks: list[Hooks], change: int) -> None:
    with _pausing:
        for hooks in all_hooks:
            hooks.pauses += change
