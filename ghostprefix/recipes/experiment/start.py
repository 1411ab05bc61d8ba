"""What both arms of a seed start from: a new small LLaMA, a config, or pretrained weights."""

import copy
import hashlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, set_seed

from ... import defaults
from ...data.documents import Chat, Text
from ...data.reader import Reader
from ...errors import InputError, UnsupportedModelError, first_line, require_name
from ...ghost import N
from ...models.loading import LoadOptions
from ...models.merging import merged
from ...models.source import Source
from ...options import Options, require_whole
from ...training.options import TrainOptions
from ...training.tokenizer import save_sentencepiece
from ...wrapping.record import drop_record
from . import backcopy

log = logging.getLogger(__name__)
HEAD_WIDTH = 32
_TOKENIZER_CHARACTERS = 10_000_000  # SentencePiece holds its text in memory


@dataclass(frozen=True)
class NewModel(Options):
    origin: str | PathLike[str] | None
    layers: int | None
    width: int | None
    vocab_size: int
    task: str

    def __post_init__(self) -> None:
        if self.task not in ("text", "backcopy"):
            raise InputError(f"--task must be text or backcopy, not {self.task!r}.")
        require_whole(1, layers=self.layers, width=self.width)
        require_whole(300, vocab_size=self.vocab_size)
        if self.origin is not None and (self.layers or self.width):
            raise InputError("--layers and --width size a new LLaMA, and --from has a size of its own.")
        if self.width and self.width % HEAD_WIDTH:
            raise InputError(f"--width must be a multiple of {HEAD_WIDTH}, the width of a head, not {self.width}.")

    def small_llama(self, context: int) -> Any:
        is_text = self.task == "text"
        width = self.width or (defaults.EXPERIMENT_WIDTH if is_text else defaults.BACKCOPY_WIDTH)
        return LlamaConfig(
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=self.layers or (defaults.EXPERIMENT_LAYERS if is_text else defaults.BACKCOPY_LAYERS),
            num_attention_heads=width // HEAD_WIDTH,
            max_position_embeddings=context,
            tie_word_embeddings=is_text,
        )


@dataclass
class Start:
    loading: LoadOptions
    source: Source
    tokenizer: Any
    config_file: Path | None = None  # which a new model came from

    @classmethod
    def of(cls, new: NewModel, loading: LoadOptions, options: TrainOptions) -> "Start":
        """Prepare a new LLaMA, a config or pretrained weights, with a tokenizer.

        A config is a JSON file, or a folder without weights.
        """
        if new.origin is None:
            config, file = new.small_llama(context=max(options.seq_len or 0, 1024)), None
        elif (file := Path(require_name(new.origin))).is_file():
            config = _config_in(file, loading)
        else:
            source = loading.open(new.origin)
            if source.is_export:
                raise InputError(f"{source.name} is an export, so it has no stock arm. Start from its own source.")
            if not file.is_dir() or any(path.suffix in (".safetensors", ".bin") for path in file.iterdir()):
                return cls(loading, source, source.tokenizer())
            config, file = source.config, file / "config.json"
        if new.task == "backcopy":
            tokenizer = backcopy.new_tokenizer()
        else:
            tokenizer = _new_tokenizer(_lines(Reader(options.data, options.reading)), new.vocab_size, config)
        if file and config.vocab_size != len(tokenizer):
            sizes = f"{config.vocab_size:,} becomes {len(tokenizer):,}"
            log.warning("The config's vocab_size of %s, the size of the new tokenizer. --vocab-size sets it.", sizes)
        config.vocab_size, config.pad_token_id = len(tokenizer), None
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        remote = {"trust_remote_code": loading.trust_remote_code}
        return cls(loading, Source(f"new {config.model_type}", config, None, remote, is_saved=False), tokenizer, file)

    def identity(self) -> dict[str, Any]:
        sizes = {"parameters": self.source.skeleton().num_parameters(), "vocab_size": self.source.vocab_size}
        return sizes | {"config": self.config_file and hashlib.sha256(self.config_file.read_bytes()).hexdigest()}

    def model(self, seed: int, n: N, learn_n: bool) -> Any:
        set_seed(seed)
        if self.source.is_saved:
            loading = replace(self.loading, learn_n=learn_n)
            return merged(loading.model(self.source, n=n, default_dtype=torch.float32)).requires_grad_()
        config = copy.deepcopy(self.source.config)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **self.source.options)
        model = model.requires_grad_().to(self.loading.target)
        return self.source.wrap(model, n=n, learn_n=learn_n, allow_untested=self.loading.allow_untested) if n else model


def _config_in(file: Path, loading: LoadOptions) -> Any:
    try:
        config = AutoConfig.from_pretrained(str(file), trust_remote_code=loading.trust_remote_code)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} is not a model's config: {first_line(error)}") from error
    drop_record(config)
    return config


def _new_tokenizer(lines: list[str], vocab_size: int, config: Any) -> Any:
    """Train a tokenizer of LLaMA's kind, or of the model type's own if transformers would reopen it with other ids."""

    def reopened(tokenizer: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)

    def survives(tokenizer: Any) -> bool:
        sample, again = "\n".join(lines[:200]), reopened(tokenizer)
        return len(again) == len(tokenizer) and again(sample)["input_ids"] == tokenizer(sample)["input_ids"]

    with tempfile.TemporaryDirectory() as folder:
        save_sentencepiece(lines, vocab_size, Path(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    if not survives(tokenizer):
        tokenizer = type(reopened(tokenizer))().train_new_from_iterator([lines], vocab_size, show_progress=False)
    if not survives(tokenizer):
        raise UnsupportedModelError(f"cannot train a tokenizer that transformers reopens beside {config.model_type}.")
    return tokenizer


def _lines(reader: Reader) -> list[str]:
    """Return the lines to train a tokenizer on.

    It is a list, because SentencePiece would swallow the reader's errors.
    """
    lines, size = [], 0
    for text in _texts(reader):
        lines += text.splitlines()
        if (size := size + len(text)) > _TOKENIZER_CHARACTERS:
            break
    if not any(line.strip() for line in lines):
        raise InputError(f"{reader.name} holds no text to use.")
    return lines


def _texts(reader: Reader) -> Iterator[str]:
    for document in reader:
        if isinstance(document, Text):
            yield from document.pieces
            continue
        if isinstance(document, Chat):
            raise InputError(f"{document.place}: a new tokenizer has no chat template. Use --from with a chat model.")
        for part in (document.prompt, document.completion):
            yield from [part] if isinstance(part, str) else (message["content"] for message in part)
