"""Stream the documents in a file, a folder or a hub data set."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from ..errors import InputError
from ..output.folders import is_output
from . import columnar
from .documents import Document, Rows, Text
from .files import BinaryFileError, TextFile, format_of, open_text
from .json_rows import json_rows
from .options import DataOptions
from .table_rows import Tables

Data = str | PathLike[str] | Iterable[Any] | None
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_NO_TEXT = (".pdf",)  # though it may hold no zero byte
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?")
_PIECE = 2**14  # characters


class Reader:
    """Iterates over the documents in a source, or without one, in the text that comes with Python.

    `notes` counts all that was left out, and `unused` the columns that were passed over.
    """

    def __init__(self, source: Data, options: DataOptions | None = None) -> None:
        if not isinstance(source, PathLike | Iterable | None) or isinstance(source, Mapping | bytes):
            raise InputError(f"data must be a path, a hub data set's name or rows, not a {type(source).__name__}.")
        self.source = fspath(source) if isinstance(source, PathLike) else source
        self.name = self.source if isinstance(self.source, str) else "the rows" if source else "Python's reference text"
        self.options = options or DataOptions()
        self.notes: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()
        self._rows = Rows(self.options, self.notes, self.unused)
        self._tables = Tables(lambda names: bool(self._rows.layouts_in(names)), self.options, self.notes)

    def __iter__(self) -> Iterator[Document]:
        if self.source is None:
            # Topics repeat one another's paragraphs, which would leak into held-out text.
            paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
            return iter([Text("pydoc_data", "plain text", (f"{part}\n\n" for part in paragraphs))])
        if not isinstance(self.source, str):
            rows = columnar.numbered("the data", self.source)
            return self._columnar(rows) if hasattr(self.source, "features") else self._documents(rows)
        path = Path(self.source)
        hub = _HUB_NAME.fullmatch(self.source)
        if path.is_dir() and self.source:
            return self._folder(path)
        if path.is_file():
            return self._file(path)
        if hub and format_of(path) not in (*_JSON, *_TABLES, ".txt", ".md", ".parquet", ".xlsx"):
            return self._columnar(columnar.hub_rows(*hub.groups()))
        raise InputError(f"there is no file or folder {self.source!r}, and that is not a hub data set's name.")

    def _folder(self, folder: Path) -> Iterator[Document]:
        if columnar.is_saved_dataset(folder):
            yield from self._columnar(columnar.saved_rows(folder, self.notes))
            return
        for path in sorted(folder.iterdir()):
            if path.name.startswith((".", "~$")) or (path.is_symlink() and not path.is_file()):  # "~$" is Excel's lock
                self.notes["hidden files and linked folders skipped"] += 1
            elif path.is_dir() and is_output(path):
                self.notes["folders of models and runs skipped"] += 1
            elif self.options.as_format_1 and path.suffix.lower() in (".xlsx", ".zst"):
                self.notes["binary files skipped"] += 1
            else:
                try:
                    yield from self._folder(path) if path.is_dir() else self._file(path)
                except BinaryFileError:
                    self.notes["binary files skipped"] += 1

    def _file(self, path: Path) -> Iterator[Document]:
        kind = format_of(path)
        if kind in _NO_TEXT and not self.options.as_format_1:
            raise BinaryFileError(f"{path} is not text. Extract its text first.")
        if kind == ".parquet":
            yield from self._columnar(columnar.parquet_rows(path))
            return
        if kind == ".xlsx":
            yield from self._documents(self._tables.workbook_rows(path))
            return
        with open_text(path, self.options.encoding) as file:
            if kind in _JSON:
                yield from self._documents(json_rows(file))
            elif kind in _TABLES:
                yield from self._documents(self._tables.text_rows(file))
            else:
                pieces = _pieces(file)
                first = next(pieces, "")
                if first.strip() or len(first) >= _PIECE // 2:
                    yield Text(str(path), "plain text", chain([first], pieces))
                else:
                    self.notes["empty files skipped"] += 1

    def _columnar(self, rows: Iterator[tuple[str, Any]]) -> Iterator[Document]:
        as_written = ((place, columnar.without_filler(row)) for place, row in rows)
        return self._documents(rows if self.options.as_format_1 else as_written)

    def _documents(self, rows: Iterator[tuple[str, Any]]) -> Iterator[Document]:
        for place, row in rows:
            yield from self._rows.documents(place, row)


def _pieces(file: TextFile) -> Iterator[str]:
    """Yield a text file in pieces. Each ends before a word where there is one, because tokenizers cut there too."""
    rest = file.read(_PIECE)
    while more := file.read(_PIECE):
        boundary = re.search(r"(?<=\w) (?=\w)", more) or re.search(r"(?<=\w)\n", more)
        cut = boundary.start() if boundary else 0
        yield rest + more[:cut]
        rest = more[cut:]
    yield rest
