"""Stream rows from JSON, Parquet, a `save_to_disk` folder or the hub."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import InputError, blaming, imported
from ..options import Json
from .files import MAX_RECORD, TextFile, too_long

Placed = Iterator[tuple[str, Any]]  # rows, each after the place that an error would name
MAX_DEPTH = 32
_CHUNK = 2**16
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks


def numbered(name: object, rows: Iterable[Any]) -> Placed:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def without_filler(value: Any, is_row: bool = True) -> Any:
    """Remove the nulls from a row's nested objects. A column gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_filler(item, False) for key, item in value.items() if is_row or item is not None}
    return [without_filler(item, False) for item in value] if isinstance(value, list) else value


def parquet_rows(path: Path) -> Placed:
    parquet = imported("pyarrow.parquet", "train", "Parquet")

    with blaming(f"cannot read {path}"):
        file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(64, use_threads=False))
        yield from numbered(path, map(without_filler, rows))


def is_saved_dataset(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return is_one_split or (folder / "dataset_dict.json").is_file()


def saved_rows(folder: Path, notes: Counter[str]) -> Placed:
    datasets = imported("datasets", "train", "a saved data set")

    with blaming(f"cannot read {folder}"):
        rows = datasets.load_from_disk(str(folder))
    if isinstance(rows, datasets.DatasetDict):
        if "train" not in rows:
            raise InputError(f"{folder} has no train split. Name the folder of one of {list(rows)}.")
        notes["splits other than train skipped"] += len(rows) - 1
        rows = rows["train"]
    return numbered(folder, map(without_filler, rows.with_format(None)))


def hub_rows(name: str, subset: str | None, split: str | None) -> Placed:
    datasets = imported("datasets", "train", "a hub data set")

    with blaming(f"there is no file {name!r}, and reading it as a hub data set (NAME[:SUBSET[:SPLIT]]) failed"):
        rows = datasets.load_dataset(name, subset or None, split=split or "train", streaming=True)
        yield from numbered(name, map(without_filler, rows))


def json_rows(file: TextFile) -> Placed:
    """Yield the rows of JSON Lines or of a JSON array, whichever the file turns out to hold."""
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    fields: Json = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
    return fields


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)


class _Stream:
    """Feeds a file to Python's own JSON decoder. Streaming parsers refuse the NaN that Python writes."""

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
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.at)
                if _depth(value) > MAX_DEPTH:
                    raise RecursionError
                break
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self.buffer) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and len(self.buffer) - self.at > MAX_RECORD:
                    raise too_long(place) from None
                if not (may_go_on and self._read_more()):
                    self.advance(error.pos - self.at)
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise InputError(f"{self.file.place(self.line)}: not valid JSON: {cause}.") from None
            except RecursionError:
                raise InputError(f"{place}: this record is nested over the limit of {MAX_DEPTH} levels.") from None
            except ValueError as error:
                raise InputError(f"{place}: {error}.") from None
        if end - self.at > MAX_RECORD:
            raise too_long(place)
        self.advance(end - self.at)
        return place, value

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.buffer) - self.at))
        if more:
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)
