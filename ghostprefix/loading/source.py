"""Open a hub model, a checkpoint or an adapter folder, and load it with the ghost that it was saved with."""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from torch import nn
from transformers import AutoConfig, AutoTokenizer

from ..errors import InputError, UnsupportedModelError, causes_of, first_line, imported, require_name
from ..ghost import BASE, N, attach, context_of, is_encoder, require_window_support, towers_of
from ..options import Json, Name
from ..output.files import read_json
from ..saving import portable, weights
from ..saving.exports import TOKEN, lost_record
from ..saving.folding import is_folded
from ..saving.installing import install, remove_ghost, requested_record, wrap_transformers_model
from ..saving.migrations import record_from_base
from ..saving.patches.adapters import CONFIG_FILE, OTHER_BASE, saved_record
from ..saving.patches.checkpoints import HUB_OPTIONS
from ..saving.portable import add_end_tokens
from ..saving.record import KEY, Record, drop_record, record_in, unmark
from ..saving.state import Origin, snapshot
from ..saving.weights import find_file
from .merging import merged

INT8_RECORD_FILE = "ghostprefix_int8.json"
_HEADS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}
_OTHER_HEADS = ("MaskedLM", "MultipleChoice", "ImageClassification")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


# What `AutoPeftModel.from_pretrained` keeps from the base model.
ADAPTER_OPTIONS = ("adapter_name", "is_trainable", "config", "autocast_adapter_dtype")


