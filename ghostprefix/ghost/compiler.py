"""Keep the ghost in place under `torch.compile` and torch's other transforms, mostly through their private names."""

import ctypes
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from types import CodeType
from typing import Any

import torch._dynamo.symbolic_convert
import torch._dynamo.utils
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ..errors import UnsupportedModelError
from ..internals import Function, version_of

# From 2.13 on, the compiler sees `mark_for_compiler`, and a change in a hook's state. 2.6 sees neither.
_COMPILER_NOTICES_HOOKS = version_of(torch) >= (2, 13)

_despite_checkpoint: Any = getattr(
    torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None
)


def require_on_device(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds. On an accelerator the check is queued, and fails when the device gets there."""
    if torch.compiler.is_compiling() or not condition.is_cpu:
        torch._assert_async(condition, message)
    elif not condition:
        raise UnsupportedModelError(message)


def mark_for_compiler(module: nn.Module, *, has_hooks: bool) -> None:
    """Make `torch.compile` trace a module again after it gains or loses hooks.

    It does not notice hooks, and would reuse a stock model's graph, but it does notice the type of this dictionary.
    """
    module._modules = (OrderedDict if has_hooks else dict)(module._modules)


def make_compiler_notice_hooks() -> None:
    if not _COMPILER_NOTICES_HOOKS:
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        torch.compiler.reset()  # the graphs so far lack those guards


def uncompiled_if_hooks_go_unnoticed() -> Any:
    return nullcontext() if _COMPILER_NOTICES_HOOKS else torch.compiler.set_stance("force_eager")


def run_while_tracing(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keep a function of a module out of compiled graphs. Before 2.12, torch can pass it only a constant."""
    untraced = torch.compiler.disable(function)
    by_address = torch.compiler.assume_constant_result(lambda at: untraced(ctypes.cast(at, ctypes.py_object).value))
    return lambda module: by_address(id(module))


def never_compiled_alone(function: Function) -> Any:
    """Have the compiler trace a function within its caller or not at all.

    Alone, it would compile a hook anew for each module, and take one of a mode's functions for another.
    """
    frames = torch._dynamo.eval_frame
    if hasattr(frames, "FrameExecStrategy"):
        frames.set_code_exec_strategy(function.__code__, frames.FrameExecStrategy(*[frames.FrameAction.SKIP] * 2))
    return function


def pass_on(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call what a mode was given. The compiler can trace these two only if they are called as methods."""
    if torch.compiler.is_dynamo_compiling() and (func is Tensor.unflatten or func is Tensor.split):
        return getattr(args[0], func.__name__)(*args[1:], **kwargs)
    return func(*args, **kwargs)


def size_hint(size: Any) -> int:
    """Return the present value of a size, without binding a traced program to it. One that depends on data is 2."""
    return size if isinstance(size, int) else 2 if size.node.hint is None else size.node.hint


def _tracer() -> Any:
    """Return the compiler's innermost frame, or None if it is not tracing."""
    root = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return root and root.output.current_tx


def calling_frames() -> Iterator[tuple[CodeType, int, Callable[[], Any]]]:
    """Yield each caller's code, its line, and a function that returns its first argument, from the inside out.

    While the compiler traces, they are the calls that it is tracing.
    """

    def first_argument(frame: Any) -> Any:
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        if not tracer:
            return frame.f_locals.get(names[0]) if names else None
        return getattr(frame.symbolic_locals.get(names[0]), "value", None) if names else None

    tracer = _tracer()
    frame: Any = tracer or inspect.currentframe()
    while frame is not None:
        yield frame.f_code, frame.lineno if tracer else frame.f_lineno, partial(first_argument, frame)
        frame = getattr(frame, "parent", None) if tracer else frame.f_back


def replay_traced_local(name: str, depth: int = 30) -> Tensor:
    """Run again, on the meta device, the last steps that made a local variable of the function that is being traced."""
    values: dict[torch.fx.Node, Any] = {}

    def on_meta(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return size_hint(x)
        empty = torch.empty([*map(size_hint, x.shape)], dtype=x.dtype, device="meta")
        return nn.Parameter(empty, requires_grad=False) if isinstance(x, nn.Parameter) else empty

    def replay(depth: int, node: torch.fx.Node) -> Any:
        if node not in values and depth and node.op in ("call_function", "call_method"):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), partial(replay, depth - 1))
            with suppress(Exception):  # a step that needs real values is where the history ends
                function = node.target if callable(node.target) else getattr(type(args[0]), node.target)
                values[node] = function(*args, **kwargs)
        if node not in values:
            with _disable_current_modes():
                values[node] = tree_map_only((Tensor, torch.SymInt), on_meta, node.meta.get("example_value"))
        return values[node]

    with torch.no_grad():
        return replay(depth, _tracer().symbolic_locals[name].as_proxy().node)


def allow_modes_in_checkpoints() -> None:
    """Enter and leave an empty function mode, because the compiler lets no checkpoint be the first to do so."""
    if torch.compiler.is_dynamo_compiling():
        with torch.overrides.BaseTorchFunctionMode():
            pass


def assign(owner: Any, name: str, value: Any) -> None:
    """Set an attribute in a way that the compiler allows within a checkpoint.

    Only for what a second run need not do again.
    """
    if torch.compiler.is_dynamo_compiling() and _despite_checkpoint is not None:
        _despite_checkpoint(_set, owner, name, value)
    else:
        setattr(owner, name, value)


def _set(owner: Any, name: str, value: Any) -> None:
    setattr(owner, name, value)


def is_in_autograd_function() -> bool:
    """Return whether an autograd function's forward is running, such as a reentrant checkpoint's.

    Nothing else but inference mode turns forward-mode AD off.
    """
    return not (torch.compiler.is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_transforming() -> bool:
    """Return whether a compiler, a tracer, `torch.func` or forward-mode AD is at work. They want plain operations."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
