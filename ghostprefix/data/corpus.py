"""Tokenized sequences in a temporary file, so that memory does not grow with the data."""

import copy
import hashlib
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..defaults import HELD_OUT_SHARE
from ..errors import InputError
from ..output.files import write_error
from .documents import Document, Text
from .encoding import Encoder
from .reader import Reader

IGNORED = -100  # transformers' label for a token without a loss
Batch = dict[str, Tensor]


class Corpus:
    """Sequences of at most `seq_len` tokens. Texts are joined and cut; each dialogue starts a sequence."""

    def __init__(self, documents: Reader, tokenizer: Any, seq_len: int, *, max_tokens: int | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ghostprefix-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        try:
            with open(self.folder / "tokens", "wb") as tokens, open(self.folder / "ends", "wb") as ends:
                writer = _Writer(tokens, ends, seq_len, max_tokens)
                writer.write_all(documents, Encoder(tokenizer))
        except OSError as error:  # the reader reports its own
            raise write_error(self.folder, error) from error
        self.name = documents.source or "Python's reference text"
        self.rows = range(writer.sequences)
        self.layouts, self.digest, self.largest_id = (writer.layouts, writer.hash.hexdigest(), writer.largest_id)
        self.notes = writer.notes + documents.notes
        self.is_partial = writer.is_full  # stopped at `max_tokens`
        self._owner: Corpus | None = None

    @classmethod
    def read(
        cls,
        source: str | PathLike[str] | None,
        tokenizer: Any,
        seq_len: int,
        *,
        text_column: str | None = None,
        max_tokens: int | None = None,
    ) -> "Corpus":
        corpus = cls(Reader(source, text_column), tokenizer, seq_len, max_tokens=max_tokens)
        if not corpus:
            left_out = "".join(f"; {note}: {count:,}" for note, count in corpus.notes.items())
            raise InputError(f"{source} holds no text to use{left_out}.")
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

    def split(self, max_tokens: int, share: float = HELD_OUT_SHARE) -> tuple["Corpus", "Corpus"]:
        """Hold out the end, and not random sequences, whose neighbours would be trained on."""
        if len(self) < 2:
            raise InputError("the data fills one sequence, so none can be held out. Add data, or lower --seq-len.")
        count = max(1, int(len(self) * min(share, max_tokens / self.tokens)))
        return self.part(None, -count), self.part(-count, None)

    def require_vocabulary(self, size: int) -> None:
        if self.largest_id >= size:
            raise InputError(f"the tokenizer gave id {self.largest_id}, and the model has {size} tokens.")

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield collate([self[index] for index in range(start, min(start + size, len(self)))])

    def summary(self) -> dict[str, Any]:
        return {
            "documents": self.layouts.total(),
            "tokens": self.tokens,
            "sequences": len(self),
            "read_as": dict(self.layouts),
            "notes": dict(self.notes),
        }

    def describe(self) -> str:
        summary = self.summary()
        counts = ", ".join(f"{unit}: {summary[unit]:,}" for unit in ("documents", "tokens", "sequences"))
        lines = [
            f"{self.name}, read as {'; '.join(self.layouts)}",
            counts + self.is_partial * " (stopped at the budget)",
        ]
        return "\n  ".join([*lines, *(f"{note}: {count:,}" for note, count in self.notes.items())])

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


class _Writer:
    def __init__(self, tokens: BinaryIO, ends: BinaryIO, seq_len: int, max_tokens: int | None) -> None:
        self.files, self.seq_len, self.max_tokens = (tokens, ends), seq_len, max_tokens
        self.tokens = self.sequences = self.largest_id = 0
        self.layouts: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self.hash = hashlib.sha256()

    @property
    def is_full(self) -> bool:
        return self.max_tokens is not None and self.tokens >= self.max_tokens

    def write_all(self, documents: Iterable[Document], encoder: Encoder) -> None:
        pending: list[int] = []
        with tqdm(desc="read", unit=" tokens", unit_scale=True, leave=False, delay=2, disable=None) as bar:
            for document in documents:
                self.layouts[document.columns] += 1
                if isinstance(document, Text):
                    for ids in encoder.text(document):
                        pending += ids
                        whole = len(pending) - len(pending) % self.seq_len
                        self._write(pending[:whole])
                        del pending[:whole]
                        bar.update(len(ids))
                        if self.is_full:
                            break
                else:
                    ids = encoder.dialogue(document)
                    self.notes["dialogues longer than a sequence, split"] += len(ids) > self.seq_len
                    self._write(ids)
                    bar.update(len(ids))
                if self.is_full:
                    return
        self._write(pending)

    def _write(self, ids: list[int]) -> None:
        for start in range(0, len(ids), self.seq_len):
            if self.is_full:
                return
            sequence = np.array(ids[start : start + self.seq_len], np.int32)
            if not (sequence[1:] >= 0).any():
                self.notes["tokens dropped in sequences with nothing to predict"] += len(sequence)
                continue
            self.tokens += len(sequence)
            self.sequences += 1
            self.largest_id = max(self.largest_id, int(sequence.max()), int(~sequence.min()))
            for file, content in zip(self.files, (sequence.tobytes(), np.int64(self.tokens).tobytes()), strict=True):
                file.write(content)
                self.hash.update(content)
