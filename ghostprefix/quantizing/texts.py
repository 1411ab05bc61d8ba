"""Read or sample the text that `quantize` calibrates on, and other text to score on."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.chat import render_chat
from ..data.corpus import Corpus
from ..data.encoding import Encoder
from ..errors import InputError
from ..ghost import has_position_table
from ..loading.loader import sequence_length
from ..loading.source import Source
from ..options import SEQ_LEN, Name, Quantize
from ..running import evaluating
from ..saving import portable
from ..training.samples import SAMPLES_FILE, write_samples

log = logging.getLogger(__name__)
_SAMPLE_TOKENS = 128
_LONGEST_SCORED = 2048  # by default
_SAMPLES_A_CHAT = 3
_MOST_TOKENS_READ = 2**23  # in search of the end, which a hub data set may not reach in days
_LEAST_DISTINCT_TOKENS = 16


class Texts:
    """The texts of one run.

    What was given is read at once, so that a fault in it shows before any weights are loaded.
    """

    def __init__(self, source: Source, options: Quantize) -> None:
        self.source, self.options, self.tokenizer = source, options, source.tokenizer()
        # Each absolute position has activations of its own, so ranges that never met it would clip them.
        self.positions = source.context if has_position_table(source.skeleton()) else None
        usual = min(self.positions, _LONGEST_SCORED) if self.positions else SEQ_LEN
        self.seq_len = sequence_length(options.seq_len, source.context, default=usual)
        portable.require_saveable(self.tokenizer)
        self.given: list[Tensor] = []
        self.corpus: Corpus  # which the rows to calibrate on are drawn from
        if options.data is None:
            self.held_out = self._read(options.eval_data, options.eval_tokens)
            return
        self.corpus, self.held_out = self._with_its_end_held_out() if options.eval_data is None else self._both()
        self.given = self._drawn()
        distinct = len(torch.cat(self.given).unique())
        if distinct < min(_LEAST_DISTINCT_TOKENS, options.tokens // 8):
            raise InputError(
                f"{self.corpus.name} has only {distinct} different tokens, so it cannot show the ranges that other "
                "text needs. Give --data like the text that the model will read, or none."
            )

    def calibration(self, model: Any, scratch: Path) -> list[Tensor]:
        """Return rows of ids in a random order: what was given, or else the model's own samples."""
        rows = self.given
        if not rows:
            samples = self._samples(model, scratch)
            self.corpus = Corpus(samples, self.tokenizer, self.seq_len, max_tokens=self.options.tokens)
            rows = self._drawn()
            rows[1::_SAMPLES_A_CHAT] = [self.as_a_chat(row) for row in rows[1::_SAMPLES_A_CHAT]]
        if not self.positions:
            return rows
        ids = torch.cat(rows)
        count = max(1, len(ids) // self.positions)
        return [*ids[torch.arange(count * self.positions) % len(ids)].view(count, -1)]  # each fills the context

    def as_a_chat(self, row: Tensor) -> Tensor:
        """Return a row recast as a question and its answer, or unchanged if no chat template takes those."""
        parts = self.tokenizer.batch_decode(
            row.tensor_split([len(row) // 6, len(row) // 2])[:2], skip_special_tokens=True
        )
        turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), parts, strict=True)]
        with suppress(InputError):
            return torch.tensor(Encoder(self.tokenizer).started(render_chat(self.tokenizer, turns))[: self.seq_len])
        return row

    def _with_its_end_held_out(self) -> tuple[Corpus, Corpus]:
        """Split the data as `finetune` does, so that a model which was tuned on it is scored on what it never saw."""
        whole = self._read(self.options.data, _MOST_TOKENS_READ)
        if whole.is_partial:
            log.warning("The end of that part is scored. If the model was trained on it, give --eval-data.")
        return whole.split(self.options.eval_tokens)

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
        tokens = math.ceil(self.options.tokens / 2)  # since drawing a token takes as long as calibrating on it
        log.info("Sampling %s tokens to calibrate on", f"{tokens:,}")
        sizes = {"tokens": tokens, "length": min(_SAMPLE_TOKENS, self.seq_len)}
        with evaluating(model):
            path = scratch / SAMPLES_FILE
            write_samples(model, path, self.tokenizer, seed=self.options.seed, **sizes)
        return path

    def _read(self, data: Name | None, tokens: int) -> Corpus:
        corpus = Corpus(data, self.tokenizer, self.seq_len, self.options, max_tokens=tokens)
        corpus.require_vocabulary(self.source.vocab_size)
        log.info("%s", corpus.describe())
        return corpus


def first_tokens(rows: Iterable[Tensor], tokens: int) -> list[Tensor]:
    """Return as many of the first rows as it takes to hold `tokens` tokens."""
    taken = []
    for row in rows:
        taken.append(row)
        tokens -= len(row)
        if tokens <= 0:
            break
    return taken
