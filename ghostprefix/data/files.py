"""Open text as people save it: any Unicode encoding, any line ending, compressed or not."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line

MAX_RECORD = 4_000_000  # characters
# Bytes that are not UTF-8 are decoded to surrogates, so that the error can name their line.
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")


class BinaryFileError(InputError):
    """A folder's reader skips and counts these."""


def too_long(place: str) -> InputError:
    return InputError(f"{place}: this record is over the limit of {MAX_RECORD:,} characters. Split it.")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class TextFile:
    """Counts lines, and refuses what is not text."""

    def __init__(self, path: Path, stream: io.TextIOWrapper) -> None:
        self.path, self.stream = path, stream
        self.line = 1  # of the next character

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def read(self, size: int) -> str:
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
            raise InputError(f"{place}: byte {ord(bad[0]) & 0xFF:#04x} is not UTF-8 text. Save the file as UTF-8.")
        self.line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            encoding = json.detect_encoding(start := raw.read(4096))
            if _is_binary(start, encoding):
                raise BinaryFileError(f"{path} is not text. Give text, JSON, JSON Lines, CSV, TSV or Parquet.")
            raw.seek(0)
            yield TextFile(path, io.TextIOWrapper(raw, encoding, errors="surrogateescape"))
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def _is_binary(start: bytes, encoding: str) -> bool:
    """It holds zero bytes, and they are not halves of wide characters. A stray one gets an error with its line."""
    characters = start.decode(encoding, "ignore").replace("\0", "")
    return start.count(0) > 1 and len(start.decode(encoding, "replace")) - len(characters) > 1
