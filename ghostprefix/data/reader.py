"""Stream the documents in a file, a folder or a hub data set."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from pydoc_data.topics import topics

from ..errors import InputError, blaming
from ..options import Data, Reading
from ..output.files import is_output
from .documents import Document, Rows, Text
from .files import BinaryFileError, format_of, open_text, pieces
from .rows import Placed, hub_rows, is_saved_dataset, json_rows, numbered, parquet_rows, saved_rows, without_filler
from .tables import Tables

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?")
_PIECE = 2**14  # characters


class Reader:
    """Iterates over the documents in a source, or without one, in the text that comes with Python.

    `notes` counts all that was left out, and `unused` the columns that were passed over.
    """

    def __init__(self, source: Data, reading: Reading | None = None) -> None:
        if not isinstance(source, PathLike | Iterable | None) or isinstance(source, Mapping | bytes):
            raise InputError(f"data must be a path, a hub data set's name or rows, not a {type(source).__name__}.")
        self.source = fspath(source) if isinstance(source, PathLike) else source
        self.name = self.source if isinstance(self.source, str) else "the rows" if source else "Python's reference text"
        reading = reading or Reading()
        with blaming(f"--encoding {reading.encoding} is not known. Excel's is often cp1252", LookupError):
            self.encoding = reading.encoding and codecs.lookup(reading.encoding).name
            "".encode(self.encoding or "utf-8")  # which refuses a codec that is not for text
        self.notes: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()
        self._rows = Rows(reading.text_column, self.notes, self.unused)
        self._tables = Tables(self._rows)

    def __iter__(self) -> Iterator[Document]:
        if self.source is None:
            # Topics repeat one another's paragraphs, which would leak into held-out text.
            paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
            return iter([Text("pydoc_data", "plain text", (f"{part}\n\n" for part in paragraphs))])
        if not isinstance(self.source, str):
            rows = map(without_filler, self.source) if hasattr(self.source, "features") else self.source
            return self.documents(numbered("the data", rows))
        path = Path(self.source)
        hub = _HUB_NAME.fullmatch(self.source)
        if path.is_dir() and self.source:
            return self._folder(path)
        if path.is_file():
            return self.file(path)
        if hub and format_of(path) not in (*_JSON, *_TABLES, ".txt", ".md", ".parquet", ".xlsx"):
            return self.documents(hub_rows(*hub.groups()))
        raise InputError(f"there is no file or folder {self.source!r}, and that is not a hub data set's name.")

    def _folder(self, folder: Path) -> Iterator[Document]:
        if is_saved_dataset(folder):
            yield from self.documents(saved_rows(folder, self.notes))
            return
        with blaming(f"cannot read {folder}", OSError):
            paths = sorted(folder.iterdir())
        for path in paths:
            if path.name.startswith((".", "~$")) or (path.is_symlink() and not path.is_file()):  # "~$" is Excel's lock
                self.notes["hidden files and linked folders skipped"] += 1
            elif path.is_dir() and is_output(path):
                self.notes["folders of models and runs skipped"] += 1
            else:
                try:
                    yield from self._folder(path) if path.is_dir() else self.file(path)
                except BinaryFileError:
                    self.notes["binary files skipped"] += 1

    def file(self, path: Path) -> Iterator[Document]:
        kind = format_of(path)
        if kind == ".pdf":  # which may hold no zero byte
            raise BinaryFileError(f"{path} is not text. Extract its text first.")
        if kind == ".parquet":
            yield from self.documents(parquet_rows(path))
            return
        if kind == ".xlsx":
            yield from self.documents(self._tables.workbook_rows(path))
            return
        with open_text(path, self.encoding) as file:
            if kind in _JSON:
                yield from self.documents(json_rows(file))
            elif kind in _TABLES:
                yield from self.documents(self._tables.text_rows(file))
            else:
                rest = pieces(file.read, _PIECE)
                first = next(rest)
                if first.strip() or len(first) >= _PIECE // 2:
                    yield Text(str(path), "plain text", chain([first], rest))
                else:
                    self.notes["empty files skipped"] += 1

    def documents(self, rows: Placed) -> Iterator[Document]:
        for place, row in rows:
            yield from self._rows.documents(place, row)
