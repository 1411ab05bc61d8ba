"""A model of one's own: while any of its methods runs, torch's attention functions get the zero token of sdpa.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ... import compat
from ...errors import UnsupportedModelError
from .. import sdpa, subclass
from ..counts import N
from ..hooks import Hooks
from ..learned import ZeroTokens
from ..slot import Args, Kwargs
from . import multihead
from .handwritten import KERNELS, Watch

ADVICE = "Have it call F.scaled_dot_product_attention, or put `ghostprefix.softmax_one` in place of its softmax."
_traced = [0]


class OwnHooks(Hooks):
    """Runs a module's methods within `GhostMode`. `tokens` is None if n goes by layer, and the module is not one."""

    has_attended = False  # in any call so far; kept for the outermost module
    heads = 0  # of its own last call of attention, during a trial run

    def __init__(self, n: N, name: str, tokens: ZeroTokens | None, *, is_outermost: bool) -> None:
        super().__init__(n)
        self.name, self.tokens, self.is_outermost = name, tokens, is_outermost
        self.kernel = ""  # another library's, which its code names

    def attach(self, module: nn.Module) -> None:
        self.register(module)
        subclass.extend(module)
        methods = subclass.methods_of(getattr(type(module), subclass.STOCK)).values()
        names = (name for method in methods for name in method.__code__.co_names if name in method.__globals__)
        self.kernel = next((name for name in names if KERNELS.search(name) and name.islower()), "")

    def is_on(self, module: nn.Module) -> bool:
        return hasattr(type(module), subclass.STOCK)

    def around(self, module: nn.Module, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        for mode in compat.function_modes():
            if isinstance(mode, GhostMode):
                return self._inside(mode, module, method, args, kwargs)
        mode = GhostMode()  # this is the outermost call, or a checkpoint's second run
        with mode:
            output = self._inside(mode, module, method, args, kwargs)
        if mode.is_checkpointed:
            for tensor in compat.tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(partial(self.require_same_side, self.is_paused()))
        return output

    def _inside(self, mode: "GhostMode", module: nn.Module, method: Any, args: Args, kwargs: Kwargs) -> Any:
        must_attend = method.__name__ == "forward" and (self.is_outermost or bool(self.kernel))
        caller, traced = mode.running, _traced_calls(0)
        compat.assign(mode, "running", (module, self, compat.is_in_autograd_function()))
        if must_attend:
            compat.assign(mode, "has_attended", False)
        try:
            output = method(module, *args, **kwargs)
        finally:
            compat.assign(mode, "running", caller)
        if must_attend and not (self.pauses and self.is_paused()):
            self._require_attention(mode.has_attended or _traced_calls(0) > traced)
        return output

    def _require_attention(self, has_attended: bool) -> None:
        if has_attended:
            compat.assign(self, "has_attended", True)
        elif self.kernel:
            raise UnsupportedModelError(f"{self.name} attends with {self.kernel}, out of the ghost's reach. {ADVICE}")
        elif not self.has_attended:
            raise UnsupportedModelError(f"{self.name} ran no attention that the ghost can reach. {ADVICE}")


class GhostMode(TorchFunctionMode):
    def __init__(self, *, is_trial: bool = False) -> None:
        super().__init__()
        self.is_trial = is_trial
        self.running: Any = None  # the innermost module, its hooks, and whether a reentrant checkpoint was running it
        self.has_attended = self.is_checkpointed = False
        self.watch = Watch()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.running is None:
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention or func is F.multi_head_attention_forward:
            return self._attend(func, args, kwargs)
        hooks = self.running[1]
        if (fault := self.watch.fault_in(func, args, kwargs)) and not (hooks.pauses and hooks.is_paused()):
            raise UnsupportedModelError(f"{hooks.name} {fault}, out of the ghost's reach. {ADVICE}")
        return compat.pass_on(func, args, kwargs)

    def _attend(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        module, hooks, was_in_checkpoint = self.running
        compat.assign(self, "has_attended", True)
        if torch.compiler.is_dynamo_compiling():
            _traced_calls(1)
        if compat.is_in_autograd_function():
            self.is_checkpointed = True
            if not was_in_checkpoint:
                raise UnsupportedModelError(
                    f"{hooks.name} checkpoints a plain function, whose second run would lack the ghost. "
                    "Checkpoint a module, or one of its methods."
                )
        if hooks.pauses and hooks.is_paused():
            return func(*args, **kwargs)
        if self.is_trial:
            is_sdpa = func is F.scaled_dot_product_attention
            hooks.heads = (args[0] if args else kwargs["query"]).shape[1:-2].numel() if is_sdpa else args[4]
        if hooks.tokens is None:
            raise UnsupportedModelError(
                f"{hooks.name} attends now, and did not on the `inputs` that `wrap` was given, so it has no n."
            )
        count, log_n = hooks.tokens.count, hooks.tokens.log_n_in(module)
        if not count:
            return (sdpa.kernel if func is F.scaled_dot_product_attention else func)(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return sdpa.attend(count, log_n, *args, **kwargs)
        if kwargs["need_weights"]:
            return multihead.with_weights(count, log_n, args, kwargs)
        return multihead.through(partial(sdpa.attend, count, log_n), args, kwargs), None


@torch.compiler.assume_constant_result
def _traced_calls(more: int) -> int:
    """Count attention while it is traced, because the compiler forgets what was assigned within a checkpoint."""
    _traced[0] += more
    return _traced[0]


def name_of(path: str, module: nn.Module) -> str:
    return f"{path} ({type(module).__name__})" if path else type(module).__name__
