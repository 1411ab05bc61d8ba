"""What a refit changes in a model, and the hooks that apply it to an adapter whose base must stay as published."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ghost import find_backbones, layers_of, transformers_models_in
from .adapter_ghosts import BASE, active_weights, an_adapted_layer

FILE = "ghostprefix_refit.safetensors"
UNSAVED = "_ghostprefix_unsaved_refit"  # on a model whose weights are no longer those at its `name_or_path`
_ATTRIBUTE = "_ghostprefix_refits"
_SILENCED, _POSITIONS = ".silenced", "skips_first_position"


@dataclass(eq=False)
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

    def to_bytes(self) -> bytes:
        tensors = self.biases | {name + _SILENCED: neurons for name, neurons in self.silenced.items()}
        tensors[_POSITIONS] = torch.tensor(self.skips_first_position)
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @classmethod
    def read(cls, file: Path | None, digest: str, owner: str) -> "Refit":
        """Read the file that was written from `to_bytes`, or raise if it is not the one with this digest."""
        content = file.read_bytes() if file and file.is_file() else b""
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"{owner} needs its {FILE}, which is {'damaged' if content else 'missing'}. Put it back.")
        tensors = safetensors.torch.load(content)
        biases = {name: tensor for name, tensor in tensors.items() if name.endswith("bias")}
        silenced = {name.removesuffix(_SILENCED): x for name, x in tensors.items() if name.endswith(_SILENCED)}
        return cls(biases, silenced, bool(tensors[_POSITIONS]))


def layer_list(model: nn.Module) -> nn.ModuleList:
    """Return the model's layers in a list whose `get_submodule` takes a refit's names."""
    return nn.ModuleList(layer.module for layer in layers_of(model))


def position_table(model: nn.Module) -> Any:
    """Return the embedding of a model's learned positions, or None."""
    children = dict(find_backbones(model)[0].module.named_children())
    table = children.get("wpe", children.get("embed_positions"))
    return table if isinstance(getattr(table, "weight", None), nn.Parameter) else None


class AdapterRefits:
    """Holds the refit of the base and of each adapter, and applies that of the active weights by hooks.

    The hooks go round an adapted module, so they compute what merging and then folding.py would give.
    """

    def __init__(self, by_name: dict[str, Refit | None] | None = None) -> None:
        self.by_name = by_name or {}
        self.layer: Any = None  # one of PEFT's, which knows what is active
        self.handles: list[Any] = []

    @classmethod
    def of(cls, model: nn.Module) -> "AdapterRefits":
        kept = (vars(inner)[_ATTRIBUTE] for inner in transformers_models_in(model) if _ATTRIBUTE in vars(inner))
        return next(kept, None) or cls()

    @classmethod
    def for_all_weights(cls, model: nn.Module, refit: Refit) -> "AdapterRefits":
        return cls(dict.fromkeys([BASE, *getattr(model, "peft_config", ())], refit))

    @property
    def is_in_use(self) -> bool:
        return any(self.by_name.values())

    def attach(self, model: nn.Module) -> None:
        """Put hooks on the modules that are in the model now.

        Call it again when an adapter has taken the place of some.
        """
        self.of(model).detach(model)
        if not (refits := [refit for refit in self.by_name.values() if refit]):
            return
        vars(transformers_models_in(model)[0])[_ATTRIBUTE] = self
        layers, self.layer = layer_list(model), an_adapted_layer(model)
        for name in {name for refit in refits for name in refit.biases}:
            module = layers.get_submodule(name.rpartition(".")[0])
            if name.endswith("input_bias"):
                self.handles.append(module.register_forward_pre_hook(partial(self._add_to_input, name)))
            else:
                self.handles.append(module.register_forward_hook(partial(self._add_to_output, name), prepend=True))
        for name in {name for refit in refits for name in refit.silenced}:
            self.handles.append(layers.get_submodule(name).register_forward_pre_hook(partial(self._silence, name)))
        if any(refit.skips_first_position for refit in refits):
            self.handles.append(position_table(model).register_forward_pre_hook(self._skip_first, with_kwargs=True))

    def detach(self, model: nn.Module) -> None:
        while self.handles:
            self.handles.pop().remove()
        for inner in transformers_models_in(model):
            vars(inner).pop(_ATTRIBUTE, None)

    def shared_by(self, names: list[str]) -> Refit | None:
        """Return the refit of weights that run together, or raise if they differ in it."""
        first, *others = [self.by_name.get(name) for name in names or [BASE]]
        if any([other is not first and (other and other.digest) != (first and first.digest) for other in others]):
            raise InputError(f"{names} were trained on different refits, and one call has one. Use them one at a time.")
        return first

    def active(self) -> Refit | None:
        return self.shared_by(active_weights(self.layer))

    def _add_to_input(self, name: str, module: nn.Module, args: Any) -> Any:
        return self._add_to_output(name, module, args, args[0]), *args[1:]

    def _add_to_output(self, name: str, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if (refit := self.active()) is None or name not in refit.biases:
            return output
        return output + _moved(refit.biases, name, output.device).to(output.dtype)

    def _silence(self, name: str, module: nn.Module, args: Any) -> Any:
        if (refit := self.active()) is None or name not in refit.silenced:
            return None
        return args[0].index_fill(-1, _moved(refit.silenced, name, args[0].device), 0), *args[1:]

    def _skip_first(self, table: Any, args: Any, kwargs: Any) -> Any:
        if (refit := self.active()) is None or not refit.skips_first_position:
            return None
        last = len(table.weight) - 1 - getattr(table, "offset", 0)  # OPT's table starts with two unused rows
        positions = kwargs.get("position_ids", args[0])
        positions = positions + (positions != last)
        return (args, kwargs | {"position_ids": positions}) if "position_ids" in kwargs else ((positions,), kwargs)


@contextmanager
def trying(model: nn.Module, refit: Refit) -> Iterator[None]:
    """Apply a refit for the block, by hooks, and leave the weights alone."""
    own = AdapterRefits.of(model)
    AdapterRefits.for_all_weights(model, refit).attach(model)
    try:
        yield
    finally:
        own.attach(model)


def _moved(tensors: dict[str, Tensor], name: str, device: torch.device) -> Tensor:
    """Return a tensor on the device, and leave it there: these are no buffers, so `model.to` does not move them."""
    if tensors[name].device != device:
        with torch.inference_mode(False):
            tensors[name] = tensors[name].to(device)
    return tensors[name]
