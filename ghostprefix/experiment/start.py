"""What both arms of a seed start from: a new small LLaMA, a config, or pretrained weights."""

import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, set_seed

from ..checkpoint import Source
from ..data.documents import Chat, Text
from ..data.reader import Reader
from ..errors import InputError, first_line
from ..ghost.record import KEY
from ..loader import Loader
from ..training.tokenizer import save_sentencepiece

HEAD_WIDTH = 32
_TOKENIZER_CHARACTERS = 10_000_000  # SentencePiece holds its text in memory


@dataclass
class Start:
    loader: Loader
    source: Source
    tokenizer: Any
    has_weights: bool
    allow_untested: bool

    def model(self, seed: int, n: int) -> Any:
        set_seed(seed)
        if self.has_weights:
            model = self.source.merged(self.loader.model(self.source, n=0, default_dtype=torch.float32))
        else:
            remote = self.loader.options["trust_remote_code"]
            config = copy.deepcopy(self.source.config)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=remote)
        model = model.requires_grad_().to(self.loader.device)
        return self.source.wrap(model, n=n, allow_untested=self.allow_untested) if n else model


def small_llama(*, layers: int, width: int, context: int) -> Any:
    if width % HEAD_WIDTH:
        raise InputError(f"--width must be a multiple of {HEAD_WIDTH}, the width of a head, not {width}.")
    return LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_WIDTH,
        max_position_embeddings=context,
        tie_word_embeddings=True,
    )


def from_config(loader: Loader, config: Any, reader: Reader, vocab_size: int, *, allow_untested: bool) -> Start:
    with tempfile.TemporaryDirectory() as folder:
        save_sentencepiece(_lines(reader), vocab_size, Path(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    vars(config).pop(KEY, None)
    config.vocab_size, config.pad_token_id = len(tokenizer), None
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    return Start(
        loader, Source(config.model_type, config, None, None, loader.options), tokenizer, False, allow_untested
    )


def from_name(loader: Loader, name: str, reader: Reader, vocab_size: int, *, allow_untested: bool) -> Start:
    """A config is a JSON file, or a folder without weights."""
    path = Path(name)
    if path.is_file():
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=loader.options["trust_remote_code"])
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{name} is not a model's config: {first_line(error)}") from error
        return from_config(loader, config, reader, vocab_size, allow_untested=allow_untested)
    source = loader.open(name)
    if source.is_export:
        raise InputError(f"{name} is an export, so it has no stock arm. Start from the model it came from.")
    if path.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in path.iterdir()):
        return from_config(loader, source.config, reader, vocab_size, allow_untested=allow_untested)
    return Start(loader, source, source.tokenizer(), True, allow_untested)


def _lines(reader: Reader) -> list[str]:
    """A list, because SentencePiece would swallow the reader's errors."""
    lines, size = [], 0
    for text in _texts(reader):
        lines += text.splitlines()
        if (size := size + len(text)) > _TOKENIZER_CHARACTERS:
            break
    if not any(line.strip() for line in lines):
        raise InputError(f"{reader.source} holds no text to use.")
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
