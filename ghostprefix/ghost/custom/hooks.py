"""The hooks of a model of one's own, which run each of its methods within mode.py's `GhostMode`."""

from collections.abc import Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...errors import InputError, UnsupportedModelError
from ...internals import SDPA, Function, tensors_in
from .. import subclass
from ..compiler import assign, is_in_autograd_function
from ..counts import N
from ..hooks import Hooks
from ..learned import ZeroTokens
from ..slot import Args, Kwargs
from .account import PASS_INPUTS, refuse
from .deferred import is_deferred, running_through
from .mode import GhostMode, Running, count_attentions

IDLE_CALLS = 16  # in training, LayerDrop may skip all attention for a few calls in a row


class Words:
    """What the user has told `wrap` in `is_attention`."""

    def __init__(self, is_attention: Mapping[str, bool]) -> None:
        is_a_mapping = isinstance(is_attention, Mapping)
        if not (is_a_mapping and all(type(key) is str and type(word) is bool for key, word in is_attention.items())):
            raise InputError(f'`is_attention` takes a dict such as {{"Pool:42": False}}, not {is_attention!r:.80}.')
        self.given, self.unused = is_attention, set(is_attention)

    def on(self, names: list[str], line: int) -> bool | None:
        """Return the word on a line of a module with these names. The last key that fits it counts."""
        spellings = [*names, *(f"{name}:{line}" for name in names)]
        keys = [key for key in self.given if any(fnmatchcase(each, key) for each in spellings)]
        self.unused.difference_update(keys)
        return self.given[keys[-1]] if keys else None


class OwnHooks(Hooks):
    """Runs a module's methods within `GhostMode`.

    `tokens` is None if n goes by layer, and the module is not one. `n` is 0 in a part that was unwrapped on its own.
    """

    is_own = True
    is_trial = False
    words: Words | None = None  # for a trial
    is_a_part = False  # of a larger wrapped model, although it was also given to `wrap` itself
    kernel = ""  # an attention function that is out of reach, and that the module's code names
    idle_calls_left = 0  # for the outermost module, until it has attended
    # What its calls have shown so far. Each is replaced and never changed, so that the compiler notices.
    has_attended = False  # kept for the outermost module
    heads = 0  # 0 unless its own code attends
    # Whether each softmax is attention, by its line and its number of axes. Minus that number is for one entry alone.
    sites: Mapping[tuple[int, int], bool] = {}
    settled: Mapping[int, bool] = {}  # by line, where the user's word decided that
    followed: frozenset[tuple[str, bool]] = frozenset()  # the methods that were watched, in training or not

    def __init__(self, n: N, name: str, tokens: ZeroTokens | None, *, is_outermost: bool) -> None:
        super().__init__(n)
        self.name, self.tokens, self.is_outermost = name, tokens, is_outermost

    def attach(self, module: nn.Module) -> None:
        self.register(module)
        subclass.extend(module)

    def is_on(self, module: nn.Module) -> bool:
        return hasattr(type(module), subclass.STOCK)

    def describe(self) -> str:
        if not (self.n and self.heads and self.tokens):
            return ""
        return f"ghost: n={self.tokens.n}{', learned' if self.tokens.learns else ''}"

    @property
    def path(self) -> str:
        return self.name.rpartition(" (")[0]

    @property
    def class_name(self) -> str:
        return self.name.rpartition(" (")[2].removesuffix(")")

    def word_on(self, line: int) -> bool | None:
        """Return whether the user has called a line's softmax attention, in this call of `wrap` or an earlier one."""
        word = self.words.on([self.path, self.class_name], line) if self.words else None
        if word is not None and self.settled.get(line, word) != word:  # the user has had a change of mind
            self.settled = {other: each for other, each in self.settled.items() if other != line}
        return self.settled.get(line) if word is None else word

    def note_heads(self, heads: int) -> None:
        """Note that the module attends. If its attentions differ in their heads, they share one n."""
        self.heads = heads if self.heads in (0, heads) else 1

    def around(self, module: nn.Module, method: Function, args: Args, kwargs: Kwargs) -> Any:
        for mode in torch.overrides._get_current_function_mode_stack():
            if isinstance(mode, GhostMode):
                return run_in_mode(module, self, mode, method, args, kwargs)
        mode = GhostMode(is_trial=self.is_trial)  # this is the outermost call, or a checkpoint's second run
        if torch.compiler.is_dynamo_compiling():
            with mode:
                return run_in_mode(module, self, mode, method, args, kwargs)
        with mode.watching(module) if self.is_trial else nullcontext(), mode:
            output = run_in_mode(module, self, mode, method, args, kwargs)
        mode.finish(module)
        if mode.is_checkpointed:
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(partial(self.require_same_side, self.is_paused()))
        return running_through(partial(self._resume, module), output) if is_deferred(output) else output

    def _resume(self, module: nn.Module, step: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(module, lambda _: step(*args, **kwargs), (), {})

    def require_attention(self, module: nn.Module, has_attended: bool) -> None:
        if has_attended:
            assign(self, "has_attended", True)
        elif self.kernel:
            refuse(self, f"attends with {self.kernel}")
        elif module.training and self.idle_calls_left and not self.has_attended:
            assign(self, "idle_calls_left", self.idle_calls_left - 1)
        elif not self.has_attended:
            is_replaced = F.scaled_dot_product_attention is not SDPA
            raise UnsupportedModelError(
                f"{self.name} ran no attention that the ghost can reach: no F.scaled_dot_product_attention"
                f"{', which something has replaced' if is_replaced else ''}, and no softmax over two or more keys. "
                f"{PASS_INPUTS}"
            )


def run_in_mode(module: nn.Module, hooks: OwnHooks, mode: GhostMode, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run one method, and raise if it attended without the ghost."""
    is_paused = bool(hooks.pauses) and hooks.is_paused()
    is_eager = not torch.compiler.is_dynamo_compiling()
    is_first_call = is_eager and not is_paused and mode.begin_first_call(module, hooks, method.__name__)
    must_attend = (
        method.__name__ == "forward" and (hooks.is_outermost or bool(hooks.kernel)) and hooks.n and not is_paused
    )
    caller, had_attended, counted = mode.running, mode.has_attended, count_attentions(0)
    unjudged = mode.unjudged() if is_eager else 0
    assign(mode, "running", Running(module, hooks, is_in_autograd_function(), is_first_call))
    assign(mode, "has_attended", False)
    try:
        output = method(module, *args, **kwargs)
    finally:
        assign(mode, "running", caller)
    if is_eager and must_attend and hooks.is_outermost and not hooks.is_a_part:
        mode.account_for_softmaxes(module)
    if must_attend and not (is_eager and is_deferred(output)):
        may_have_attended = is_eager and mode.unjudged() > unjudged  # only the whole call can tell
        hooks.require_attention(module, mode.has_attended or may_have_attended or count_attentions(0) > counted)
    assign(mode, "has_attended", had_attended or mode.has_attended)
    return output
