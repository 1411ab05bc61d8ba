"""The record of a saved model's ghost, and the marks in its config that stop stock loaders. See docs/saving.md."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..errors import InputError, blaming
from ..ghost import N, checked_n
from ..options import Json

KEY = "ghostprefix"
FORMAT = 6  # the newest. A record is written in the oldest format that can hold it.
REFITTED = "ghostprefix_refit"  # in the config of a model whose refit is folded into its weights
LOG_N = "log_n"  # in an adapter's record, because PEFT saves no weight of the base


MODEL_TYPE = "ghostprefix"  # transformers and MLX go by the type
CLASS_SUFFIX = "_needs_ghostprefix"  # llama.cpp, Ollama and vLLM go by the class
ADAPTER_SUFFIX = "_NEEDS_GHOSTPREFIX"
STUB = "needs_ghostprefix"  # a module in the folder, for `trust_remote_code=True`
_WEIGHTS = "transformers_weights"  # a model's own class ignores the type, but fails if this names no file
_TEXT = "text_config"
_AUTO_MAP = {"AutoConfig": f"{STUB}.GhostConfig"}


@dataclass(frozen=True)
class Record:
    """Which ghost a model's weights need."""

    n: N = 1
    allow_untested: bool = False
    # Exports only: the token with the zero embedding, which the tokenizer puts first.
    token_id: int | None = None
    ghost_is_bos: bool = False  # the layout for llama.cpp, which adds the token itself
    sinks: bool = False  # an export to an architecture's own attention sinks
    learn_n: bool = False  # `n` is then where it started
    marker_channel: int | None = None  # in a token export with biases, the one place where the ghost's row is not zero
    refit_digest: str | None = None  # the SHA-256 of the refit's file, beside the weights
    is_attention: Json | None = None  # a model of one's own: by module, what the user said of its softmaxes

    @property
    def needs_hooks(self) -> bool:
        """Whether hooks have to supply the ghost. They do not in an export, which stock code runs rightly."""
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

    def to_dict(self) -> Json:
        n = list(self.n) if isinstance(self.n, tuple) else self.n
        fields: Json = {"format": 2, "n": n, "allow_untested": self.allow_untested}
        if self.learn_n or not is_count(n):
            fields |= {"format": 3, "learn_n": self.learn_n}
        if self.marker_channel is not None:
            fields |= {"format": 4, "marker_channel": self.marker_channel}
        if self.refit_digest is not None:
            fields |= {"format": 5, "refit_digest": self.refit_digest}
        if self.is_attention is not None:
            fields |= {"format": 6, "is_attention": self.is_attention}
        baked = {"token_id": self.token_id, "ghost_is_bos": self.ghost_is_bos}
        return fields | ({} if self.token_id is None else baked) | ({"sinks": True} if self.sinks else {})

    @classmethod
    def from_dict(cls, stored: Any) -> "Record":
        with blaming(f"the {KEY!r} entry in this model's config is damaged, as {stored!r}"):
            if stored["format"] > FORMAT:
                raise InputError(
                    f"this model was saved in ghostprefix format {stored['format']}, and this release reads up to "
                    f"format {FORMAT}. Upgrade ghostprefix."
                )
            record = cls(**{each.name: stored[each.name] for each in dataclasses.fields(cls) if each.name in stored})
            if record.token_id not in (None, 0) and not is_count(record.token_id):
                raise ValueError("it has a damaged token_id")
            with suppress(InputError):
                n = checked_n(stored["n"])
                if is_count(stored["format"]) and (stored["format"] >= 3 or is_count(stored["n"])):
                    return record if record.token_id is not None else replace(record, n=n)  # a count, however large
            raise ValueError("its format has no such n")


def formula(n: Any, learn_n: bool = False) -> str:
    if isinstance(n, list | tuple):
        return f"softmax_n, n {'learned from ' if learn_n else ''}{','.join(map(str, n))} by layer"
    return f"softmax_n, n learned from {n}" if learn_n else f"softmax_{n}"


def is_count(n: object) -> bool:
    return isinstance(n, int) and not isinstance(n, bool) and n >= 1


def record_in(config: Any) -> Record | None:
    """Return the record that a config was loaded with."""
    fields = vars(config).get(KEY)
    record = None if fields is None else Record.from_dict(fields)
    if record and record.token_id is not None and record.token_id >= (size := config.get_text_config().vocab_size):
        raise InputError(f"this export's token_id is {record.token_id}, and its vocabulary has {size} tokens.")
    return record


def drop_record(config: Any) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop(KEY, None)


def marked(config: Json, record: Record) -> Json:
    if not record.needs_hooks:
        return config | {KEY: record.to_dict()}
    # Not as "model_type": a model's own class adopts any nested dictionary that has its type.
    stock = {"stock_type": config["model_type"], "stock_auto_map": config.get("auto_map")}
    classes = [name + CLASS_SUFFIX for name in config.get("architectures") or ()]
    text = config.get(_TEXT)
    if isinstance(text, dict) and "model_type" in text:  # a text-only class would adopt it
        config = config | {_TEXT: marked(text, record)}
    marks = {"model_type": MODEL_TYPE, "architectures": classes, "auto_map": _AUTO_MAP}
    return config | marks | {_WEIGHTS: f"{STUB}.safetensors", KEY: record.to_dict() | stock | {"format": 5}}


def unmark(config: Json) -> None:
    """Undo `marked`, but keep the record. It works in place, so that it serves `vars(config)` too."""
    if classes := config.get("architectures"):
        config["architectures"] = [name.removesuffix(CLASS_SUFFIX) for name in classes]
    if config.get(_TEXT) is not None:
        text: Any = config[_TEXT]
        unmark(text if isinstance(text, dict) else text.__dict__)
    fields = config.get(KEY)
    if not isinstance(fields, dict) or "stock_type" not in fields:
        return
    config[KEY] = Record.from_dict(fields).to_dict()
    if config.get("model_type") == MODEL_TYPE:
        config["model_type"] = fields["stock_type"]
    config["architectures"] = config.get("architectures") or None
    config.pop("auto_map", None)
    config.pop(_WEIGHTS, None)
    if fields.get("stock_auto_map"):
        config["auto_map"] = fields["stock_auto_map"]


def marked_adapter(config: Json, fields: Json) -> Json:
    suffix = ADAPTER_SUFFIX if Record.from_dict(fields).needs_hooks else ""
    return config | {KEY: fields, "peft_type": config["peft_type"] + suffix}


def unmarked_adapter(config: Json) -> Json:
    """Undo `marked_adapter`, and drop the record, for which PEFT has no field."""
    stock = {key: value for key, value in config.items() if key != KEY}
    if isinstance(stock.get("peft_type"), str):
        stock["peft_type"] = stock["peft_type"].removesuffix(ADAPTER_SUFFIX)
    return stock
