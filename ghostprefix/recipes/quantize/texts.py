"""The text to calibrate on, and other text to score on."""

import logging
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import defaults
from ...data.chat import Rendered
from ...data.corpus import Corpus
from ...data.encoding import Encoder
from ...data.options import DataOptions
from ...errors import InputError
from ...models.evaluation import evaluating
from ...models.loading import sequence_length
from ...models.source import Source
from ...options import Options, require_whole
from ..handover.samples import SAMPLES_FILE, write_samples

log = logging.getLogger(__name__)
_SAMPLE_TOKENS = 128
_SAMPLES_A_CHAT = 3


@dataclass(frozen=True)
class TextOptions(Options):
    data: str | PathLike[str] | None
    tokens: int
    eval_data: str | PathLike[str] | None
    eval_tokens: int
    seq_len: int | None
    text_column: str | None
    encoding: str | None
    seed: int

    def __post_init__(self) -> None:
        require_whole(1, tokens=self.tokens, eval_tokens=self.eval_tokens)


class Texts:
    """The texts of one run.

    What was given is read at once, so that a fault in it shows before any weights are loaded.
    """

    def __init__(self, source: Source, options: TextOptions) -> None:
        self.source, self.options, self.tokenizer = source, options, source.tokenizer()
        self.seq_len = sequence_length(options.seq_len, defaults.OUTLIERS_SEQ_LEN, source.context)
        self.given: Corpus | None = None
        if options.data is not None and options.eval_data is None:
            whole = self._read(options.data, options.tokens + options.eval_tokens)
            self.given, self.held_out = whole.split(options.eval_tokens, share=0.5)
            return
        if options.data is not None:
            self.given = self._read(options.data, options.tokens)
        self.held_out = self._read(options.eval_data, options.eval_tokens)
        if self.given and self.given[0]["input_ids"].equal(self.held_out[0]["input_ids"]):
            raise InputError("--data and --eval-data are the same text, which would flatter the result. Give one.")

    def calibration(self, model: Any, scratch: Path) -> list[Tensor]:
        """Return rows of ids in a random order: what was given, or else the model's own samples."""
        if self.given:
            rows = [batch["input_ids"][0] for batch in self.given.batches(1)]
        else:
            corpus = self._read(self._samples(model, scratch), self.options.tokens, as_given=False)
            rows = [batch["input_ids"][0] for batch in corpus.batches(1)]
            rows[1::_SAMPLES_A_CHAT] = [self.as_a_chat(row) for row in rows[1::_SAMPLES_A_CHAT]]
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(self.options.seed))
        return [rows[index] for index in order]

    def as_a_chat(self, row: Tensor) -> Tensor:
        """Return a row recast as a question and its answer, or unchanged if no chat template takes those."""
        parts = self.tokenizer.batch_decode(
            row.tensor_split([len(row) // 6, len(row) // 2])[:2], skip_special_tokens=True
        )
        turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), parts, strict=True)]
        try:
            text = Rendered(self.tokenizer, turns, None, "").text if self.tokenizer.chat_template else None
        except InputError:
            return row
        return row if text is None else torch.tensor(Encoder(self.tokenizer).started(text)[: self.seq_len])

    def _samples(self, model: Any, scratch: Path) -> Path:
        if path := self.source.file(SAMPLES_FILE):  # `handover` leaves its own
            return path
        tokens = -(-self.options.tokens // 2)  # since drawing a token takes as long as calibrating on it
        log.info("Sampling %s tokens to calibrate on", f"{tokens:,}")
        sizes = {"tokens": tokens, "length": min(_SAMPLE_TOKENS, self.seq_len)}
        with evaluating(model):
            write_samples(model, path := scratch / SAMPLES_FILE, self.tokenizer, seed=self.options.seed, **sizes)
        return path

    def _read(self, data: Any, tokens: int, *, as_given: bool = True) -> Corpus:
        options = DataOptions.among(vars(self.options)) if as_given and data is not None else DataOptions()
        corpus = Corpus.read(data, self.tokenizer, self.seq_len, options, max_tokens=tokens)
        corpus.require_vocabulary(self.source.vocab_size)
        if as_given:
            log.info("%s", corpus.describe())
        return corpus
