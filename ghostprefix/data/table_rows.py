"""Stream rows from CSV, TSV and Excel. The header is the first line that names columns we can use."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line, require_extra
from .fields import is_empty
from .files import MAX_RECORD, TextFile, format_of, too_long
from .options import DataOptions

_TITLE_LINES = 20
_NAME_IT = "Name the column that holds the text with --text-column."
Cells = Iterator[tuple[str, list[Any]]]  # a place, and its row


@dataclass
class Tables:
    is_header: Callable[[list[str]], bool]
    options: DataOptions
    notes: Counter[str]

    def text_rows(self, file: TextFile) -> Iterator[tuple[str, Any]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
        lines = list(islice(file.lines(), _TITLE_LINES))
        delimiters = "\t,;|" if format_of(file.path) == ".tsv" else ",;\t|"
        tables = {mark: [next(csv.reader([line], delimiter=mark), []) for line in lines] for mark in delimiters}
        found = ((i, mark) for i in range(len(lines)) for mark in delimiters if self.is_header(tables[mark][i]))
        titles, delimiter = next(found, (0, ""))
        if not delimiter:
            first = next((line.strip() for line in lines if line.strip()), "")
            raise InputError(
                f"{file.place(1)}: found no header with known columns. The file starts {first[:80]!r}. {_NAME_IT}"
            )
        self._skip_titles(file.place(titles + 1), tables[delimiter][: titles + 1])
        is_spaced = f"{delimiter} " in lines[titles]
        cells = self._cells(file, titles, delimiter, is_spaced)
        return self._under_header(cells, f" that holds {delimiter!r} or a line break")

    def workbook_rows(self, path: Path) -> Iterator[tuple[str, Any]]:
        require_extra("openpyxl", "train", "an .xlsx file")
        import openpyxl

        try:
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        except Exception as error:  # from zipfile, XML parsers and openpyxl itself
            raise InputError(f"cannot read {path}: {first_line(error)}") from error
        with closing(workbook):
            starts = []
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # which some programs state wrongly
                rows = (
                    (f"{path}, sheet {sheet.title}, row {i}", [*map(_value, r)]) for i, r in enumerate(sheet.rows, 1)
                )
                top = list(islice(rows, _TITLE_LINES))
                names = [[str(value) for value in cells] for _, cells in top]
                if (titles := next((i for i, cells in enumerate(names) if self.is_header(cells)), None)) is None:
                    starts += [cells for cells in names if any(cells)][:1] or [[]]
                    self.notes["sheets without known columns skipped"] += bool(starts[-1])
                    continue
                self._skip_titles(top[titles][0], names[: titles + 1])
                width = len(names[titles])
                body = chain(top[titles + 1 :], rows)
                padded = ((place, cells + [""] * (width - len(cells))) for place, cells in body)
                yield from self._under_header(chain([("", names[titles])], padded), "")
        if len(starts) == len(workbook.worksheets):
            raise InputError(f"{path}: found no header with known columns. It starts {starts[0][:20]}. {_NAME_IT}")

    def _skip_titles(self, place: str, rows: list[list[str]]) -> None:
        """Count the title lines above a header, which is the last of `rows`.

        Raises if that may be a row of a table that began above it.
        """
        widths = [sum(not is_empty(cell) for cell in cells) for cells in rows]
        top = len(rows) - 1
        while top and widths[top - 1] >= widths[-1]:
            top -= 1
        if top < len(rows) - 1 and self.options.text_column is None and not self.options.as_format_1:
            raise InputError(
                f"{place}: this may be the header, or a row under the columns {rows[top][:20]}. If it is the header, "
                f"put an empty line above it. {_NAME_IT}"
            )
        self.notes["lines above a header skipped"] += sum(map(bool, widths[:-1]))

    def _cells(self, file: TextFile, titles: int, delimiter: str, is_spaced: bool) -> Cells:
        quoting: Any = csv.QUOTE_MINIMAL
        # Tab-separated files often hold quotation marks as plain text.
        if delimiter == "\t" and (line := _first_bad_quote(file, titles)):
            quoting = csv.QUOTE_NONE
            self.notes[f"files whose quotation marks are read as text, because of {file.place(line)}"] += 1
        file.rewind()
        record: list[str] = []
        lines = _recorded(islice(file.lines(), titles, None), record)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=is_spaced)
        doubt = None
        while True:
            place = file.place(max(file.line, titles + 1))
            record.clear()
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_long(place) from None
                raise InputError(f"{place}: a quotation mark is not closed, or not doubled inside a cell.") from None
            if cells is None:
                return
            if _reads_two_ways(record, cells, delimiter):
                doubt = doubt or f"rows whose quotation marks may be text, and are read as quoting, from {place}"
                self.notes[doubt] += 1
            yield place, cells

    def _under_header(self, rows: Cells, what_needs_quotes: str) -> Iterator[tuple[str, Any]]:
        _, header = next(rows)
        width = len(_trimmed(header))
        for place, cells in rows:
            if all(map(is_empty, cells)):
                self.notes["empty rows skipped"] += 1
            elif cells == header:
                self.notes["repeated headers skipped"] += 1
            elif len(cells) < width or len(_trimmed(cells)) > width:
                advice = f" Put quotation marks around text{what_needs_quotes}." if what_needs_quotes else ""
                raise InputError(f"{place}: this row has {len(cells)} cells, and the header has {width}.{advice}")
            else:
                yield place, list(zip(header, cells, strict=False))


def _recorded(lines: Iterator[str], record: list[str]) -> Iterator[str]:
    for line in lines:
        record.append(line)
        yield line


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


def _reads_two_ways(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Return whether each line would be a whole row too, if its quotation marks were text."""
    unquoted = [line.rstrip("\n").split(delimiter) for line in lines]
    is_doubtful = '"' in lines[0] and unquoted != [cells] if delimiter == "\t" else len(lines) > 1 and len(cells) > 1
    return is_doubtful and all(len(row) == len(cells) for row in unquoted)


def _first_bad_quote(file: TextFile, titles: int) -> int | None:
    """Return the line at which the file stops reading as quoted cells, if it does."""
    file.rewind()
    line = titles + 1
    try:
        for _ in csv.reader(islice(file.lines(), titles, None), delimiter="\t", strict=True):
            line = file.line
    except csv.Error:
        return line
    return None
