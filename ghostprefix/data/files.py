"""Open text as people save it: any Unicode encoding, any line ending, compressed or not."""

import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, blaming, imported

MAX_RECORD = 4_000_000  # characters
_ADVICE = "Save the file as UTF-8, or name its encoding, such as --encoding cp1252 for a file from Excel."
# Bytes that are not UTF-8 are decoded to surrogates, so that the error can name their line.
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")


class BinaryFileError(InputError):
    """A file is not text. A folder's reader skips and counts such files."""


def too_long(place: str) -> InputError:
    return InputError(f"{place}: this record is over the limit of {MAX_RECORD:,} characters. Split it.")


def format_of(path: Path) -> str:
    return Path(path.stem if path.suffix.lower() in (".gz", ".zst") else path.name).suffix.lower()


class TextFile:
    """A text file that is being read. It counts lines, and refuses what is not text."""

    def __init__(self, path: Path, stream: io.TextIOWrapper) -> None:
        self.path, self.stream = path, stream
        self.line = 1  # of the next character

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def read(self, size: int) -> str:
        with blaming(f"cannot read {self.path}"):  # a plain text's pieces are read outside `open_text`
            return self._checked(self.stream.read(size))

    def lines(self) -> Iterator[str]:
        while line := self.stream.readline(MAX_RECORD + 1):
            if len(line) > MAX_RECORD:
                raise too_long(self.place(self.line))
            yield self._checked(line)

    def rewind(self) -> None:
        self.stream.seek(0)
        self.line = 1

    def _checked(self, text: str) -> str:
        if bad := _NOT_TEXT.search(text):
            place = self.place(self.line + text.count("\n", 0, bad.start()))
            encoding = self.stream.encoding.upper().removesuffix("-SIG")
            raise InputError(f"{place}: byte {ord(bad[0]) & 0xFF:#04x} is not {encoding} text. {_ADVICE}")
        self.line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextFile]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if path.suffix.lower() == ".zst":
        opener = imported("pyzstd", "train", "a .zst file").open
    with blaming(f"cannot read {path}"), opener(path, "rb") as raw:
        start = raw.read(4096)
        encoding = encoding or json.detect_encoding(start)
        if _is_binary(start, encoding):
            raise BinaryFileError(f"{path} is not text, or needs --encoding. Give text, JSON, a table or Parquet.")
        raw.seek(0)
        stream = io.TextIOWrapper(raw, "utf-8-sig" if encoding == "utf-8" else encoding, errors="surrogateescape")
        yield TextFile(path, stream)


def _is_binary(start: bytes, encoding: str) -> bool:
    """Return whether a file's start holds zero bytes that are not halves of wide characters.

    A stray one gets an error with its line.
    """
    characters = start.decode(encoding, "ignore").replace("\0", "")
    return start.count(0) > 1 and len(start.decode(encoding, "replace")) - len(characters) > 1


def pieces(read: Callable[[int], str], size: int) -> Iterator[str]:
    """Yield a text in pieces. Each ends before a word where there is one, because tokenizers cut there too."""
    rest = read(size)
    while more := read(size):
        boundary = re.search(r"(?<=\w) (?=\w)", more) or re.search(r"(?<=\w)\n", more)
        cut = boundary.start() if boundary else 0
        yield rest + more[:cut]
        rest = more[cut:]
    yield rest
