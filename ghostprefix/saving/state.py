"""The ghost's state on a transformers model in memory: which ghost its base and each of its adapters run with.

A model has one `State`, and its hooks follow it. To change anything, take a `snapshot`, edit that, and give it to
api.py's `install`. A config's record is only a copy for the trip to and from a folder.

Adapters can be switched in many ways, even between a forward pass and its backward pass. So nothing changes when they
are. If they differ in their ghost, the hooks ask the state at each call.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..errors import InputError, UnsupportedModelError
from ..ghost import LEARNED, Refit, find_backbones, hooks_in, transformers_models_in
from ..ghost.hooks import BASE
from ..ghost.refit import refits_in, set_refits
from ..ghost.transformers.guard import place_refit
from ..options import Json
from .record import KEY, Record, drop_record, record_in
from .weights import Sample

_ATTRIBUTE = "_ghostprefix_state"


@dataclass(frozen=True, eq=False)
class Ghost:
    """The n and the refit that the base, or one adapter, runs with. Stock weights have None in its place."""

    record: Record
    refit: Refit | None = None
    log_n: Sequence[Tensor] = ()  # a learned n, for each attention

    @property
    def record_to_save(self) -> Record:
        return replace(self.record, refit_digest=self.refit.digest if self.refit else None)


def described(ghost: Ghost | None) -> str:
    """Return a ghost's name. Weights whose ghosts have the same name can run in one call."""
    if ghost is None:
        return "stock softmax"
    return f"{ghost.record.formula} and refit {ghost.refit.digest[:8]}" if ghost.refit else ghost.record.formula


class Origin(Enum):
    """Who gave a model its ghost, which decides what happens when other weights come in."""

    LOADER = "a loader of transformers or PEFT"  # nobody asked for it, so it gives way to another n
    LOAD = "`load`"  # another n is refused, and stock weights run stock
    WRAP = "`wrap`"  # another n is refused, and stock weights get the base's ghost


@dataclass(eq=False)
class State:
    """The ghosts of one model. It holds no reference to that model, which `del` must free."""

    alive: ClassVar["weakref.WeakSet[State]"] = weakref.WeakSet()

    record: Record  # what the hooks compute
    ghosts: dict[str, Ghost | None]  # by adapter, or BASE
    origin: Origin
    base_sample: Sample
    owner: str = BASE  # whose learned n is in the parameters, and trains
    # The rest is set by `keep_on`.
    layer: Any = None  # one of PEFT's, which knows what is active
    configs: list[Any] = field(default_factory=list)
    descriptions: dict[str, str] = field(default_factory=dict)  # of the ghosts, because the compiler cannot make them
    formulas: dict[str, str] = field(default_factory=dict)  # "" is stock softmax
    running: str = ""

    @classmethod
    def new(cls, model: nn.Module, record: Record, ghost: Ghost | None) -> "State":
        """Return a state in which all the model's weights have one ghost."""
        layer = an_adapted_layer(model)
        names = [BASE, *getattr(model, "peft_config", ())] if layer else [BASE]
        owner = next(iter(layer.active_adapters), BASE) if layer else BASE
        return cls(record, dict.fromkeys(names, ghost), Origin.LOADER, Sample.of(model), owner, layer)

    def __setstate__(self, fields: Json) -> None:
        vars(self).update(fields)
        self.alive.add(self)

    def ghost_of(self, name: str) -> Ghost | None:
        return self.ghosts.get(name, self.ghosts[BASE])

    def keep_on(self, model: nn.Module) -> None:
        """Make this the model's state, and tell its hooks."""
        forget(model)
        self.alive.add(self)
        self.layer, self.configs = an_adapted_layer(model), []
        backbones = [backbone.module for backbone in find_backbones(model)]
        for inner in transformers_models_in(model):
            if any(module in backbones for module in inner.modules()):  # a tower has none
                vars(inner)[_ATTRIBUTE] = self
                self.configs.append(inner.config)
            if KEY in vars(inner.config):
                setattr(inner.config, KEY, (self.ghosts[BASE] or Ghost(self.record)).record_to_save.to_dict())
        for name, ghost in self.ghosts.items():
            if ghost and ghost.record.learn_n and not ghost.log_n:
                self.ghosts[name] = replace(ghost, log_n=_learned_values(model))
        refits = {name: ghost.refit for name, ghost in self.ghosts.items() if ghost and ghost.refit}
        set_refits(model, refits)
        place_refit(model)
        self.descriptions = {name: described(ghost) for name, ghost in self.ghosts.items()}
        self.formulas = {name: ghost.record.formula if ghost else "" for name, ghost in self.ghosts.items()}
        self.running = self.record.formula
        are_alike = len(set(self.descriptions.values())) == 1 and self.formulas[BASE] == self.running
        if self.layer and self.record.needs_hooks and (self.record.learn_n or not are_alike):
            for hooks in hooks_in(model):
                hooks.ask(self)
            for index, attention in enumerate(learning_attentions(model)):
                for hooks in hooks_in(attention, recurse=False):
                    hooks.index = index

    @torch.no_grad()
    def give_parameters_to(self, model: nn.Module, name: str) -> None:
        """Put the learned n of `name` into the parameters, where it trains."""
        self.owner, ghost = name, self.ghosts[name]
        for attention, values in zip(learning_attentions(model), ghost.log_n if ghost else (), strict=False):
            parameter = getattr(attention, LEARNED)
            if not parameter.is_meta and not hasattr(parameter, "device_mesh"):
                parameter.copy_(values)

    def one_of(self, names: list[str]) -> str:
        """Return the first of several adapters that are to run together, or raise if their ghosts differ."""
        known = [name if name in self.descriptions else BASE for name in names]
        ghosts = [self.descriptions[name] for name in known]
        if any([ghost != ghosts[0] for ghost in ghosts]):
            raise InputError(f"{names} were trained with {ghosts}, and one call has one ghost. Use them one at a time.")
        return known[0]

    def active_name(self) -> str:
        return self.one_of(active_weights(self.layer))

    def are_stock(self) -> bool:
        """Return whether the active weights run stock softmax."""
        formula = self.formulas[self.active_name()]
        if formula not in ("", self.running):
            raise UnsupportedModelError(
                f"the active weights were trained with {formula}, and the model has an adapter's {self.running}. "
                "Load them as a model of their own, or call `wrap` to run them with that."
            )
        return not formula

    def frozen_log_n(self, index: int) -> Tensor | None:
        """Return the active weights' ln n for one attention, or None if it is in the parameter."""
        names = active_weights(self.layer)
        if any([name != names[0] for name in names]):
            raise InputError(f"each of {names} has a learned n of its own. Use them one at a time.")
        ghost = self.ghosts.get(names[0])
        return None if ghost is None or names[0] == self.owner else ghost.log_n[index]


