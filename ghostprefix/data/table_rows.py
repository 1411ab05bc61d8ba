"""Stream rows from CSV and TSV. The header is the first line that names columns we can use."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ..errors import InputError
from .files import MAX_RECORD, TextFile, format_of, too_long

_TITLE_LINES = 20


def table_rows(
    file: TextFile, is_header: Callable[[list[str]], bool], notes: Counter[str]
) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    titles, delimiter = _find_header(file, is_header)
    file.rewind()
    *above, header_line = islice(file.lines(), titles + 1)
    notes["lines above a header skipped"] += sum(bool(line.strip(",;\t \n")) for line in above)
    # Tab-separated files often hold quotation marks as plain text.
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and not _quotes_cells(file, titles) else csv.QUOTE_MINIMAL
    file.rewind()
    reader = csv.reader(
        islice(file.lines(), titles, None),
        delimiter=delimiter,
        quoting=quoting,
        strict=True,
        skipinitialspace=f"{delimiter} " in header_line,
    )
    header = next(reader)
    while True:
        place = file.place(file.line)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            raise InputError(f"{place}: a quotation mark is not closed, or not doubled inside a cell.") from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            notes["empty rows skipped"] += 1
        elif cells == header:
            notes["repeated headers skipped"] += 1
        elif len(cells) < len(_trimmed(header)) or len(_trimmed(cells)) > len(_trimmed(header)):
            raise InputError(
                f"{place}: this row has {len(cells)} cells, and the header has {len(_trimmed(header))}. "
                f"Put quotation marks around text that holds {delimiter!r} or a line break."
            )
        else:
            yield place, list(zip(header, cells, strict=False))


def _trimmed(cells: list[str]) -> list[str]:
    """Spreadsheets add empty cells on the right."""
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)]


def _find_header(file: TextFile, is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    delimiters = "\t,;|" if format_of(file.path) == ".tsv" else ",;\t|"
    lines = list(islice(file.lines(), _TITLE_LINES))
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if is_header(next(csv.reader([line], delimiter=delimiter), [])):
                return index, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        f"{file.place(1)}: found no header with known columns. The file starts {first[:80]!r}. "
        "Name the column that holds the text with --text-column."
    )


def _quotes_cells(file: TextFile, titles: int) -> bool:
    """Whether the whole file reads as quoted cells."""
    file.rewind()
    try:
        for _ in csv.reader(islice(file.lines(), titles, None), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True