@dataclass
class Source:
    """A checkpoint or an adapter, in a folder or on the hub. Opening it reads no weights."""

    name: str
    config: Any
    record: Record | None = None
    options: Json = field(default_factory=dict)  # for `from_pretrained`
    adapter: Json | None = None  # its config
    base: "Source | None" = None  # under the adapter
    is_saved: bool = True  # false for a model that is only a config so far
    stored: Json | None = None  # the record, as a checkpoint's config has it

    @classmethod
    def open(cls, name_or_path: Name, **options: Any) -> "Source":
        name = require_name(name_or_path)
        options = {"trust_remote_code": False, **options}  # None would prompt
        hub = _only(options, HUB_OPTIONS)
        _require_model_folder(name, options.get("subfolder", ""))
        with _explained(name):
            adapter_path = find_file(name, CONFIG_FILE, **hub)
            if adapter_path is None:
                config = AutoConfig.from_pretrained(name, trust_remote_code=options["trust_remote_code"], **hub)
                unmark(vars(config))
                record = record_in(config)
                if record is None and _has_ghost_token(name, hub):
                    raise UnsupportedModelError(lost_record(name))
                stored = vars(config).get(KEY)
                drop_record(config)  # what is built from it is stock
                return cls(name, config, record, options, stored=stored)
            adapter = read_json(adapter_path)
            if not adapter.get("base_model_name_or_path"):
                raise InputError(f"the adapter in {name} does not name its base model.")
            shared = _only(options, options.keys() - {"revision", "subfolder", *ADAPTER_OPTIONS})
            base = cls.open(adapter["base_model_name_or_path"], revision=adapter.get("revision"), **shared)
            stored = saved_record(name, **hub) or record_from_base(base.stored)
            record = base.record if base.is_export else Record.from_dict(stored) if stored else None
            return cls(name, base.config, record, options, adapter, base)

    @property
    def location(self) -> str:
        """The name, in a form that does not depend on the working directory."""
        return str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name

    @property
    def hub(self) -> Json:
        """The options that say where on the hub its files are."""
        return _only(self.options, HUB_OPTIONS)

    @property
    def saved_n(self) -> N:
        return self.record.n if self.record else 0

    @property
    def is_export(self) -> bool:
        return self.record is not None and not self.record.needs_hooks

    @property
    def context(self) -> int | None:
        return context_of(self.config)

    @property
    def vocab_size(self) -> int:
        """The number of tokens, with any that an adapter has added."""
        return max(self.config.get_text_config().vocab_size, len(self._own_tokenizer() or ()) if self.base else 0)

    def file(self, name: str) -> Path | None:
        return find_file(self.name, name, **self.hub)

    def copy_processor(self, folder: Path) -> None:
        """Copy the files with which a model reads an image or pools a sentence. An adapter's replace its base's."""
        if self.base:
            self.base.copy_processor(folder)
        for file in filter(None, map(self.file, _PROCESSOR_FILES if towers_of(self.config) else ())):
            shutil.copyfile(file, folder / file.name)
        if is_encoder(self.config) and (modules := self.file("modules.json")):
            parts = {Path(module["path"]).name for module in read_json(modules)} - {"", ".."}
            for name in (
                *_SENTENCE_FILES,
                *(f"{part}/{file}" for part in parts for file in ("config.json", *weights.MODEL_FILES)),
            ):
                if found := self.file(name):
                    (folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(found, folder / name)

    def weight_files(self) -> list[Path]:
        """Return the weight files: an adapter's, and then its base's."""
        with _explained(self.name):
            candidates = weights.ADAPTER_FILES if self.base else weights.MODEL_FILES
            own = weights.weight_files(self.name, candidates, **self.hub)
        return own + self.base.weight_files() if self.base else own

    def stock_model(self, **overrides: Any) -> Any:
        model = self.model(**overrides)
        remove_ghost(model)
        drop_record(model.config)  # an export's, which a stock model must not save
        return model

    @property
    def is_int8(self) -> bool:
        return self.base is None and self.file(INT8_RECORD_FILE) is not None

    def generation_config(self) -> Any:
        with _explained(self.name):
            return transformers.GenerationConfig.from_pretrained(self.name, **self.hub)

    def model(self, **overrides: Any) -> Any:
        """Load the model with the ghost that it was saved with, if any."""
        if self.is_int8:
            raise InputError(
                f"{self.name} is an int8 model for ONNX Runtime. `generate` runs it, and `outliers` scores it."
            )
        model, missing = self._with_weights(self._auto_class(), overrides)
        if missing:
            raise InputError(f"{self.name} lacks {len(missing)} of its weights, such as {min(missing)}.")
        return model

    def require_decoder(self, command: str) -> None:
        if is_encoder(self.config):
            raise UnsupportedModelError(
                f"{command} needs a model that continues text, and {self.name} is an encoder. "
                "You can `wrap` or `refit` it, and train it with transformers' Trainer."
            )

    def skeleton(self) -> Any:
        """Build the model on the meta device, which is enough to refuse it or size it."""
        with _explained(self.name), torch.device("meta"):
            return self._auto_class().from_config(self.config, trust_remote_code=self.options["trust_remote_code"])

    def wrap(self, model: Any, *, by_hooks: bool = False, **options: Any) -> Any:
        """Wrap a model as this source's record asks.

        `by_hooks` makes an export take its ghost from hooks, like any other model, and not from its input.
        """
        if by_hooks and self.record and self.record.token_id is not None:
            asked = requested_record(model, **options)
            attach(model, asked.n, allow_untested=asked.allow_untested)
        saved = snapshot(model)
        wrap_transformers_model(model, **options)
        state = snapshot(model)
        if saved and state and self.record and options.get("n") in (None, self.record.n):
            base = saved.ghosts[BASE]
            # Only the record was honoured, so stock weights stay stock. A refit stands in for stock softmax, though.
            if not (base and base.refit) and not is_folded(self.config):
                state.origin = Origin.LOAD
                state.ghosts[BASE] = base if self.base and state.layer else state.ghosts[BASE]
                install(model, state)
        return model

    def require_window_support(self, window: int) -> None:
        if any((self.adapter or {}).get(name) for name in ("num_virtual_tokens", "alora_invocation_tokens")):
            raise InputError(f"the adapter in {self.name} depends on tokens that would leave the window.")
        require_window_support(self.skeleton(), window)

    def tokenizer(self) -> Any:
        tokenizer = self.find_tokenizer()
        if tokenizer is None:
            raise InputError(f"{self.name} has no tokenizer. Save one in its folder.")
        return tokenizer

    def find_tokenizer(self) -> Any:
        """Return the tokenizer, or None if there is none. An adapter without one uses its base model's."""
        tokenizer = self._own_tokenizer()
        return self.base.find_tokenizer() if tokenizer is None and self.base else tokenizer

    def _own_tokenizer(self) -> Any:
        with _explained(self.name):
            if not any(map(self.file, _TOKENIZER_FILES)):
                return None
            options = _only(self.options, (*HUB_OPTIONS, "trust_remote_code"))
            return portable.keep_tokenizer_settings(AutoTokenizer.from_pretrained(self.name, **options))

    def _with_weights(self, auto_class: Any, overrides: Json) -> tuple[Any, set[str]]:
        """Load the model, and return it with the names of the weights that its files lack."""
        with _explained(self.name):
            if self.base is None:
                options = self.options | overrides
                model, info = auto_class.from_pretrained(self.name, output_loading_info=True, **options)
                return model, set(info["missing_keys"])
            peft, shapes = imported("peft", "train", "an adapter folder"), self._adapter_shapes()
            model, missing = self.base._with_weights(auto_class, overrides)
            if missing - shapes.keys():
                return model, missing - shapes.keys()
            model, tokenizer = merged(model), self._own_tokenizer()
            if tokenizer is not None:  # the adapter learned to end on its own tokenizer's token
                add_end_tokens(model, [tokenizer.eos_token_id])
            _resize_embeddings(model, shapes, len(tokenizer or ()))
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message=f"Found missing adapter keys|{OTHER_BASE}")
                # Not by `AutoPeftModel`, which would import what the folder names.
                options = _only(self.options, (*HUB_OPTIONS, *ADAPTER_OPTIONS))
                return peft.PeftModel.from_pretrained(model, self.name, **options), set()

    def _adapter_shapes(self) -> Json:
        """Return the shapes of an adapter's weights, by their names in the base model."""
        weights = imported("peft", "train", "an adapter folder").load_peft_weights(self.name, device="cpu", **self.hub)
        return {key.removeprefix("base_model.model.").replace(".base_layer", ""): w.shape for key, w in weights.items()}

    def _auto_class(self) -> Any:
        architecture, may_be_backbone = (self.config.architectures or [""])[0], self.record is not None
        if self.adapter is not None:
            task, named = self.adapter.get("task_type"), self.adapter.get("auto_mapping") or {}
            by_task = _HEADS | {"CAUSAL_LM": "CausalLM", "FEATURE_EXTRACTION": "Model"}
            architecture, may_be_backbone = by_task.get(str(task), named.get("base_model_class", architecture)), True
        if head := next((head for head in (*_HEADS.values(), *_OTHER_HEADS) if architecture.endswith(head)), None):
            return getattr(transformers, f"AutoModelFor{head}")
        if may_be_backbone and architecture.endswith("Model") and "LMHead" not in architecture:
            return transformers.AutoModel
        kind = type(self.config)
        if is_encoder(self.config):
            has_head = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not architecture.endswith("Model")
            return transformers.AutoModelForMaskedLM if has_head else transformers.AutoModel
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not self._is_for_text_alone():
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def _is_for_text_alone(self) -> bool:
        """Return whether an adapter was trained on a vision-language checkpoint that was loaded without its tower."""
        if self.base is None or type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return False
        return not any("language_model" in name for name in self._adapter_shapes())