def states_in(model: nn.Module) -> list[State]:
    """Return the state of each transformers model in a model. They differ if its parts were wrapped one by one."""
    return [vars(inner)[_ATTRIBUTE] for inner in transformers_models_in(model) if _ATTRIBUTE in vars(inner)]


def state_of(model: nn.Module) -> State | None:
    return next(iter(states_in(model)), None)


def snapshot(model: nn.Module) -> State | None:
    """Return a copy of a model's state, brought up to date: its n may have trained, and its layers may have moved."""
    state = state_of(model)
    if state is None:
        return None
    refits, ghosts = refits_in(model), dict(state.ghosts)
    for name, ghost in ghosts.items():
        if ghost:
            log_n = _learned_values(model) if name == state.owner else ghost.log_n
            ghosts[name] = Ghost(ghost.record, refits.get(name), log_n)
    return replace(state, ghosts=ghosts)


def forget(model: nn.Module) -> None:
    """Take the state and the refits off a model."""
    for inner in transformers_models_in(model):
        vars(inner).pop(_ATTRIBUTE, None)
    for hooks in hooks_in(model):
        hooks.ask(None)
    set_refits(model, {})


def drop_records(model: nn.Module) -> None:
    """Take the record out of a model's configs. An export stays one."""
    for inner in transformers_models_in(model):
        if (record_in(inner.config) or Record()).needs_hooks:
            drop_record(inner.config)


def record_of(model: nn.Module) -> Record | None:
    """Return the record that the model is wrapped with, or else the one that it was loaded with."""
    if state := state_of(model):
        return state.record
    return next(filter(None, (record_in(inner.config) for inner in transformers_models_in(model))), None)


def active_ghost(model: nn.Module) -> Ghost | None:
    state = snapshot(model)
    return state.ghosts[state.active_name()] if state else None


def active_refit(model: nn.Module) -> Refit | None:
    return getattr(active_ghost(model), "refit", None)


def ghost_of_config(config: Any) -> Ghost | None:
    """Return the ghost of a model that has this config, which is being saved on its own."""
    states = (state for state in list(State.alive) if any(config is each for each in state.configs))
    return next((state.ghosts[BASE] for state in states), None)


def learning_attentions(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if LEARNED in dict(module.named_parameters(recurse=False))]


def _learned_values(model: nn.Module) -> list[Tensor]:
    return [getattr(attention, LEARNED).detach().clone() for attention in learning_attentions(model)]


def active_weights(layer: Any) -> list[str]:
    """Return the names of the adapters that one of PEFT's layers would run now, or else the base's."""
    if layer is None or layer.disable_adapters:
        return [BASE]
    for hook in layer._forward_pre_hooks.values():  # a batch whose rows each name an adapter
        if names := getattr(hook, "keywords", {}).get("adapter_names"):
            return list(names)
    return list(layer.merged_adapters or layer.active_adapters) or [BASE]


def an_adapted_layer(model: nn.Module) -> Any:
    return next((module for module in model.modules() if "merged_adapters" in vars(module)), None)


def needs_hooks(model: nn.Module) -> bool:
    """Return whether a model has a ghost that only ghostprefix gives it. A stock model or an export has none."""
    record = record_of(model)
    return record is not None and record.needs_hooks
