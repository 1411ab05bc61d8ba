"""Stream rows from JSON Lines or a JSON array, whichever the file turns out to hold."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from .files import MAX_RECORD, TextFile, too_long

MAX_DEPTH = 32
_CHUNK = 2**16
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks


def json_rows(file: TextFile) -> Iterator[tuple[str, Any]]:
    stream = _Stream(file)
    while start := stream.peek():
        if start != "[":
            yield stream.value()
            continue
        stream.advance(1)
        while stream.peek() != "]":
            yield stream.value()
            if stream.peek() == ",":
                stream.advance(1)
            elif stream.peek() != "]":
                raise InputError(f"{file.place(stream.line)}: not valid JSON: expected ',' or ']'.")
        stream.advance(1)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
    return fields


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return False
    return True


class _Stream:
    def __init__(self, file: TextFile) -> None:
        self.file, self.buffer, self.at, self.line = file, "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def advance(self, count: int) -> None:
        self.line += self.buffer.count("\n", self.at, self.at + count)
        self.at += count

    def peek(self) -> str:
        """Return the next character that is not space, or "" at the end."""
        while True:
            space: Any = _SPACE.match(self.buffer, self.at)
            self.advance(space.end() - self.at)
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def value(self) -> tuple[str, Any]:
        place = self.file.place(self.line)
        too_deep = f"{place}: this record is nested over the limit of {MAX_DEPTH} levels."
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.at)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self.buffer) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and len(self.buffer) - self.at > MAX_RECORD:
                    raise too_long(place) from None
                if not (may_go_on and self._read_more()):
                    line = self.line + self.buffer.count("\n", self.at, error.pos)
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise InputError(f"{self.file.place(line)}: not valid JSON: {cause}.") from None
            except RecursionError:
                raise InputError(too_deep) from None
            except ValueError as error:
                raise InputError(f"{place}: {error}.") from None
        if end - self.at > MAX_RECORD:
            raise too_long(place)
        if _is_too_deep(value):
            raise InputError(too_deep)
        self.advance(end - self.at)
        return place, value

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.buffer) - self.at))
        if more:
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)
