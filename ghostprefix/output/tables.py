"""Tables of text, for the terminal and for Markdown."""

from collections.abc import Sequence

from tabulate import tabulate

Rows = Sequence[Sequence[str]]


def table(rows: Rows, align: str = "l") -> str:
    """Return rows as aligned plain text.

    `align` has an "l" or an "r" for each column. Those that it leaves out are aligned right.
    """
    sides = _sides(rows, align)
    return tabulate(rows, tablefmt="plain", colalign=sides, disable_numparse=True, preserve_whitespace=True)


def markdown_table(rows: Rows, align: str = "l") -> str:
    return tabulate(rows, "firstrow", "pipe", colalign=_sides(rows, align), disable_numparse=True)


def _sides(rows: Rows, align: str) -> list[str]:
    return ["left" if side == "l" else "right" for side in align.ljust(len(rows[0]), "r")]
