"""What a refit changes in a model, and the hooks that apply it while the ghost is on. No weight is written."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError
from ..internals import Tensors
from .compiler import is_transforming, require_on_device
from .hooks import BASE, Hooks
from .transformers.anatomy import find_backbones, follow, layers_of

_CHANGES = "_ghostprefix_changes"  # on each layer, so that a layer which is moved or copied takes its own along
POSITIONS, BOS, MAX_LENGTH = "skips_first_position", "bos_reads_as", "max_length"
WINDOW = "_ghostprefix_window"  # the attribute in which a module has the size of its sliding window


@dataclass(frozen=True, eq=False)
class Refit:
    """The changes that move a model's sink to the ghost, by name. A layer's names start with its index.

    - `3.self_attn.k_proj.bias` is added to that module's output. A norm has an `output_bias` or an `input_bias`.
    - `11.mlp.down_proj.silenced` lists the inputs of that module which are set to zero.
    - `skips_first_position` gives each learned position the embedding of the next one.
    - `bos_reads_as` has the id of the BOS, and then that of the plain word whose embedding it gets.
    - `max_length` is the longest text that the refit was made for. A longer one is an error.
    """

    changes: Tensors

    def changed(self, changes: Tensors) -> "Refit":
        """Return a copy with these changes added, or in place of those of the same names."""
        return Refit(self.changes | changes)

    def as_read(self, ids: Tensor) -> Tensor:
        """Return the ids as the refitted model reads them, with the BOS replaced by its plain word."""
        return _replaced(ids, self.changes[BOS]) if BOS in self.changes else ids

    def to_bytes(self) -> bytes:
        return safetensors.torch.save({name: x.cpu().contiguous().clone() for name, x in self.changes.items()})

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()


class Change:
    """One change of a refit, as a hook on the module at `path` in a layer.

    It goes round any adapter on that module, and acts only while the backbone's guard is not paused.
    """

    guard: Hooks

    def __init__(self, name: str, path: list[str], by_weights: Tensors) -> None:
        self.name, self.path, self.by_weights = name, path, by_weights
        self.converted = dict(by_weights)  # they are no buffers, so `model.to` does not reach them

    def values(self, device: torch.device, dtype: torch.dtype) -> Tensor | None:
        """Return the active weights' values, or None if they have none or the ghost is off."""
        guard = self.guard
        if guard.pauses and guard.is_paused():
            return None
        weights = BASE if guard.state is None else guard.state.active_name()
        values = self.converted.get(weights)
        if values is None or (values.dtype == dtype and values.device == device):
            return values
        if is_transforming():
            return self.by_weights[weights].to(device, dtype)
        with torch.inference_mode(False):
            values = self.converted[weights] = self.by_weights[weights].to(device, dtype)
        return values


class ChangeOfOutput(Change):
    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        bias = self.values(output.device, output.dtype)
        return output if bias is None else output + bias


class ChangeOfInput(Change):
    def __call__(self, module: Any, args: Any, kwargs: Any) -> Any:
        given = kwargs.get("position_ids", args[0])
        values = self.values(given.device, given.dtype if self.name.endswith("bias") else torch.long)
        if values is None:
            return None
        if self.name == POSITIONS:
            last = len(module.weight) - 1 - getattr(module, "offset", 0)  # OPT's table starts with two unused rows
            changed = given + (given != last)
        elif self.name == BOS:
            changed = _replaced(given, values)
        else:
            changed = given + values if self.name.endswith("bias") else given.index_fill(-1, values, 0)
        return (args, kwargs | {"position_ids": changed}) if "position_ids" in kwargs else ((changed,), kwargs)


class LengthCheck(Change):
    """Refuses a text that is too long, as its positions go into the rotary embedding. A window keeps any text short."""

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        limit = self.values(positions.device, torch.long)
        if limit is not None:
            message = (
                "this text is longer than the `max_length` of the model's refit. Refit it with a longer one, or load "
                "it with a `window` that is no longer."
            )
            require_on_device((positions.max() + 1).clamp(0, getattr(module, WINDOW, None)) <= limit, message)


def _replaced(ids: Tensor, old_and_new: Tensor) -> Tensor:
    return ids.where(ids != old_and_new[0], old_and_new[1].to(ids.dtype))


def set_refits(model: nn.Module, refits: Mapping[str, Refit]) -> None:
    """Store on each layer its part of each refit, by adapter name. `place_hooks` then applies them."""
    lift_hooks(model)
    for module in model.modules():
        vars(module).pop(_CHANGES, None)
    by_name: dict[str, Tensors] = defaultdict(dict)
    for weights, refit in refits.items():
        for name, tensor in refit.changes.items():
            by_name[name][weights] = tensor.cpu()
    owners = _owners(model) if refits else {}
    for name, by_weights in by_name.items():
        index, _, own_name = name.partition(".") if "." in name else ("", "", name)
        kind: type[Change] = ChangeOfOutput if name.endswith((".bias", ".output_bias")) else ChangeOfInput
        path = own_name.split(".")[:-1]
        if name == MAX_LENGTH:
            kind, path = LengthCheck, ["rotary_emb"]
        elif not index:
            path = position_path(model) if name == POSITIONS else _table_path(model)
        if follow(owners.get(index), path) is None:
            raise UnsupportedModelError(f"the refit has {name}, and this model has no such module.")
        vars(owners[index]).setdefault(_CHANGES, {})[own_name] = kind(own_name, path, by_weights)


def refits_in(model: nn.Module) -> dict[str, Refit]:
    """Return the refit of the base and of each adapter, numbered by the layers as they stand now."""
    refits: dict[str, Refit] = defaultdict(lambda: Refit({}))
    for index, owner in _owners(model).items():
        for name, change in getattr(owner, _CHANGES, {}).items():
            for weights, tensor in change.by_weights.items():
                refits[weights].changes[f"{index}.{name}" if index else name] = tensor
    return refits


def place_hooks(owner: nn.Module, guard: Hooks) -> int:
    """Put a layer's or a backbone's changes on its modules, which an adapter may have replaced. Returns their count."""
    changes = getattr(owner, _CHANGES, {})
    for change in changes.values():
        change.guard, module, is_of_output = guard, follow(owner, change.path), isinstance(change, ChangeOfOutput)
        if change not in (module._forward_hooks if is_of_output else module._forward_pre_hooks).values():
            lift_hooks(module, type(change))  # from the module that it wraps, and from copies of that
            register = module.register_forward_hook if is_of_output else module.register_forward_pre_hook
            register(change, prepend=True, with_kwargs=not is_of_output)
    return len(changes)


def lift_hooks(model: nn.Module, kind: type[Change] = Change) -> None:
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
                del hooks[key]


def position_path(model: nn.Module) -> list[str]:
    """Return the path of the embedding of a backbone's learned positions, or an empty one."""
    backbone = find_backbones(model)[0].module
    tables = {name: getattr(backbone, name, None) for name in ("wpe", "embed_positions")}
    return [name for name, table in tables.items() if isinstance(getattr(table, "weight", None), nn.Parameter)]


def _table_path(model: nn.Module) -> list[str]:
    backbone = find_backbones(model)[0].module
    table = backbone.get_input_embeddings()
    return next(path.split(".") for path, module in backbone.named_modules() if module is table)


def _owners(model: nn.Module) -> dict[str, nn.Module]:
    """Return the backbone and the layers, each by its index in a refit's names."""
    owners: dict[str, nn.Module] = {str(index): layer.module for index, layer in enumerate(layers_of(model))}
    return {"": find_backbones(model)[0].module} | owners if owners else {}
