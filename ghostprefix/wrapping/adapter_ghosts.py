"""Which softmax each set of a model's weights was trained with: the base's, and each adapter's.

Adapters can be switched in many ways, and between a forward pass and its backward pass. So nothing is changed when they
are: the hooks ask at each call.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import pre_hooks
from ..errors import InputError, UnsupportedModelError
from ..ghost.attaching import has_zero_tokens
from ..ghost.hooks import hooks_in
from ..ghost.learned import LEARNED
from .record import Record
from .state import adapter_ghosts_of, record_of, set_adapter_ghosts

BASE = "__base__"  # as PEFT calls it
STOCK = "stock softmax"


def described(record: Record | None) -> str:
    """Return the name of the softmax that a record needs hooks for. Weights with the same name can share the hooks."""
    return record.formula if record and record.needs_hooks else STOCK


def running_record(model: nn.Module) -> Record | None:
    return record_of(model) if has_zero_tokens(model) else None


def learning_attentions(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if LEARNED in dict(module.named_parameters(recurse=False))]


class AdapterGhosts:
    """The ghost of the base and of each adapter, with the n that each has learned."""

    def __init__(self, record: Record | None, adapters: list[str], active: str) -> None:
        self.records: dict[str, Record | None] = dict.fromkeys([BASE, *adapters], record)
        self.owner = active  # of the parameters of a learned n
        self.log_n: dict[str, list[Tensor]] = {}  # of the others, frozen
        self.layer: Any = None  # one of PEFT's, which knows what is active
        self.formulas: dict[str, str] = {}
        self.running = STOCK

    @classmethod
    def of(cls, model: nn.Module) -> "AdapterGhosts":
        """Return the model's table, or a new one in which all weights have the model's softmax."""
        if known := adapter_ghosts_of(model):
            return known
        layer = an_adapted_layer(model)
        active = next(iter(layer.active_adapters), BASE) if layer else BASE
        new = cls(running_record(model), [*getattr(model, "peft_config", ())], active)
        new.freeze(model, new.records)
        return new

    def keep_on(self, model: nn.Module) -> None:
        forget(model)
        set_adapter_ghosts(model, self)
        self.layer, running = an_adapted_layer(model), running_record(model)
        self.formulas, self.running = {name: described(x) for name, x in self.records.items()}, described(running)
        if self.layer and running and (running.learn_n or set(self.formulas.values()) != {self.running}):
            for hooks in hooks_in(model):
                hooks.ask(self)
            for index, attention in enumerate(learning_attentions(model)):
                hooks_in(attention, recurse=False)[0].index = index

    def active(self) -> list[str]:
        return active_weights(self.layer)

    def are_stock(self) -> bool:
        formula = self.formula_of(self.active())
        if formula not in (STOCK, self.running):
            raise UnsupportedModelError(
                f"the active weights were trained with {formula}, and the model has an adapter's {self.running}. "
                "Load them as a model of their own, or call `wrap` to run them with that."
            )
        return formula == STOCK

    def formula_of(self, names: list[str]) -> str:
        formulas = [self.formulas.get(name, self.running) for name in names]
        if any([formula != formulas[0] for formula in formulas]):
            raise InputError(
                f"{names} were trained with {formulas}, and one call has one softmax. Use them one at a time, or call "
                "`wrap` or `unwrap` to choose one for all."
            )
        return formulas[0]

    def frozen_log_n(self, index: int) -> Tensor | None:
        """Return the active weights' frozen ln n for one attention, or None if they own the parameter."""
        names = self.active()
        if any([name != names[0] for name in names]):
            raise InputError(f"each of {names} has a learned n of its own. Use them one at a time.")
        return None if names[0] == self.owner or names[0] not in self.log_n else self.log_n[names[0]][index]

    def values_of(self, model: nn.Module, name: str) -> list[Tensor]:
        own = [getattr(attention, LEARNED) for attention in learning_attentions(model)]
        return own if name == self.owner else self.log_n.get(name, own)

    def freeze(self, model: nn.Module, names: Iterable[str]) -> None:
        if values := [getattr(attention, LEARNED).detach().clone() for attention in learning_attentions(model)]:
            self.log_n |= dict.fromkeys(names, values)

    @torch.no_grad()
    def give_parameters_to(self, model: nn.Module, name: str) -> None:
        """Give `name` the parameters. Whoever had them must have been frozen."""
        for attention, values in zip(learning_attentions(model), self.log_n.get(name, ()), strict=False):
            parameter = getattr(attention, LEARNED)
            if not parameter.is_meta and not hasattr(parameter, "device_mesh"):
                parameter.copy_(values)
        self.owner = name


def forget(model: nn.Module) -> None:
    set_adapter_ghosts(model, None)
    for hooks in hooks_in(model):
        hooks.ask(None)


def active_weights(layer: Any) -> list[str]:
    """Return the names of the adapters that one of PEFT's layers would run now, or else the base's."""
    if layer is None or layer.disable_adapters:
        return [BASE]
    for hook in pre_hooks(layer).values():  # a batch whose rows each name an adapter
        if names := getattr(hook, "keywords", {}).get("adapter_names"):
            return list(names)
    return list(layer.merged_adapters or layer.active_adapters) or [BASE]


def an_adapted_layer(model: nn.Module) -> Any:
    return next((module for module in model.modules() if "merged_adapters" in vars(module)), None)
