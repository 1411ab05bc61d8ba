"""Run a model of one's own, and leave no trace in it or in its inputs."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...randomness import keeping_random_state

Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any]
Convert = Callable[[Tensor], Tensor]


def call(model: Any, inputs: Inputs) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def copy_of(value: Any, model: nn.Module, convert: Convert | None = None) -> Any:
    """Return a deep copy that shares a model's modules and parameters. Other tensors pass through `convert`."""
    with _CopyingTensors(convert):
        return _copied(value, {id(each): each for each in (*model.modules(), *model.parameters())})


@contextmanager
def borrowed(model: nn.Module, convert: Convert | None = None) -> Iterator[None]:
    """Undo after the block whatever it changes in a model's modules. Meanwhile they hold copies of their state."""
    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    states = copy_of([vars(module) for module in modules], model, convert)
    with ExitStack() as undo, keeping_random_state(), torch.compiler.set_stance("force_eager"):
        for module, state in zip(modules, states, strict=True):
            undo.callback(object.__setattr__, module, "__class__", type(module))
            undo.callback(object.__setattr__, module, "__dict__", vars(module))
            object.__setattr__(module, "__dict__", state)
        yield


def _copied(value: Any, known: dict[int, Any]) -> Any:
    """Return a deep copy, which shares whatever cannot be copied, such as a lock or an open file."""
    complete = len(known)
    try:
        return copy.deepcopy(value, known)
    except Exception:  # a `__deepcopy__` may raise anything
        while len(known) > complete:
            known.popitem()
    if type(value) in (list, tuple):
        return type(value)(_copied(item, known) for item in value)
    if isinstance(value, dict):
        known[id(value)] = shallow = copy.copy(value)
        shallow.update({key: _copied(item, known) for key, item in value.items()})
        return shallow
    return value


class _CopyingTensors(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that has a history, as in a cache, wherever an object keeps it."""

    def __init__(self, convert: Convert | None) -> None:
        super().__init__()
        self.convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and (self.convert or not args[0].is_leaf):
            return (self.convert or Tensor.detach)(args[0].detach().clone())
        return func(*args, **kwargs or {})
