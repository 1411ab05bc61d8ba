"""What a refit changes in a model, and the hooks that apply it while the ghost is on. No weight is written."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from .. import compat
from ..errors import UnsupportedModelError
from .hooks import BASE, Hooks
from .transformers.anatomy import find_backbones, follow, layers_of

_CHANGES = "_ghostprefix_changes"  # on each layer, so that a layer which is moved or copied takes its own along
_SILENCED, _POSITIONS = ".silenced", "skips_first_position"


@dataclass(frozen=True, eq=False)
class Refit:
    """The changes that move a model's sink to the ghost. Each name starts with its layer's index.

    Attributes:
        biases: What to add, such as `3.self_attn.k_proj.bias`. A norm has an `input_bias` or an `output_bias`.
        silenced: The inputs that a linear map must ignore, such as some neurons of `11.mlp.down_proj`.
        skips_first_position: Whether each learned position takes the embedding of the next one.
    """

    biases: dict[str, Tensor] = field(default_factory=dict)
    silenced: dict[str, Tensor] = field(default_factory=dict)
    skips_first_position: bool = False

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = self.biases | {name + _SILENCED: neurons for name, neurons in self.silenced.items()}
        if self.skips_first_position:
            tensors[_POSITIONS] = torch.tensor(True)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Refit":
        biases = {name: tensor for name, tensor in tensors.items() if name.endswith("bias")}
        silenced = {name.removesuffix(_SILENCED): x for name, x in tensors.items() if name.endswith(_SILENCED)}
        return cls(biases, silenced, bool(tensors.get(_POSITIONS)))

    def to_bytes(self) -> bytes:
        tensors = {_POSITIONS: torch.tensor(False)} | self.to_tensors()
        return safetensors.torch.save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()


class Change:
    """One change of a refit, as a hook on the module at `path` in a layer.

    It goes round any adapter on that module, and acts only while the backbone's guard is not paused.
    """

    guard: Hooks
    hooks_of = staticmethod(compat.pre_hooks)

    def __init__(self, name: str, path: list[str], by_weights: dict[str, Tensor]) -> None:
        self.name, self.path, self.by_weights = name, path, by_weights
        self.converted = dict(by_weights)  # they are no buffers, so `model.to` does not reach them

    def register(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self, prepend=True)

    def __call__(self, module: nn.Module, /, *call: Any) -> Any:
        raise NotImplementedError

    def values(self, device: torch.device, dtype: torch.dtype) -> Tensor | None:
        """Return the active weights' values, or None if they have none or the ghost is off."""
        guard = self.guard
        if guard.pauses and guard.is_paused():
            return None
        weights = BASE if guard.state is None else guard.state.active_name()
        values = self.converted.get(weights)
        if values is None or (values.dtype == dtype and values.device == device):
            return values
        if compat.is_transforming():
            return self.by_weights[weights].to(device, dtype)
        with torch.inference_mode(False):
            values = self.converted[weights] = self.by_weights[weights].to(device, dtype)
        return values


class AddToOutput(Change):
    hooks_of = staticmethod(compat.forward_hooks)

    def register(self, module: nn.Module) -> None:
        module.register_forward_hook(self, prepend=True)

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        bias = self.values(output.device, output.dtype)
        return output if bias is None else output + bias


class AddToInput(Change):
    def __call__(self, module: nn.Module, args: Any) -> Any:
        bias = self.values(args[0].device, args[0].dtype)
        return None if bias is None else (args[0] + bias, *args[1:])


class Silence(Change):
    def __call__(self, module: nn.Module, args: Any) -> Any:
        neurons = self.values(args[0].device, torch.long)
        return None if neurons is None else (args[0].index_fill(-1, neurons, 0), *args[1:])


class SkipFirstPosition(Change):
    def register(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self, prepend=True, with_kwargs=True)

    def __call__(self, table: Any, args: Any, kwargs: Any) -> Any:
        positions = kwargs.get("position_ids", args[0])
        if self.values(positions.device, torch.bool) is None:
            return None
        last = len(table.weight) - 1 - getattr(table, "offset", 0)  # OPT's table starts with two unused rows
        positions = positions + (positions != last)
        return (args, kwargs | {"position_ids": positions}) if "position_ids" in kwargs else ((positions,), kwargs)


_KINDS = {"bias": AddToOutput, "output_bias": AddToOutput, "input_bias": AddToInput, "silenced": Silence}


def set_refits(model: nn.Module, refits: Mapping[str, Refit]) -> None:
    """Give each layer its share of the refits, which are named by their weights. `place_hooks` puts them to work."""
    lift_hooks(model)
    for module in model.modules():
        vars(module).pop(_CHANGES, None)
    by_name: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for weights, refit in refits.items():
        for name, tensor in refit.to_tensors().items():
            by_name[name][weights] = tensor.cpu()
    owners = _owners(model) if refits else {}
    for name, by_weights in by_name.items():
        change: Change
        if name == _POSITIONS:
            prefix, change = "", SkipFirstPosition(name, position_path(model), by_weights)
        else:
            index, *path, kind = name.split(".")
            prefix, change = f"{index}.", _KINDS[kind](name.partition(".")[2], path, by_weights)
        if prefix not in owners:
            raise UnsupportedModelError(f"the refit has {name}, and this model has no such layer.")
        changes = vars(owners[prefix]).setdefault(_CHANGES, [])
        if all(other.name != change.name for other in changes):  # one layer may stand at several places
            changes.append(change)


def refits_in(model: nn.Module) -> dict[str, Refit]:
    """Return the refit of the base and of each adapter, numbered by the layers as they stand now."""
    tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for prefix, owner in _owners(model).items():
        for change in getattr(owner, _CHANGES, ()):
            for weights, tensor in change.by_weights.items():
                tensors[weights][prefix + change.name] = tensor
    return {weights: Refit.from_tensors(each) for weights, each in tensors.items()}


def place_hooks(owner: nn.Module, guard: Hooks) -> None:
    """Put the changes of a layer or a backbone on the modules that it holds now, which an adapter may have replaced."""
    for change in getattr(owner, _CHANGES, ()):
        change.guard, module = guard, follow(owner, change.path)
        if module is None:
            raise UnsupportedModelError(f"the refit has {change.name}, and this model has no such module.")
        if change not in change.hooks_of(module).values():
            lift_hooks(module, type(change))  # from the module that it wraps, and from copies of that
            change.register(module)


def lift_hooks(model: nn.Module, kind: type[Change] = Change) -> None:
    for module in model.modules():
        for hooks in (compat.pre_hooks(module), compat.forward_hooks(module)):
            for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
                del hooks[key]


def position_path(model: nn.Module) -> list[str]:
    """Return the path of the embedding of a backbone's learned positions, or an empty one."""
    backbone = find_backbones(model)[0].module
    tables = {name: getattr(backbone, name, None) for name in ("wpe", "embed_positions")}
    return [name for name, table in tables.items() if isinstance(getattr(table, "weight", None), nn.Parameter)]


def _owners(model: nn.Module) -> dict[str, nn.Module]:
    """Return the backbone and the layers, each by the prefix of its names in a refit."""
    owners: dict[str, nn.Module] = {f"{index}.": layer.module for index, layer in enumerate(layers_of(model))}
    return {"": find_backbones(model)[0].module} | owners if owners else {}
