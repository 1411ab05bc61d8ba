"""Stream rows from CSV, TSV and Excel. The header is the first line that names columns we can use."""

import csv
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import Any

from ..errors import InputError, blaming, imported
from ..options import Json
from .documents import Rows
from .files import MAX_RECORD, TextFile, format_of, too_long
from .messages import is_empty
from .rows import Placed, numbered

_TITLE_LINES = 20
_NAME_IT = "Name the column that holds the text with --text-column."


@dataclass
class Tables:
    rows: Rows  # which knows the columns

    def text_rows(self, file: TextFile) -> Placed:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
        lines = list(islice(file.lines(), _TITLE_LINES))
        delimiters = "\t,;|" if format_of(file.path) == ".tsv" else ",;\t|"
        tops = {mark: [next(csv.reader([line], delimiter=mark), []) for line in lines] for mark in delimiters}
        delimiter = min(delimiters, key=lambda mark: self._header_in(tops[mark]))
        titles = self._header_in(tops[delimiter])
        if titles == len(lines):
            first = "".join(lines).strip().partition("\n")[0]
            raise InputError(
                f"{file.place(1)}: found no header with known columns. The file starts {first[:80]!r}. {_NAME_IT}"
            )
        self._skip_titles(file.place(titles + 1), tops[delimiter][: titles + 1])
        dialect: Json = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in lines[titles]}
        if delimiter == "\t":  # such files often hold quotation marks as plain text
            try:
                deque(_records(file, titles, dialect), maxlen=0)
            except _BadQuote as error:
                self.rows.notes[f"files whose quotation marks are read as text, because of {error.place}"] += 1
                dialect["quoting"] = csv.QUOTE_NONE
        advice = f" Put quotation marks around text that holds {delimiter!r} or a line break."
        return self._under_header(self._noting_doubt(_records(file, titles, dialect), delimiter), advice)

    def workbook_rows(self, path: Path) -> Placed:
        openpyxl, first_rows = imported("openpyxl", "train", "an .xlsx file"), []
        with blaming(f"cannot read {path}"), closing(openpyxl.load_workbook(path, True, data_only=True)) as workbook:
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # which some programs state wrongly
                name = f"{path}, sheet {sheet.title}"
                top = [[str(_value(cell)) for cell in row] for row in islice(sheet.rows, _TITLE_LINES)]
                titles = self._header_in(top)
                if titles == len(top):
                    first_rows.append(next(filter(any, top), []))
                    self.rows.notes["sheets without known columns skipped"] += bool(first_rows[-1])
                    continue
                self._skip_titles(f"{name}, row {titles + 1}", top[: titles + 1])
                padding = [""] * len(top[titles])  # a sheet leaves out the empty cells on the right
                rows = numbered(name, ([*map(_value, row), *padding] for row in sheet.rows))
                yield from self._under_header(islice(rows, titles, None), "")
        if len(first_rows) == len(workbook.worksheets):
            raise InputError(f"{path}: found no header with known columns. It starts {first_rows[0][:20]}. {_NAME_IT}")

    def _header_in(self, top: list[list[str]]) -> int:
        """Return how many rows stand above the header, which is all of them if there is none."""
        return next((index for index, cells in enumerate(top) if self.rows.layouts_in(cells)), len(top))

    def _skip_titles(self, place: str, rows: list[list[str]]) -> None:
        """Count the title lines above a header, which is the last of `rows`.

        Raises if that may be a row of a table that began above it.
        """
        *above, width = (sum(not is_empty(cell) for cell in cells) for cells in rows)
        top = len(above)
        while top and above[top - 1] >= width:
            top -= 1
        if top < len(above) and self.rows.text_column is None:
            raise InputError(
                f"{place}: this may be the header, or a row under the columns {rows[top][:20]}. If it is the header, "
                f"put an empty line above it. {_NAME_IT}"
            )
        self.rows.notes["lines above a header skipped"] += sum(map(bool, above))

    def _noting_doubt(self, records: "Records", delimiter: str) -> Placed:
        """Count the rows whose lines would each be a whole row too, if their quotation marks were text."""
        note = None
        for place, cells, lines in records:
            unquoted = [line.rstrip("\n").split(delimiter) for line in lines]
            differs = '"' in lines[0] and unquoted != [cells] if delimiter == "\t" else min(len(lines), len(cells)) > 1
            if differs and all(len(row) == len(cells) for row in unquoted):
                note = note or f"rows whose quotation marks may be text, and are read as quoting, from {place}"
                self.rows.notes[note] += 1
            yield place, cells

    def _under_header(self, rows: Placed, advice: str) -> Placed:
        header = _trimmed(next(rows)[1])
        for place, cells in rows:
            if all(map(is_empty, cells)):
                self.rows.notes["empty rows skipped"] += 1
            elif _trimmed(cells) == header:
                self.rows.notes["repeated headers skipped"] += 1
            elif not len(_trimmed(cells)) <= len(header) <= len(cells):
                count = len(_trimmed(cells))
                raise InputError(f"{place}: this row has {count} cells, and the header has {len(header)}.{advice}")
            else:
                yield place, list(zip(map(str, header), cells, strict=False))


Records = Iterator[tuple[str, list[str], list[str]]]  # each with its place, its cells and its lines


class _BadQuote(InputError):
    def __init__(self, place: str) -> None:
        super().__init__(f"{place}: a quotation mark is not closed, or not doubled inside a cell.")
        self.place = place


def _records(file: TextFile, titles: int, dialect: Json) -> Records:
    """Read a file from its header on, strictly."""
    file.rewind()
    parsed, raw = tee(islice(file.lines(), titles, None))
    reader, done = csv.reader(parsed, strict=True, **dialect), 0
    try:
        for cells in reader:
            yield file.place(titles + done + 1), cells, list(islice(raw, reader.line_num - done))
            done = reader.line_num
    except csv.Error as error:
        raise (too_long if "field limit" in str(error) else _BadQuote)(file.place(titles + done + 1)) from None


def _value(cell: Any) -> Any:
    """Return a cell's value, with a plain number as text.

    A date or a percentage stays as it is, and is refused where text is wanted.
    """
    if isinstance(cell.value, int | float) and not isinstance(cell.value, bool) and cell.number_format == "General":
        return f"{cell.value:.15g}"
    return "" if cell.value is None else cell.value


def _trimmed(cells: list[Any]) -> list[Any]:
    """Drop the empty cells that spreadsheets add on the right."""
    return cells[: max((index + 1 for index, cell in enumerate(cells) if not is_empty(cell)), default=0)]
