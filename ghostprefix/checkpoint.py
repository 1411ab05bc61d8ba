"""Open a hub model, a checkpoint or an adapter folder, and honour its record."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from .errors import InputError, UnsupportedModelError, first_line, require_extra
from .ghost import wrap
from .ghost.anatomy import context_of
from .ghost.record import KEY, Record, record_in
from .ghost.wrapping import attach, requested_record

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download", "proxies")
_HEADS = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS", "QuestionAnswering": "QUESTION_ANS"}


def load(
    name_or_path: str | PathLike[str], *, n: int | None = None, allow_untested: bool = False, **kwargs: Any
) -> Any:
    """Return the wrapped model at a hub name, a checkpoint folder or an adapter folder.

    `n` and `allow_untested` are as in `wrap`, and default to what was saved. Other arguments go to
    `from_pretrained`.
    """
    source = Source.open(str(name_or_path), **kwargs)
    return source.wrap(source.stock_model(), n=n, allow_untested=allow_untested)


@dataclass
class Source:
    """What a name points to, read without touching the weights."""

    name: str
    config: Any
    record: Record | None
    adapter: dict[str, Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, name: str, **options: Any) -> "Source":
        options = {"trust_remote_code": False, **options}  # None would prompt
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        _require_model_folder(name, options.get("subfolder", ""))
        with _explained(name):
            adapter_path = _find(name, "adapter_config.json", hub)
            if adapter_path is None:
                config = AutoConfig.from_pretrained(name, trust_remote_code=options["trust_remote_code"], **hub)
                return cls(name, config, record_in(config), None, options)
            adapter = json.loads(adapter_path.read_text(encoding="utf-8"))
            if not adapter.get("base_model_name_or_path"):
                raise InputError(f"the adapter in {name} does not name its base model.")
            shared = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
            base = cls.open(adapter["base_model_name_or_path"], revision=adapter.get("revision"), **shared)
            record = Record.from_dict(adapter[KEY]) if KEY in adapter else _record_in_card(name, hub)
            record = base.record if base.is_export or record is None else record
            return cls(name, base.config, record, adapter, options)

    @property
    def location(self) -> str:
        """The name, in a form that does not depend on the working directory."""
        return str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name

    @property
    def saved_n(self) -> int:
        return self.record.n if self.record else 0

    @property
    def is_export(self) -> bool:
        return self.record is not None and self.record.token_id is not None

    @property
    def context(self) -> int | None:
        return context_of(self.config)

    def stock_model(self, **overrides: Any) -> Any:
        options = {**self.options, **overrides}
        with _explained(self.name):
            if self.adapter is None:
                model, info = self._auto_class().from_pretrained(self.name, output_loading_info=True, **options)
                if missing := sorted(info["missing_keys"]):
                    raise InputError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
            else:
                require_extra("peft", "train", "an adapter folder")
                with warnings.catch_warnings():  # PEFT warns of our record, for those who load it without us
                    warnings.filterwarnings("ignore", message=rf"Unexpected keyword arguments \['{KEY}'\]")
                    model = self._auto_peft_class(self.adapter).from_pretrained(self.name, **options)
        vars(model.config).pop(KEY, None)  # `wrap` brings it back; a stock model must not save it
        return model

    def merged(self, model: Any) -> Any:
        """The model with this source's adapter folded into its weights, if it is of a kind that can be."""
        can_merge = self.adapter is not None and hasattr(model.base_model, "merge_and_unload")
        return model.merge_and_unload() if can_merge else model

    def skeleton(self) -> Any:
        """The model on the meta device: enough to refuse it or size it."""
        with _explained(self.name), torch.device("meta"):
            return self._auto_class().from_config(self.config, trust_remote_code=self.options["trust_remote_code"])

    def wrap(self, model: Any, *, n: int | None = None, allow_untested: bool = False, by_hooks: bool = False) -> Any:
        """`by_hooks` makes an export take its ghost from hooks, like any other model, and not from its input."""
        if self.record:
            setattr(model.config, KEY, self.record.to_dict())
        if by_hooks:
            record = requested_record(model, n, allow_untested)
            attach(model, record.n, allow_untested=record.allow_untested)
        return wrap(model, n=n, allow_untested=allow_untested)

    def tokenizer(self) -> Any:
        if (tokenizer := self.find_tokenizer()) is None:
            raise InputError(f"{self.name} has no tokenizer. Save one in its folder.")
        return tokenizer

    def find_tokenizer(self) -> Any:
        """None if there is none. An adapter without one uses its base model's."""
        options = {key: self.options[key] for key in (*_HUB_OPTIONS, "trust_remote_code") if key in self.options}
        hub = {key: value for key, value in options.items() if key in _HUB_OPTIONS}
        with _explained(self.name):
            files = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
            if any(_find(self.name, file, hub) for file in files):
                return AutoTokenizer.from_pretrained(self.name, **options)
        if self.adapter is None:
            return None
        options.pop("subfolder", None)
        options["revision"] = self.adapter.get("revision")
        return Source.open(self.adapter["base_model_name_or_path"], **options).find_tokenizer()

    def _auto_class(self) -> Any:
        architecture = (self.config.architectures or [""])[0]
        head = next((head for head in _HEADS if architecture.endswith(head)), None)
        if head:
            return getattr(transformers, f"AutoModelFor{head}")
        is_backbone = architecture.endswith("Model") and "LMHead" not in architecture
        return transformers.AutoModel if is_backbone and self.record else transformers.AutoModelForCausalLM

    @staticmethod
    def _auto_peft_class(adapter: dict[str, Any]) -> Any:
        import peft

        heads = {"CAUSAL_LM": "CausalLM", "FEATURE_EXTRACTION": "FeatureExtraction"}
        heads |= {task: head for head, task in _HEADS.items()}
        task = adapter.get("task_type")
        return getattr(peft, f"AutoPeftModelFor{heads[task]}") if task in heads else peft.AutoPeftModel


def _require_model_folder(name: str, subfolder: str) -> None:
    path = Path(name)
    if path.is_dir():
        if not any((path / subfolder / file).is_file() for file in ("config.json", "adapter_config.json")):
            raise InputError(f"{name} holds no model: it has no config.json or adapter_config.json.")
    elif path.exists():
        raise InputError(f"{name} is a file. Give the folder that holds the model, or a hub name.")
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"there is no folder {name!r}, and that is not a hub name.")


def _find(name: str, file: str, hub: dict[str, Any]) -> Path | None:
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = cached_file(name, file, **hub, **quiet)
    return None if path is None else Path(path)


def _record_in_card(name: str, hub: dict[str, Any]) -> Record | None:
    from huggingface_hub import metadata_load

    card = _find(name, "README.md", hub)
    return Record.from_tags(((card and metadata_load(card)) or {}).get("tags") or [])


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Loading fails in many libraries, each with exception types of its own."""
    try:
        yield
    except (InputError, UnsupportedModelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it runs its own code. To allow that, pass --trust-remote-code or trust_remote_code=True."
        elif "gated" in cause:
            cause = "it is gated. Ask for access on its hub page, then run `hf auth login`."
        elif type(error).__name__ == "SafetensorError":
            cause = f"its weights file is truncated or damaged ({cause})."
        elif isinstance(error, OSError) and not Path(name).exists():
            cause = f"there is no such folder, and the hub did not provide it. {cause}"
        raise InputError(f"cannot load {name}: {cause}") from error
