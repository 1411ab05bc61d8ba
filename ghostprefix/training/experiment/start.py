"""Make the model and the tokenizer that an experiment's runs start from."""

import copy
import hashlib
import io
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, set_seed

from ...data.documents import Chat, Text
from ...data.reader import Reader
from ...errors import InputError, UnsupportedModelError, blaming, first_line, require_name
from ...ghost import N
from ...loading.loader import Loader
from ...loading.merging import merged
from ...loading.source import Source
from ...options import Experiment, Json
from ...output.files import scratch, write_json
from ...saving.record import drop_record
from . import backcopy

log = logging.getLogger(__name__)
HEAD_WIDTH = 32
_TOKENIZER_CHARACTERS = 10_000_000  # SentencePiece holds its text in memory


class Start:
    """Makes the model that each run starts from: a new LLaMA, one from a config, or pretrained weights.

    A config is a JSON file, or a folder without weights.
    """

    def __init__(self, options: Experiment, loading: Loader) -> None:
        self.loading, remote = loading, {"trust_remote_code": options.trust_remote_code}
        self.config_file = file = Path(require_name(options.origin)) if options.origin else None
        if file is None:
            config = _small_llama(options)
        elif file.is_file():
            with blaming(f"{file} is not a model's config"):
                config = AutoConfig.from_pretrained(str(file), **remote)
            drop_record(config)
        else:
            self.source = loading.open(str(options.origin))
            if self.source.is_export:
                raise InputError(f"{options.origin} is an export, so it has no stock arm. Start from its own source.")
            if not file.is_dir() or any(path.suffix in (".safetensors", ".bin") for path in file.iterdir()):
                self.tokenizer, self.config_file = self.source.tokenizer(), None
                return
            config, self.config_file = self.source.config, file / "config.json"
        if options.task == "backcopy":
            tokenizer = backcopy.new_tokenizer()
        else:
            tokenizer = _new_tokenizer(_lines(Reader(options.data, options)), options.vocab_size, config)
        if file and config.vocab_size != len(tokenizer):
            sizes = f"{config.vocab_size:,} becomes {len(tokenizer):,}"
            log.warning("The config's vocab_size of %s, the size of the new tokenizer. --vocab-size sets it.", sizes)
        config.vocab_size, config.pad_token_id = len(tokenizer), None
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.source, self.tokenizer = (
            Source(f"new {config.model_type}", config, None, remote, is_saved=False),
            tokenizer,
        )

    def identity(self) -> Json:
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


def _small_llama(options: Experiment) -> Any:
    is_text = options.task == "text"
    width = options.width or (128 if is_text else 32)
    return LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=options.layers or (4 if is_text else 1),
        num_attention_heads=width // HEAD_WIDTH,
        max_position_embeddings=max(options.seq_len or 0, 1024),
        tie_word_embeddings=is_text,
    )


def _new_tokenizer(lines: list[str], vocab_size: int, config: Any) -> Any:
    """Train a tokenizer of LLaMA's kind, or of the model type's own if transformers would reopen it with other ids."""

    def reopened(tokenizer: Any) -> Any:
        with scratch() as folder:
            tokenizer.save_pretrained(folder)
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)

    def survives(tokenizer: Any) -> bool:
        sample, again = "\n".join(lines[:200]), reopened(tokenizer)
        return len(again) == len(tokenizer) and again(sample)["input_ids"] == tokenizer(sample)["input_ids"]

    with scratch() as folder:
        save_sentencepiece(lines, vocab_size, folder)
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
        size += len(text)
        if size > _TOKENIZER_CHARACTERS:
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


def save_sentencepiece(lines: Iterable[str], vocab_size: int, folder: Path) -> None:
    """Train a tokenizer, and save it in `folder`.

    The vocabulary is smaller than asked if the text is too short to fill it.
    """
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=2**16,
            num_threads=1,  # for the same result every time
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(f"cannot train a tokenizer: {first_line(error).rpartition('] ')[2]}") from error
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    write_json(folder / "tokenizer_config.json", config)
