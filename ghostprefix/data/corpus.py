"""Tokenized sequences in a temporary file, so that memory does not grow with the data."""

import copy
import hashlib
import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..defaults import HELD_OUT_SHARE
from ..errors import InputError
from ..output.files import write_error
from ..output.progress import progress
from .encoding import Encoder
from .options import DataOptions
from .reader import Data, Reader
from .sequences import Cutter

log = logging.getLogger(__name__)
IGNORED = -100  # transformers' label for a token without a loss
Batch = dict[str, Tensor]


class Corpus:
    """Sequences of at most `seq_len` tokens."""

    def __init__(self, documents: Reader, tokenizer: Any, seq_len: int, *, max_tokens: int | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ghostprefix-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        cutter = Cutter(Encoder(tokenizer, documents.options), seq_len)
        try:
            self._write(cutter, documents, max_tokens)
        except OSError as error:  # the reader reports its own
            raise write_error(self.folder, error) from error
        self.name, self.options, self.seq_len = documents.name, documents.options, seq_len
        self.start = cutter.start  # of every sequence
        self.layouts, self.suggested_seq_len = cutter.layouts, cutter.suggested_length
        self.notes, self.unused = cutter.notes + documents.notes, documents.unused + cutter.encoder.unused
        self._owner: Corpus | None = None

    @classmethod
    def read(
        cls,
        source: Data,
        tokenizer: Any,
        seq_len: int,
        options: DataOptions | None = None,
        *,
        max_tokens: int | None = None,
    ) -> "Corpus":
        corpus = cls(Reader(source, options), tokenizer, seq_len, max_tokens=max_tokens)
        if not corpus:
            left_out = "".join(f"; {note}: {count:,}" for note, count in corpus.notes.items())
            raise InputError(f"{corpus.name} holds no text to use{left_out}.")
        return corpus

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        start, end = self._offset(self.rows[index]), self._offset(self.rows[index] + 1)
        stored = torch.from_numpy(np.fromfile(self.folder / "tokens", np.int32, end - start, offset=4 * start)).long()
        return {"input_ids": stored.where(stored >= 0, ~stored), "labels": stored.masked_fill(stored < 0, IGNORED)}

    @property
    def tokens(self) -> int:
        return self._offset(self.rows.stop) - self._offset(self.rows.start)

    def part(self, start: int | None, stop: int | None) -> "Corpus":
        part = copy.copy(self)
        part.rows, part._owner = self.rows[start:stop], self  # which keeps the files
        return part

    @property
    def scored_tokens(self) -> int:
        """The number of tokens that have a loss, which in a chat may be few of them."""
        return sum(map(self._scored_in, range(len(self))))

    def split(self, max_tokens: int, share: float = HELD_OUT_SHARE, *, scored: int = 0) -> tuple["Corpus", "Corpus"]:
        """Hold out the end, and not random sequences, whose neighbours would be trained on.

        It grows to a fifth of the data, if it takes that to hold `scored` tokens with a loss.
        """
        if len(self) < 2:
            raise InputError("the data fills one sequence, so none can be held out. Add data, or lower --seq-len.")
        count = max(1, int(len(self) * min(share, max_tokens / self.tokens)))
        whole = min(self.seq_len, self.tokens / len(self))  # the last sequence may be a stub
        if not self.options.as_format_1 and self.part(-count, None).tokens < whole:
            count += count + 1 < len(self)
        found = self.part(-count, None).scored_tokens if scored else 0
        while found < scored and count < len(self) // 5:
            count += 1
            found += self._scored_in(-count)
        if found < scored / 2 or self.part(-count, None).tokens < whole / 2:
            log.warning("Only %d held-out tokens are scored, so their perplexity says little. Give --eval-data.", found)
        return self.part(None, -count), self.part(-count, None)

    def require_vocabulary(self, size: int) -> None:
        if self.largest_id >= size:
            raise InputError(f"the tokenizer gave id {self.largest_id}, and the model has {size} tokens.")

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield collate([self[index] for index in range(start, min(start + size, len(self)))])

    def batches_to_score(self, size: int) -> Iterator[Batch]:
        """Yield batches of like lengths, which need little padding, and show the progress."""
        order = sorted(range(len(self)), key=lambda index: self.part(index, index + 1).tokens)
        with progress("scoring", len(self), "sequences") as advance:
            for start in range(0, len(self), size):
                yield collate(rows := [self[index] for index in order[start : start + size]])
                advance(len(rows))

    def summary(self) -> dict[str, Any]:
        return {
            "documents": self.layouts.total(),
            "tokens": self.tokens,
            "sequences": len(self),
            "read_as": dict(self.layouts),
            "notes": dict(self.notes),
            "unused": sorted(self.unused),
            "suggested_seq_len": self.suggested_seq_len,
        }

    def describe(self) -> str:
        summary = self.summary()
        counts = ", ".join(f"{unit}: {summary[unit]:,}" for unit in ("documents", "tokens", "sequences"))
        budget = " (stopped at the budget)" if self.is_partial else ""
        lines = [f"{self.name}, read as {'; '.join(self.layouts)}", counts + budget]
        lines += [f"{note}: {count:,}" for note, count in self.notes.items()]
        if self.unused:
            lines.append(f"not used: {', '.join(summary['unused'])}")
        if self.suggested_seq_len:
            lines.append(f"Much was cut. --seq-len {self.suggested_seq_len} would hold nearly all dialogues whole.")
        return "\n  ".join(lines)

    def _write(self, cutter: Cutter, documents: Reader, max_tokens: int | None) -> None:
        digest, total, count = hashlib.sha256(), 0, 0
        self.largest_id, self.is_partial = 0, False
        with (
            open(self.folder / "tokens", "wb") as tokens,
            open(self.folder / "ends", "wb") as ends,
            progress("reading", max_tokens, "tokens") as advance,
        ):
            for sequence in (np.array(ids, np.int32) for ids in cutter.sequences(documents)):
                if not (sequence[1:] >= 0).any():
                    cutter.notes["tokens dropped in sequences with nothing to predict"] += len(sequence)
                    continue
                total, count = total + len(sequence), count + 1
                self.largest_id = max(self.largest_id, int(sequence.max()), int(~sequence.min()))
                for file, content in ((tokens, sequence.tobytes()), (ends, np.int64(total).tobytes())):
                    file.write(content)
                    digest.update(content)
                advance(len(sequence))
                if max_tokens is not None and total >= max_tokens:
                    self.is_partial = True
                    break
        self.rows, self.digest = range(count), digest.hexdigest()

    def _scored_in(self, index: int) -> int:
        return int((self[index]["labels"][1:] != IGNORED).sum())

    def _offset(self, row: int) -> int:
        return int(np.fromfile(self.folder / "ends", np.int64, 1, offset=8 * (row - 1))[0]) if row else 0


def collate(rows: list[Batch]) -> Batch:
    """Pad on the right. Without padding there is no mask, which keeps SDPA on its causal kernel."""

    def padded(tensors: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    ids = [row["input_ids"] for row in rows]
    batch = {"input_ids": padded(ids, 0), "labels": padded([row["labels"] for row in rows], IGNORED)}
    mask = padded([torch.ones_like(row) for row in ids], 0)
    return batch if mask.all() else {**batch, "attention_mask": mask}
