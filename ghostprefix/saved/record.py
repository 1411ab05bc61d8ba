"""The record that tells a saved model's readers that it needs the ghost. docs/saving.md has the format."""

import re
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from ..errors import InputError
from ..ghost import N, checked_n, transformers_models_in

KEY = "ghostprefix"
FORMAT = 4  # the newest. A record is written as format 2 unless it needs more, so that older releases can read it.
REFITTED = "ghostprefix_refit"  # in the config of a model that has a refit in its weights
HOLDER = "_ghostprefix_record"
UNSAVED = "_ghostprefix_unsaved_refit"  # on a model whose weights are no longer those at its `name_or_path`
_TAG = re.compile(r"ghostprefix-format(\d+)-n(\d+)")  # in the card of a format 1 adapter that was added after `wrap`


@dataclass(frozen=True)
class Record:
    n: N = 1
    allow_untested: bool = False
    # Exports only: the token with the zero embedding, which the tokenizer puts first.
    token_id: int | None = None
    ghost_is_bos: bool = False  # the layout for llama.cpp, which adds the token itself
    sinks: bool = False  # an export to an architecture's own attention sinks
    learn_n: bool = False  # `n` is then where it started
    marker_channel: int | None = None  # in a token export with biases, the one place where the ghost's row is not zero

    @property
    def needs_hooks(self) -> bool:
        """False for an export, which stock code runs rightly."""
        return self.token_id is None and not self.sinks

    @property
    def tokens(self) -> list[int]:
        """The ids that an export's input must start with."""
        return [self.token_id] * self.n if self.token_id is not None and isinstance(self.n, int) else []

    @property
    def fixed_n(self) -> N | None:
        return None if self.learn_n else self.n

    @property
    def formula(self) -> str:
        return formula(self.n, self.learn_n)

    def to_dict(self) -> dict[str, Any]:
        n = list(self.n) if isinstance(self.n, tuple) else self.n
        fields = {"format": 2, "n": n, "allow_untested": self.allow_untested}
        if self.learn_n or not is_count(n):
            fields |= {"format": 3, "learn_n": self.learn_n}
        if self.marker_channel is not None:
            fields |= {"format": 4, "marker_channel": self.marker_channel}
        baked = {"token_id": self.token_id, "ghost_is_bos": self.ghost_is_bos}
        return fields | ({} if self.token_id is None else baked) | ({"sinks": True} if self.sinks else {})

    @classmethod
    def from_dict(cls, fields: Any) -> "Record":
        if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise InputError(
                f"this model was saved in ghostprefix format {fields['format']}, and this release reads up to "
                f"format {FORMAT}. Upgrade ghostprefix."
            )
        n = None
        with suppress(InputError):
            if isinstance(fields, dict) and is_count(fields.get("format")):
                n = checked_n(fields.get("n"))
        if n is None or (fields["format"] < 3 and not is_count(fields["n"])):
            raise InputError(f"the {KEY!r} entry in this model's config is damaged: {fields!r}")
        if fields.get("token_id") is not None and not (fields["token_id"] == 0 or is_count(fields["token_id"])):
            raise InputError(f"the {KEY!r} entry in this model's config has a damaged token_id: {fields!r}")
        n = n if fields.get("token_id") is None else fields["n"]  # a count, however large
        untested, is_bos = bool(fields.get("allow_untested")), bool(fields.get("ghost_is_bos"))
        sinks, learn_n = bool(fields.get("sinks")), bool(fields.get("learn_n"))
        return cls(n, untested, fields.get("token_id"), is_bos, sinks, learn_n, fields.get("marker_channel"))


def formula(n: Any, learn_n: bool = False) -> str:
    if isinstance(n, list | tuple):
        return f"softmax_n, n {'learned from ' * learn_n}{','.join(map(str, n))} by layer"
    return f"softmax_n, n learned from {n}" if learn_n else f"softmax_{n}"


def is_count(n: object) -> bool:
    return isinstance(n, int) and not isinstance(n, bool) and n >= 1


def fields_in_tags(tags: list[str]) -> dict[str, int] | None:
    matches = (_TAG.fullmatch(str(tag)) for tag in tags)
    return next(({"format": int(match[1]), "n": int(match[2])} for match in matches if match), None)


def record_in(config: Any) -> Record | None:
    """Return the record that a config was loaded with."""
    fields = vars(config).get(KEY)
    record = None if fields is None else Record.from_dict(fields)
    if record and record.token_id is not None and record.token_id >= (size := config.get_text_config().vocab_size):
        raise InputError(f"this export's token_id is {record.token_id}, and its vocabulary has {size} tokens.")
    return record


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
    """Pickles of format 1 hold one of these as their `save_pretrained`."""

    model: Any
    record: Record

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.model).save_pretrained(self.model, *args, **kwargs)


def record_of(model: nn.Module) -> Record | None:
    """Return the record that the model is wrapped with, or else the one that it was loaded with."""
    models = transformers_models_in(model)
    holders = (vars(inner).get(name) for inner in models for name in (HOLDER, "save_pretrained"))
    records = (getattr(holder, "record", None) for holder in holders)
    return next(filter(None, records), None) or next(filter(None, (record_in(inner.config) for inner in models)), None)


def record_of_config(config: Any) -> Record | None:
    """Return the record for a config that is saved without its model."""
    records = (holder.record for holder in list(RecordHolder.alive) if holder.config is config)
    return next(records, None) or record_in(config)


def is_by_loading(model: nn.Module) -> bool:
    """Whether nobody asked for this ghost, which then gives way to one that is asked for."""
    holders = holders_in(model)
    return bool(holders) and all(holder.is_by_loading for holder in holders)


def is_imposed(model: nn.Module) -> bool:
    """Whether the user has called `wrap`, which holds for stock weights that come in later too."""
    return any(not (holder.is_by_loading or holder.is_as_saved) for holder in holders_in(model))


def holders_in(model: nn.Module) -> list[RecordHolder]:
    return [vars(inner)[HOLDER] for inner in transformers_models_in(model) if HOLDER in vars(inner)]


def start_recording(model: nn.Module, record: Record, backbones: list[nn.Module], *, by_loading: bool) -> None:
    _forget(model)
    for inner in transformers_models_in(model):
        if any(module in backbones for module in inner.modules()):  # a tower has none
            vars(inner)[HOLDER] = RecordHolder(record, inner.config, by_loading)
        if KEY in vars(inner.config):
            setattr(inner.config, KEY, record.to_dict())


def stop_recording(model: nn.Module) -> None:
    record = record_of(model)
    _forget(model)
    for inner in transformers_models_in(model):
        drop_record(inner.config)
        if record and not record.needs_hooks:  # an export stays one
            setattr(inner.config, KEY, record.to_dict())


def drop_record(config: Any) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop(KEY, None)


def _forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(HOLDER, None)
        if isinstance(vars(module).get("save_pretrained"), SaveWithRecord):
            del vars(module)["save_pretrained"]
            if tags := [tag for tag in vars(module).pop("model_tags", None) or () if not _TAG.fullmatch(tag)]:
                vars(module)["model_tags"] = tags
