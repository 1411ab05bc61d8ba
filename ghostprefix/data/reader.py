"""Stream the documents in a file, a folder or a hub data set."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from ..errors import InputError, first_line, require_extra
from ..output.folders import is_output
from .documents import Document, Text, documents_in, layouts_in
from .files import BinaryFileError, TextFile, format_of, open_text
from .json_rows import json_rows
from .table_rows import table_rows

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?")
_PIECE = 2**14  # characters


class Reader:
    """Without a source, it reads the text that comes with Python. `notes` counts all that was left out."""

    def __init__(self, source: str | PathLike[str] | None, text_column: str | None = None) -> None:
        if not isinstance(source, str | PathLike | None):
            raise InputError(f"data must be a file, a folder or a hub data set's name, not a {type(source).__name__}.")
        self.source, self.text_column = None if source is None else fspath(source), text_column
        self.notes: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Document]:
        if self.source is None:
            # Topics repeat one another's paragraphs, which would leak into held-out text.
            paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
            return iter([Text("pydoc_data", "plain text", (f"{part}\n\n" for part in paragraphs))])
        path = Path(self.source)
        hub = _HUB_NAME.fullmatch(self.source)
        if path.is_dir() and self.source:
            return self._folder(path)
        if path.is_file():
            return self._file(path)
        if hub and format_of(path) not in (*_JSON, *_TABLES, ".txt", ".md", ".parquet"):
            return self._documents(_hub_rows(*hub.groups()))
        raise InputError(f"there is no file or folder {self.source!r}, and that is not a hub data set's name.")

    def _folder(self, folder: Path) -> Iterator[Document]:
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or (path.is_symlink() and not path.is_file()):
                self.notes["hidden files and linked folders skipped"] += 1
                continue
            if path.is_dir() and is_output(path):
                self.notes["folders of models and runs skipped"] += 1
                continue
            try:
                yield from self._folder(path) if path.is_dir() else self._file(path)
            except BinaryFileError:
                self.notes["binary files skipped"] += 1

    def _file(self, path: Path) -> Iterator[Document]:
        kind = format_of(path)
        if kind == ".parquet":
            yield from self._documents(_parquet_rows(path))
            return
        with open_text(path) as file:
            if kind in _JSON:
                yield from self._documents(json_rows(file))
            elif kind in _TABLES:
                rows = table_rows(file, lambda names: bool(layouts_in(names, self.text_column)), self.notes)
                yield from self._documents(rows)
            else:
                pieces = _pieces(file)
                first = next(pieces, "")
                if first.strip() or len(first) >= _PIECE // 2:
                    yield Text(str(path), "plain text", chain([first], pieces))
                else:
                    self.notes["empty files skipped"] += 1

    def _documents(self, rows: Iterator[tuple[str, Any]]) -> Iterator[Document]:
        for place, row in rows:
            for document in documents_in(place, row, self.text_column):
                if document is None:
                    self.notes["empty rows skipped"] += 1
                else:
                    yield document


def _pieces(file: TextFile) -> Iterator[str]:
    """Cut before a word where there is one, because tokenizers cut there too."""
    rest = file.read(_PIECE)
    while more := file.read(_PIECE):
        boundary = re.search(r"(?<=\w) (?=\w)", more) or re.search(r"(?<=\w)\n", more)
        cut = boundary.start() if boundary else 0
        yield rest + more[:cut]
        rest = more[cut:]
    yield rest


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    require_extra("pyarrow", "train", "Parquet")
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(64, use_threads=False))
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def _hub_rows(name: str, subset: str | None, split: str | None) -> Iterator[tuple[str, Any]]:
    require_extra("datasets", "train", "a hub data set")
    import datasets

    try:
        rows = datasets.load_dataset(name, subset or None, split=split or "train", streaming=True)
        for number, row in enumerate(rows, 1):
            yield f"{name}, row {number}", row
    except Exception as error:  # from many libraries, each with exception types of its own
        raise InputError(
            f"there is no file {name!r}, and reading it as a hub data set (NAME[:SUBSET[:SPLIT]]) failed: "
            f"{first_line(error)}"
        ) from error
