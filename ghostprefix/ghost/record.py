"""The record that tells a saved model's readers that it needs the ghost. docs/saving.md has the format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import distributed, nn

from ..errors import InputError
from .anatomy import transformers_models_in

KEY = "ghostprefix"
FORMAT = 1
_TAG = re.compile(r"ghostprefix-format(\d+)-n(\d+)")
_CARD_NOTE = """\
> **This model needs ghostprefix's zero token.** Load it with `ghostprefix.load(path)`. Loaded any other
> way it runs stock softmax, without a warning, and gives different results.
"""


@dataclass(frozen=True)
class Record:
    n: int = 1
    allow_untested: bool = False
    # Exports only: the token with the zero embedding, which the tokenizer puts first.
    token_id: int | None = None
    ghost_is_bos: bool = False  # the layout for llama.cpp, which adds the token itself

    def to_dict(self) -> dict[str, Any]:
        fields = {"format": FORMAT, "n": self.n, "allow_untested": self.allow_untested}
        baked = {"token_id": self.token_id, "ghost_is_bos": self.ghost_is_bos}
        return fields if self.token_id is None else fields | baked

    @classmethod
    def from_dict(cls, fields: Any) -> "Record":
        if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise InputError(
                f"this model was saved in ghostprefix format {fields['format']}, and this release reads up to "
                f"format {FORMAT}. Upgrade ghostprefix."
            )
        if not isinstance(fields, dict) or fields.get("format") != FORMAT or not is_count(fields.get("n")):
            raise InputError(f"the {KEY!r} entry in this model's config is damaged: {fields!r}")
        if fields.get("token_id") is not None and not (fields["token_id"] == 0 or is_count(fields["token_id"])):
            raise InputError(f"the {KEY!r} entry in this model's config has a damaged token_id: {fields!r}")
        untested, is_bos = bool(fields.get("allow_untested")), bool(fields.get("ghost_is_bos"))
        return cls(fields["n"], untested, fields.get("token_id"), is_bos)

    @property
    def tag(self) -> str:
        return f"ghostprefix-format{FORMAT}-n{self.n}"

    @classmethod
    def from_tags(cls, tags: list[str]) -> "Record | None":
        for tag in tags:
            if match := _TAG.fullmatch(str(tag)):
                return cls.from_dict({"format": int(match[1]), "n": int(match[2])})
        return None


def is_count(n: object) -> bool:
    return isinstance(n, int) and not isinstance(n, bool) and n >= 1


def record_in(config: Any) -> Record | None:
    fields = getattr(config, KEY, None)
    record = None if fields is None else Record.from_dict(fields)
    if record and record.token_id is not None and record.token_id >= (size := config.get_text_config().vocab_size):
        raise InputError(f"this export's token_id is {record.token_id}, and its vocabulary has {size} tokens.")
    return record


class SaveWithRecord:
    """Replaces one object's `save_pretrained`.

    The record is added to the files and not to the config in memory, which a stock model may share.
    """

    def __init__(self, model: nn.Module, record: Record) -> None:
        self.model, self.record = model, record

    def __call__(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        is_adapter = hasattr(model, "peft_config")
        missing = object()
        before = vars(model.config).get(KEY, missing)
        setattr(model.config, KEY, self.record.to_dict())
        try:
            result = type(model).save_pretrained(model, save_directory, *args, **kwargs)
        finally:
            delattr(model.config, KEY) if before is missing else setattr(model.config, KEY, before)
        if kwargs.get("is_main_process", True) and _is_first_process():
            folder = Path(save_directory)
            for name in model.peft_config if is_adapter else ():
                _add_to_adapter_config(folder if name == "default" else folder / name, self.record)
            if is_adapter:  # transformers saves its active adapter at the top, whatever its name
                _add_to_adapter_config(folder, self.record)
            if self.record.token_id is None:
                _add_to_model_card(folder / "README.md")
        return result


def _is_first_process() -> bool:
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0


def _add_to_adapter_config(folder: Path, record: Record) -> None:
    path = folder / "adapter_config.json"
    if path.is_file():
        fields = {**json.loads(path.read_text(encoding="utf-8")), KEY: record.to_dict()}
        path.write_text(json.dumps(fields, indent=2, sort_keys=True), encoding="utf-8")


def _add_to_model_card(path: Path) -> None:
    card = path.read_text(encoding="utf-8") if path.is_file() else ""
    if path.parent.is_dir() and _CARD_NOTE not in card:
        metadata = re.match(r"---\n.*?\n---\n", card, re.DOTALL)
        split = metadata.end() if metadata else 0
        path.write_text(f"{card[:split]}{_CARD_NOTE}\n{card[split:]}", encoding="utf-8")


def start_recording(model: nn.Module, record: Record) -> None:
    stop_recording(model)
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and hasattr(module, "config"):
            vars(module)["save_pretrained"] = SaveWithRecord(module, record)
    outermost = transformers_models_in(model)[0]
    # An adapter added later saves itself without asking us, but copies these tags to its model card.
    outermost.model_tags = [*(outermost.model_tags or []), record.tag]
    if outermost.base_model is outermost:  # a head that we cannot see may be what gets saved
        setattr(outermost.config, KEY, record.to_dict())


def stop_recording(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("save_pretrained"), SaveWithRecord):
            record = vars(module).pop("save_pretrained").record
            vars(module.config).pop(KEY, None)
            if record.token_id is not None:  # an export stays one
                setattr(module.config, KEY, record.to_dict())
            if tags := [tag for tag in vars(module).pop("model_tags", None) or () if not _TAG.fullmatch(tag)]:
                vars(module)["model_tags"] = tags
