"""The text to calibrate on, and other text to score on."""

import logging
from collections.abc import Iterable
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
from ...wrapping import portable
from ..handover.samples import SAMPLES_FILE, write_samples

log = logging.getLogger(__name__)
_SAMPLE_TOKENS = 128
_SAMPLES_A_CHAT = 3
_MOST_TOKENS_READ = 2**23  # in search of the end, which a hub data set may not reach in days
_LEAST_DISTINCT_TOKENS = 16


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
        portable.require_saveable(self.tokenizer)
        self.given: list[Tensor] = []
        self.corpus: Corpus  # which the rows to calibrate on are drawn from
        if options.data is None:
            self.held_out = self._read(options.eval_data, options.eval_tokens)
            return
        self.corpus, self.held_out = self._with_its_end_held_out() if options.eval_data is None else self._both()
        self.given = self._drawn()
        if (distinct := len(torch.cat(self.given).unique())) < min(_LEAST_DISTINCT_TOKENS, options.tokens // 8):
            raise InputError(
                f"{self.corpus.name} has only {distinct} different tokens, so it cannot show the ranges that other "
                "text needs. Give --data like the text that the model will read, or none."
            )

    def calibration(self, model: Any, scratch: Path) -> list[Tensor]:
        """Return rows of ids in a random order: what was given, or else the model's own samples."""
        if self.given:
            return self.given
        self.corpus = self._read(self._samples(model, scratch), self.options.tokens, as_given=False)
        rows = self._drawn()
        rows[1::_SAMPLES_A_CHAT] = [self.as_a_chat(row) for row in rows[1::_SAMPLES_A_CHAT]]
        return rows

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

    def _with_its_end_held_out(self) -> tuple[Corpus, Corpus]:
        """Split the data as `finetune` does, so that a model which was tuned on it is scored on what it never saw."""
        whole, wanted = self._read(self.options.data, _MOST_TOKENS_READ), self.options.eval_tokens
        if whole.is_partial:
            log.warning("The end of that part is scored. If the model was trained on it, give --eval-data.")
        return whole.split(wanted, scored=min(defaults.ENOUGH_SCORED_TOKENS, wanted // 2))

    def _both(self) -> tuple[Corpus, Corpus]:
        corpus = self._read(self.options.data, self.options.tokens)
        held_out = self._read(self.options.eval_data, self.options.eval_tokens)
        if corpus[0]["input_ids"].equal(held_out[0]["input_ids"]):
            raise InputError("--data and --eval-data are the same text, which would flatter the result. Give one.")
        return corpus, held_out

    def _drawn(self) -> list[Tensor]:
        order = torch.randperm(len(self.corpus), generator=torch.Generator().manual_seed(self.options.seed))
        return first_tokens((self.corpus[index]["input_ids"] for index in order.tolist()), self.options.tokens)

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


def first_tokens(rows: Iterable[Tensor], tokens: int) -> list[Tensor]:
    """Return as many of the first rows as it takes to hold `tokens` tokens."""
    taken = []
    for row in rows:
        taken.append(row)
        if (tokens := tokens - len(row)) <= 0:
            break
    return taken
