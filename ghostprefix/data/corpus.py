"""Tokenized sequences in a temporary file, so that memory does not hold the data."""

import copy
import hashlib
import logging
import tempfile
from array import array
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, blaming
from ..options import Data, Json, Reading
from ..output.files import FULL_TEMPORARY_FOLDER
from ..output.progress import progress
from .encoding import Encoder
from .reader import Reader
from .sequences import Cutter

log = logging.getLogger(__name__)

IGNORED = -100  # transformers' label for a token without a loss
ENOUGH_SCORED_TOKENS = 512
_HELD_OUT_SHARE = 0.05
Batch = dict[str, Tensor]


class Corpus:
    """The data in `source`, as sequences of at most `seq_len` tokens."""

    reader_type, cutter_type = Reader, Cutter

    def __init__(
        self,
        source: Data,
        tokenizer: Any,
        seq_len: int,
        reading: Reading | None = None,
        *,
        max_tokens: int | None = None,
        assistant_only: bool = False,
    ) -> None:
        documents = self.reader_type(source, reading)
        self.name, self.seq_len, self.notes, self.unused = documents.name, seq_len, documents.notes, documents.unused
        self.cutter = self.cutter_type(Encoder(tokenizer, self.notes, self.unused, assistant_only), seq_len)
        self.starts, digest = array("q", [0]), hashlib.sha256()  # where each sequence starts, and the last one ends
        self.largest_id, self.is_partial = 0, False
        full = blaming(FULL_TEMPORARY_FOLDER, OSError)
        with full, tempfile.TemporaryFile() as file, progress("reading", max_tokens, "tokens") as advance:
            for sequence in (np.array(ids, np.int32) for ids in self.cutter.sequences(documents)):
                if not (sequence[1:] >= 0).any():
                    self.notes["tokens dropped in sequences with nothing to predict"] += len(sequence)
                    continue
                self.starts.append(self.starts[-1] + len(sequence))
                self.largest_id = max(self.largest_id, int(sequence.max()), int(~sequence.min()))
                file.write(sequence.tobytes())
                digest.update(sequence.tobytes() + self.starts[-1:].tobytes())
                advance(len(sequence))
                if max_tokens and self.starts[-1] >= max_tokens:
                    self.is_partial = True
                    break
            self.rows, self.digest = range(len(self.starts) - 1), digest.hexdigest()
            if not self.rows:
                raise InputError("; ".join([f"{self.name} holds no text to use", *self._noted()]) + ".")
            file.flush()
            self.ids: Any = np.memmap(file, np.int32, "r")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        row = self.rows[index]
        stored = torch.tensor(self.ids[self.starts[row] : self.starts[row + 1]]).long()
        return {"input_ids": stored.where(stored >= 0, ~stored), "labels": stored.masked_fill(stored < 0, IGNORED)}

    @property
    def tokens(self) -> int:
        return self.starts[self.rows.stop] - self.starts[self.rows.start]

    @property
    def scored_tokens(self) -> int:
        """The number of tokens that have a loss, which in a chat may be few of them."""
        return sum(int((self[index]["labels"][1:] != IGNORED).sum()) for index in range(len(self)))

    def part(self, start: int | None, stop: int | None = None) -> "Corpus":
        part = copy.copy(self)
        part.rows = self.rows[start:stop]
        return part

    def split(self, max_tokens: int) -> tuple["Corpus", "Corpus"]:
        """Return the sequences to train on, and the end to hold out.

        Random sequences would not do for that, since their neighbours would be trained on.
        """
        if len(self) < 2:
            raise InputError("the data fills one sequence, so none can be held out. Add data, or lower --seq-len.")
        share = min(_HELD_OUT_SHARE, max_tokens / self.tokens)
        count = self.held_out_count(max(1, int(len(self) * share)), min(ENOUGH_SCORED_TOKENS, max_tokens // 2))
        return self.part(None, -count), self.part(-count)

    def held_out_count(self, count: int, enough: int) -> int:
        """Return how many sequences to hold out: more until `enough` tokens have a loss, up to a fifth of the data."""
        whole = self.tokens / len(self)
        if self.part(-count).tokens < whole and count + 1 < len(self):  # the last sequence may be a stub
            count += 1
        found = self.part(-count).scored_tokens
        while found < enough and count < len(self) // 5:
            count += 1
            found += self.part(-count, 1 - count).scored_tokens
        if found < enough / 2 or self.part(-count).tokens < whole / 2:
            log.warning("Only %d held-out tokens are scored, so their perplexity says little. Give --eval-data.", found)
        return count

    def require_vocabulary(self, size: int) -> None:
        if self.largest_id >= size:
            raise InputError(f"the input has the id {self.largest_id}, and the model has {size} tokens.")

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield collate([self[index] for index in range(len(self))[start : start + size]])

    def batches_to_score(self, size: int) -> Iterator[Batch]:
        """Yield batches of like lengths, which need little padding, and show the progress."""
        rows = sorted(map(self.__getitem__, range(len(self))), key=lambda row: len(row["input_ids"]))
        with progress("scoring", len(self), "sequences") as advance:
            for start in range(0, len(self), size):
                yield collate(rows[start : start + size])
                advance(min(size, len(self) - start))

    def summary(self) -> Json:
        return {
            "documents": self.cutter.layouts.total(),
            "tokens": self.tokens,
            "sequences": len(self),
            "read_as": dict(self.cutter.layouts),
            "notes": dict(+self.notes),
            "unused": sorted(self.unused),
            "suggested_seq_len": self.cutter.suggested_length,
        }

    def describe(self) -> str:
        """Say what was read, and all that was left out."""
        summary = self.summary()
        counts = ", ".join(f"{unit}: {summary[unit]:,}" for unit in ("documents", "tokens", "sequences"))
        budget = " (stopped at the budget)" if self.is_partial else ""
        lines = [f"{self.name}, read as {'; '.join(summary['read_as'])}", counts + budget, *self._noted()]
        if self.unused:
            lines.append(f"not used: {', '.join(summary['unused'])}")
        if summary["suggested_seq_len"]:
            lines.append(
                f"Much was cut. --seq-len {summary['suggested_seq_len']} would hold nearly all dialogues whole."
            )
        return "\n  ".join(lines)

    def _noted(self) -> list[str]:
        return [f"{note}: {count:,}" for note, count in self.notes.items() if count]


class Ids(Corpus):
    """A tensor of token ids, as a corpus."""

    def __init__(self, ids: Tensor, context: int | None = None) -> None:
        if ids.is_floating_point() or ids.ndim not in (1, 2) or not ids.numel() or ids.min() < 0:
            raise InputError(
                f"token ids are whole numbers, [tokens] or [rows, tokens]. Got {ids.dtype} {[*ids.shape]}."
            )
        if context and ids.shape[-1] > context:
            raise InputError(f"the input has {ids.shape[-1]} tokens, and the model's context is {context}.")
        self.ids, self.largest_id = ids.flatten().tolist(), int(ids.max())
        self.starts = array("q", range(0, ids.numel() + 1, ids.shape[-1]))
        self.rows = range(len(self.starts) - 1)

    def summary(self) -> Json:
        return {"tokens": self.tokens, "sequences": len(self)}


def collate(rows: list[Batch]) -> Batch:
    """Pad rows on the right. Without padding there is no mask, which keeps SDPA on its causal kernel."""
    padded = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids = [row["input_ids"] for row in rows]
    batch = {"input_ids": padded(ids), "labels": padded([row["labels"] for row in rows], padding_value=IGNORED)}
    mask = padded([torch.ones_like(row) for row in ids])
    return batch if mask.all() else {**batch, "attention_mask": mask}
