"""The ghost's state on a transformers model in memory. No other file reads or writes the attributes that hold it.

A model's `RecordHolder` is the truth: it says which ghost the model has, and who asked for it. The rest follows it.

- `wrap` and the loaders call `start_recording`, after they have attached the hooks that do what the record says.
- A config's record is a copy for the trip to and from a folder. It counts only until the model has a holder.
- A model whose adapters differ in their ghost also has adapter_ghosts.py's table, which the hooks ask at each call.
- `unwrap` calls `stop_recording`, which leaves nothing behind.
"""

import weakref
from typing import Any, ClassVar

from torch import nn

from ..ghost import transformers_models_in
from .record import KEY, TAG, Record, drop_record, record_in

_HOLDER = "_ghostprefix_record"
_ADAPTER_GHOSTS = "_ghostprefix_softmaxes"


class RecordHolder:
    """Holds the record on each transformers model within a wrapped one.

    Not in the config, which a stock model may share, and with no reference to the model, which `del` must free.
    """

    alive: ClassVar["weakref.WeakSet[RecordHolder]"] = weakref.WeakSet()

    is_as_saved = False  # from `load`, which was asked for no other n

    def __init__(self, record: Record, config: Any, is_by_loading: bool) -> None:
        self.record, self.config, self.is_by_loading = record, config, is_by_loading
        self.alive.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.alive.add(self)


class SaveWithRecord:
    """Stands in for `save_pretrained` in pickles of format 1."""

    model: Any
    record: Record

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.model).save_pretrained(self.model, *args, **kwargs)


def record_of(model: nn.Module) -> Record | None:
    """Return the record that the model is wrapped with, or else the one that it was loaded with."""
    models = transformers_models_in(model)
    holders = (vars(inner).get(name) for inner in models for name in (_HOLDER, "save_pretrained"))
    records = (getattr(holder, "record", None) for holder in holders)
    return next(filter(None, records), None) or next(filter(None, (record_in(inner.config) for inner in models)), None)


def record_of_config(config: Any) -> Record | None:
    """Return the record for a config that is saved without its model."""
    records = (holder.record for holder in list(RecordHolder.alive) if holder.config is config)
    return next(records, None) or record_in(config)


def is_by_loading(model: nn.Module) -> bool:
    """Return whether nobody asked for this ghost, which then gives way to one that is asked for."""
    holders = holders_in(model)
    return bool(holders) and all(holder.is_by_loading for holder in holders)


def was_wrapped_by_user(model: nn.Module) -> bool:
    """Return whether the user has called `wrap`, which holds for stock weights that come in later too."""
    return any(not (holder.is_by_loading or holder.is_as_saved) for holder in holders_in(model))


def holders_in(model: nn.Module) -> list[RecordHolder]:
    return [vars(inner)[_HOLDER] for inner in transformers_models_in(model) if _HOLDER in vars(inner)]


def start_recording(model: nn.Module, record: Record, backbones: list[nn.Module], *, by_loading: bool) -> None:
    _forget(model)
    for inner in transformers_models_in(model):
        if any(module in backbones for module in inner.modules()):  # a tower has none
            vars(inner)[_HOLDER] = RecordHolder(record, inner.config, by_loading)
        if KEY in vars(inner.config):
            setattr(inner.config, KEY, record.to_dict())


def stop_recording(model: nn.Module) -> None:
    record = record_of(model)
    _forget(model)
    for inner in transformers_models_in(model):
        drop_record(inner.config)
        if record and not record.needs_hooks:  # an export stays one
            setattr(inner.config, KEY, record.to_dict())


def adapter_ghosts_of(model: nn.Module) -> Any:
    """Return the model's table of ghosts by adapter, or None if it has needed none."""
    return next(filter(None, (vars(inner).get(_ADAPTER_GHOSTS) for inner in transformers_models_in(model))), None)


def set_adapter_ghosts(model: nn.Module, table: Any) -> None:
    for inner in (models := transformers_models_in(model)):
        vars(inner).pop(_ADAPTER_GHOSTS, None)
    if table:
        vars(models[0])[_ADAPTER_GHOSTS] = table


def _forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_HOLDER, None)
        if isinstance(vars(module).get("save_pretrained"), SaveWithRecord):
            del vars(module)["save_pretrained"]
            if tags := [tag for tag in vars(module).pop("model_tags", None) or () if not TAG.fullmatch(tag)]:
                vars(module)["model_tags"] = tags
