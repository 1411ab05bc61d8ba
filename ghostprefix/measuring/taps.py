"""Hooks and a mode that pass a run's tensors to a listener, and leave the run as it would have been.

They only pick tensors out, so the compiler traces them without a break. In its graph they are one opaque operation.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._higher_order_ops import effects
from torch.overrides import TorchFunctionMode

from ..ghost import allow_modes_in_checkpoints, never_compiled_alone, pass_on
from ..internals import SDPA, multihead_in_the_open, unobserved
from ..options import Json
from ..running import first_states
from .sequences import TELLING

Listener = Callable[[str, int, Json], None]  # takes an event, a block's number, and values by name
listeners: dict[str, Listener] = {}
_SCHEMA = "(str key, str event, int block, str names, Tensor[] tensors, float[] numbers) -> ()"
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Tap:
    """A forward hook or pre-hook. A copy or a pickle of its module gets one that does nothing, and is not ours."""

    def __init__(self, key: str, event: str, block: int, module: nn.Module) -> None:
        self.key, self.event, self.block = key, event, block
        self.parameters = tuple(inspect.signature(module.forward).parameters)

    @never_compiled_alone
    def __call__(self, module: nn.Module, args: Any, kwargs: Any, *output: Any) -> None:
        if output:
            send(self.key, self.event, self.block, {"states": first_states(output), "twins": _has_twins(output[0])})
            return
        allow_modes_in_checkpoints()
        given = dict(zip(self.parameters, args, strict=False), **kwargs)
        told = {name: x for name, x in given.items() if isinstance(x, Tensor) and _is_telling(name)}
        first = next(iter([x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]), None)
        send(self.key, self.event, self.block, {**told, "states": first_states((args, kwargs)), "first": first})

    def __reduce__(self) -> Any:
        return getattr, (nullcontext(), "__exit__")


class AttentionTap(TorchFunctionMode):
    """Passes on the arguments of SDPA. It is outside the ghost's modes, so it sees the zero token among the keys."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    @never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return multihead_in_the_open(*args, **kwargs)
        if func is SDPA or func is torch.ops.aten.scaled_dot_product_attention.default:
            send(self.key, "attend", 0, dict(zip(_SDPA_ARGUMENTS, args, strict=False), **kwargs))
        return pass_on(func, args, kwargs)


def send(key: str, event: str, block: int, values: Json) -> None:
    if torch.compiler.is_dynamo_compiling():
        tensors = {name: x.detach() for name, x in values.items() if isinstance(x, Tensor)}
        numbers = {name: float(x) for name, x in values.items() if isinstance(x, int | float)}
        names = " ".join([*tensors, *numbers])
        if tensors:
            _from_a_graph(key, event, block, names, [*tensors.values()], [*numbers.values()])
    elif not (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # an export gets none of this
        _deliver(key, event, block, {name: x for name, x in values.items() if x is not None})


@torch.compiler.disable
def _deliver(key: str, event: str, block: int, values: Json) -> None:
    is_in_backward = torch._C._current_graph_task_id() != -1  # which is when checkpointing runs a block again
    if key in listeners and not is_in_backward:
        with unobserved():
            listeners[key](event, block, values)


@torch.library.custom_op("ghostprefix::monitor", mutates_args=(), schema=_SCHEMA)
def _from_a_graph(key: str, event: str, block: int, names: str, tensors: list[Tensor], numbers: list[float]) -> None:
    # The graph reuses its memory, so an alias keeps `Stream` from taking a new value for an old one.
    _deliver(key, event, block, dict(zip(names.split(), [*(x.detach() for x in tensors), *numbers], strict=True)))


_from_a_graph.register_fake(lambda *_: None)
# It returns nothing, so the compiler would otherwise drop it.
effects._register_effectful_op(torch.ops.ghostprefix.monitor.default, effects._EffectType.ORDERED)


def _has_twins(output: Any) -> bool:
    """Return whether an output starts with two tensors of one shape, as a branch and its residual would."""
    pair = [x for x in output[:2] if isinstance(x, Tensor)] if isinstance(output, tuple | list) else []
    return len(pair) == 2 and not pair[0].is_nested and pair[0].shape == pair[1].shape


@torch.compiler.assume_constant_result
def _is_telling(name: str) -> bool:
    return bool(TELLING.fullmatch(name))


def mark_as_watched(module: nn.Module, is_watched: bool) -> None:
    """Make `torch.compile` trace a module again after it gains or loses a gatherer's hooks."""
    module._parameters = (OrderedDict if is_watched else dict)(module._parameters)
