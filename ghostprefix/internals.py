"""Look into torch's operations. The ghost and the reference both need this, and neither imports the other."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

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

Tensors = dict[str, Tensor]  # by name
Function = Callable[..., Any]


def version_of(library: Any) -> tuple[int, ...]:
    """Return a library's major and minor version."""
    return tuple(int(part) for part in library.__version__.split(".")[:2])


IS_TRANSFORMERS_5 = version_of(transformers) >= (5,)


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


def tensors_in(output: Any) -> list[Tensor]:
    """Return the tensors in nested containers and dataclasses."""
    found = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) or is_dataclass(leaf)]
    return [x for leaf in found for x in ([leaf] if isinstance(leaf, Tensor) else tensors_in(vars(leaf)))]


def viewed_tensor(tensor: Tensor) -> Tensor:
    """Return the tensor that a view is a view of, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def unobserved() -> Iterator[None]:
    """Compute where neither autograd nor any mode sees it. Selective checkpointing counts what it sees."""
    with without_function_modes(), _disable_current_modes(), torch.no_grad():
        yield


@contextmanager
def overriding(owner: Any, **values: Any) -> Iterator[None]:
    """Set an object's attributes for the block."""
    with ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
