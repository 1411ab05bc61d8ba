"""The record that tells a saved model's readers that it needs the ghost. docs/saving.md has the format."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..ghost import N, checked_n

KEY = "ghostprefix"
FORMAT = 5  # the newest. A record is written in the oldest format that can hold it.
REFITTED = "ghostprefix_refit"  # in the config of a model whose refit is folded into its weights
LOG_N = "log_n"  # in an adapter's record, because PEFT saves no weight of the base
TAG = re.compile(r"ghostprefix-format(\d+)-n(\d+)")  # in the card of a format 1 adapter that was added after `wrap`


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

    def to_dict(self) -> dict[str, Any]:
        n = list(self.n) if isinstance(self.n, tuple) else self.n
        fields: dict[str, Any] = {"format": 2, "n": n, "allow_untested": self.allow_untested}
        if self.learn_n or not is_count(n):
            fields |= {"format": 3, "learn_n": self.learn_n}
        if self.marker_channel is not None:
            fields |= {"format": 4, "marker_channel": self.marker_channel}
        if self.refit_digest is not None:
            fields |= {"format": 5, "refit_digest": self.refit_digest}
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
        channel, digest = fields.get("marker_channel"), fields.get("refit_digest")
        return cls(n, untested, fields.get("token_id"), is_bos, sinks, learn_n, channel, digest)


def formula(n: Any, learn_n: bool = False) -> str:
    if isinstance(n, list | tuple):
        return f"softmax_n, n {'learned from ' * learn_n}{','.join(map(str, n))} by layer"
    return f"softmax_n, n learned from {n}" if learn_n else f"softmax_{n}"


def is_count(n: object) -> bool:
    return isinstance(n, int) and not isinstance(n, bool) and n >= 1


def fields_in_tags(tags: list[str]) -> dict[str, int] | None:
    matches = (TAG.fullmatch(str(tag)) for tag in tags)
    return next(({"format": int(match[1]), "n": int(match[2])} for match in matches if match), None)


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