def _only(options: Json, keys: Any) -> Json:
    return {key: value for key, value in options.items() if key in keys}


def _require_model_folder(name: str, subfolder: str) -> None:
    path = Path(name)
    if path.is_dir():
        if not any((path / subfolder / file).is_file() for file in ("config.json", "adapter_config.json")):
            raise InputError(f"{name} holds no model: it has no config.json or adapter_config.json.")
    elif path.exists():
        raise InputError(f"{name} is a file. Give the folder that holds the model, or a hub name.")
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"there is no folder {name!r}, and that is not a hub name.")


def _has_ghost_token(name: str, hub: Json) -> bool:
    files = (find_file(name, file, **hub) for file in ("tokenizer_config.json", "tokenizer.json"))
    return any(file and f'"{TOKEN}"'.encode() in file.read_bytes() for file in files)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn any library's failure to load into an `InputError` that names the cause."""
    try:
        yield
    except (InputError, UnsupportedModelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = first_line(error)
        if "`trust_remote_code=True`" in str(error):
            cause = "it runs its own code. To allow that, pass --trust-remote-code or trust_remote_code=True."
        elif any(isinstance(inner, GatedRepoError) for inner in causes_of(error)):
            cause = "it is gated. Ask for access on its hub page, then run `hf auth login`."
        elif type(error).__name__ == "SafetensorError":
            cause = f"its weights file is truncated or damaged ({cause})."
        elif isinstance(error, OSError) and not Path(name).exists():
            cause = f"there is no such folder, and the hub did not provide it. {cause}"
        raise InputError(f"cannot load {name}: {cause}") from error


def _resize_embeddings(model: Any, shapes: Json, tokens: int) -> None:
    """Give a base model as many tokens as its adapter has: by that one's embeddings, or else by its tokenizer."""
    table = model.get_input_embeddings()
    if isinstance(table, nn.Embedding):  # and not an image model's patches
        name = next(f"{path}.weight" for path, module in model.named_modules() if module is table)
        rows = shapes[name][0] if name in shapes else max(tokens, len(table.weight))
        if rows != len(table.weight):
            model.resize_token_embeddings(rows, mean_resizing=name not in shapes)
