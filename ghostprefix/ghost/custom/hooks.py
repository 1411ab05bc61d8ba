"""The hooks of a model of one's own, which run each of its methods within mode.py's `GhostMode`."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...errors import UnsupportedModelError
from ...internals import SDPA, Function, tensors_in
from .. import subclass
from ..compiler import assign, is_in_autograd_function
from ..counts import N
from ..hooks import Hooks
from ..learned import ZeroTokens
from ..slot import Args, Kwargs
from .deferred import is_deferred, running_through
from .mode import PASS_INPUTS, GhostMode, Running, Site, count_attentions, refuse

IDLE_CALLS = 16  # in training, LayerDrop may skip all attention for a few calls in a row


class OwnHooks(Hooks):
    """Runs a module's methods within `GhostMode`. `tokens` is None if n goes by layer, and the module is not one."""

    is_own = True
    is_trial = False
    kernel = ""  # an attention function that is out of reach, and that the module's code names
    idle_calls_left = 0  # for the outermost module, until it has attended
    # What its calls have shown so far. Each is replaced and never changed, so that the compiler notices.
    has_attended = False  # kept for the outermost module
    heads = 0  # 0 unless its own code attends
    sites: Mapping[Site, bool] = {}  # whether each of its softmaxes is attention
    followed: frozenset[tuple[str, bool]] = frozenset()  # the methods that flow.py has seen, in training or not

    def __init__(self, n: N, name: str, tokens: ZeroTokens | None, *, is_outermost: bool) -> None:
        super().__init__(n)
        self.name, self.tokens, self.is_outermost = name, tokens, is_outermost

    def attach(self, module: nn.Module) -> None:
        self.register(module)
        subclass.extend(module)

    def is_on(self, module: nn.Module) -> bool:
        return hasattr(type(module), subclass.STOCK)

    def describe(self) -> str:
        return (
            f"ghost: n={self.tokens.n}{', learned' if self.tokens.learns else ''}" if self.heads and self.tokens else ""
        )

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
        with mode.following(module) if self.is_trial else nullcontext(), mode:
            output = run_in_mode(module, self, mode, method, args, kwargs)
        mode.finish()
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
    must_attend = method.__name__ == "forward" and (hooks.is_outermost or bool(hooks.kernel)) and not is_paused
    caller, had_attended, counted = mode.running, mode.has_attended, count_attentions(0)
    assign(mode, "running", Running(module, hooks, is_in_autograd_function(), is_first_call))
    assign(mode, "has_attended", False)
    try:
        output = method(module, *args, **kwargs)
    finally:
        assign(mode, "running", caller)
    if is_eager and (is_first_call or must_attend):
        mode.check_softmaxes()
    if must_attend and not (is_eager and is_deferred(output)):
        hooks.require_attention(module, mode.has_attended or count_attentions(0) > counted)
    assign(mode, "has_attended", had_attended or mode.has_attended)
    return output
