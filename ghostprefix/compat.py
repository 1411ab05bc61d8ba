"""Every private name of torch and transformers that we use, each with its reason."""

import ctypes
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
import torch._dynamo.symbolic_convert
import torch._dynamo.utils
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch._higher_order_ops import effects
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only  # nested arguments; there is no public name

from .errors import UnsupportedModelError

# Leaves a TorchFunctionMode for one block, from code that the mode did not call.
without_function_modes = torch._C.DisableTorchFunction
# What a mode is given for F.scaled_dot_product_attention, also while something else has taken that name.
SDPA = torch._C._nn.scaled_dot_product_attention
# torch's own function, but a mode sees the calls within it, and not just the whole.
multihead_in_the_open = FunctionType(
    F.multi_head_attention_forward.__code__,
    {name: x for name, x in vars(F).items() if name != "__name__"} | {"has_torch_function": lambda tensors: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
_despite_checkpoint: Any = getattr(
    torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None
)


def version_of(library: Any) -> tuple[int, ...]:
    """Return a library's major and minor version."""
    return tuple(int(part) for part in library.__version__.split(".")[:2])


_IS_TRANSFORMERS_5 = version_of(transformers) >= (5,)
# From 2.13 on, the compiler sees `mark_for_compiler`, and a change in a hook's state. 2.6 sees neither.
_COMPILER_NOTICES_HOOKS = version_of(torch) >= (2, 13)


def backend_field(kind: str) -> str:
    """Return the config field that holds the back end for "attn" or "experts".

    The public setter refuses to change some.
    """
    return f"_{kind}_implementation_internal"


def attention_backend(config: Any) -> Any:
    # A config's own attribute lookup is slow enough to show in decoding, but the compiler can trace no other.
    lookup: Any = getattr if torch.compiler.is_dynamo_compiling() else object.__getattribute__
    return lookup(config, "_attn_implementation_internal")


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def require_on_device(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds. On an accelerator the check is queued, and fails when the device gets there."""
    if torch.compiler.is_compiling() or not condition.is_cpu:
        torch._assert_async(condition, message)
    elif not condition:
        raise UnsupportedModelError(message)


def at_a_fixed_address(buffer: Tensor) -> Tensor:
    """Tell the compiler that a buffer never moves. CUDA graphs would otherwise copy it for every step, or give up."""
    torch._dynamo.mark_static_address(buffer)
    return buffer


def longer_static_buffers(layer: Any, extra: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Have a new layer of a static cache allocate `extra` more places than it will use."""
    layer.max_cache_len += extra
    try:
        layer.lazy_initialization(*(keys, values)[: 1 + _IS_TRANSFORMERS_5])
    finally:
        layer.max_cache_len -= extra
    return layer.keys, layer.values


def is_checkpointing(model: nn.Module) -> bool:
    """Return whether gradient checkpointing is on, under either name that transformers has for it."""
    is_new = hasattr(type(model), "is_activation_checkpointing")
    return bool(getattr(model, "is_activation_checkpointing" if is_new else "is_gradient_checkpointing"))


def key_count(cache: Any, queries: int, layer: int) -> int:
    """Return how many keys the cache's next `update` returns."""
    return cache.get_mask_sizes(queries if _IS_TRANSFORMERS_5 else torch.arange(queries), layer)[0]


def children(module: nn.Module) -> dict[str, Any]:
    """Return the module's own children, and not those that a wrapper's `getattr` passes on."""
    return module._modules


def compiled_module(module: nn.Module) -> nn.Module | None:
    """Return what `torch.compile` was given, if it made this module."""
    return module._modules.get("_orig_mod")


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


def never_compiled_alone(function: Callable[..., Any]) -> Any:
    """Have the compiler trace a function within its caller or not at all.

    Alone, it would compile a hook anew for each module, and take one of a mode's functions for another.
    """
    if hasattr(frames := torch._dynamo.eval_frame, "FrameExecStrategy"):
        frames.set_code_exec_strategy(function.__code__, frames.FrameExecStrategy(*[frames.FrameAction.SKIP] * 2))
    return function


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def pass_on(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call what a mode was given. The compiler can trace these two only if they are called as methods."""
    if torch.compiler.is_dynamo_compiling() and (func is Tensor.unflatten or func is Tensor.split):
        return getattr(args[0], func.__name__)(*args[1:], **kwargs)
    return func(*args, **kwargs)


class OperationMode(TorchDispatchMode):
    """Shows `see` each of torch's low-level operations. With `spares_parameters`, writes to those are skipped."""

    supports_higher_order_operators = True

    def __init__(self, *, spares_parameters: bool = False) -> None:
        super().__init__()
        self.spares_parameters = spares_parameters

    def see(self, func: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Return the result of `run`, which calls `func` with the arguments that `given` has by name."""
        raise NotImplementedError

    # The inherited pair sets flags for the whole process, which two threads would leave wrong.
    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, composite = kwargs or {}, torch._C.DispatchKey.CompositeImplicitAutograd
        with without_function_modes():
            if not isinstance(func, torch._ops.OpOverload) or func.namespace == "prim":
                return func(*args, **kwargs)
            if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(composite):
                with self:  # autograd, which is off, would have taken it apart
                    return func._op_dk(composite, *args, **kwargs)
            if self.spares_parameters and writes(func) and isinstance(args[0], nn.Parameter):
                return args[0]
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            return self.see(func, given, lambda: func(*args, **kwargs))


def name_of_operation(func: Any) -> str:
    """Return a low-level operation's name, which is the same for all its overloads and its form in place."""
    return str(func.overloadpacket.__name__).rstrip("_")


def writes(func: Any) -> bool:
    """Return whether a low-level operation writes values into one of its arguments."""
    return func._schema.is_mutable and torch.Tag.inplace_view not in func.tags


def has_storage(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or nn.parameter.is_lazy(tensor))
    return is_plain and torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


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

    frame: Any = (tracer := _tracer()) or inspect.currentframe()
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


def softmax_backward(gradient: Tensor, weights: Tensor, dim: int) -> Tensor:
    return torch._softmax_backward_data(gradient, weights, dim, weights.dtype)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def tensors_in(output: Any) -> list[Tensor]:
    """Return the tensors in nested containers and dataclasses."""
    found = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) or is_dataclass(leaf)]
    return [x for leaf in found for x in ([leaf] if isinstance(leaf, Tensor) else tensors_in(vars(leaf)))]


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dictionary, in which a buffer can be replaced as it was registered."""
    return module._buffers


def weights_in(model: nn.Module) -> list[Tensor]:
    """Return all parameters and buffers, without running any method that the model overrides."""
    modules, waiting = set(), [model]
    while waiting:
        modules.add(module := waiting.pop())
        waiting += [child for child in module._modules.values() if child is not None and child not in modules]
    return [x for each in modules for x in (*each._parameters.values(), *each._buffers.values()) if x is not None]


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def viewed_tensor(tensor: Tensor) -> Tensor:
    """Return the tensor that a view is a view of, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def version_of_tensor(tensor: Tensor) -> int:
    """Return how often a tensor has been written in place. Inference mode does not count."""
    return 0 if tensor.is_inference() else tensor._version


def is_unchanged(tensor: Tensor, earlier: Tensor, version: int) -> bool:
    return tensor is earlier and version_of_tensor(tensor) == version


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


@contextmanager
def unobserved() -> Iterator[None]:
    """Compute where neither autograd nor any mode sees it. Selective checkpointing counts what it sees."""
    with without_function_modes(), _disable_current_modes(), torch.no_grad():
        yield


def keep_in_compiled_graphs(operation: Any) -> None:
    """Have the compiler call a custom operation that returns nothing, in order."""
    effects._register_effectful_op(operation, effects._EffectType.ORDERED)


def mark_as_watched(module: nn.Module, is_watched: bool) -> None:
    """Do for a monitor's hooks what `mark_for_compiler` does for the ghost's."""
    module._parameters = (OrderedDict if is_watched else dict)(module._parameters)


def find_file(name: str, file: str, **hub: Any) -> Path | None:
    """Return a file of a folder or a hub model, downloaded if need be. None if there is none, also when offline."""
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = transformers.utils.cached_file(name, file, **hub, **quiet)
    return None if path is None else Path(path)


def use_one_gpu(arguments: Any, device: torch.device) -> None:
    """Make a Trainer use `device` alone.

    It would take GPU 0, or with several, DataParallel, which changes the batch size.
    """
    arguments._n_gpu = 1
    arguments._setup_devices = arguments.distributed_state.device = device
    if device.type == "cuda":
        torch.cuda.set_device(device)


def forget_adapter(model: nn.Module) -> None:
    """Clear transformers' note that a model has an adapter.

    It is set before one is added, and would stop saving after a refusal.
    """
    vars(model).pop("_hf_peft_config_loaded", None)


def commit_of(config: Any) -> str | None:
    """Return the hub commit that a config was loaded from."""
    return vars(config).get("_commit_hash")


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def holds(module: nn.Module, before: int, after: int) -> bool:
    """Return whether two hooks are still registered. Tools clear these dictionaries, and a handle cannot tell."""
    return before in module._forward_pre_hooks and after in module._forward_hooks


def forward_of(module: nn.Module) -> Any:
    """Return a module's `forward`, looking through accelerate's wrapper for offloading, which only moves tensors."""
    own = vars(module)
    return own["_old_forward"] if "_hf_hook" in own and "_old_forward" in own else module.forward


def is_for_context_parallelism(function: Any) -> bool:
    """Return whether this is the SDPA or the hook that torch or accelerate installs for context parallelism."""
    function = getattr(function, "func", function)
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
    return "context_parallel" in name or name.startswith("torch.distributed.tensor.experimental._attention")


def let_accelerate_shard_on_the_cpu() -> None:
    """Let accelerate use FSDP on CPUs. It turns FSDP on for accelerators alone, though torch shards on both."""
    from accelerate import DistributedType, PartialState

    if PartialState().distributed_type == DistributedType.MULTI_CPU:
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
