"""Format text, numbers and tables for a terminal or for Markdown."""

import math
from collections.abc import Sequence

from tabulate import tabulate

Rows = Sequence[Sequence[str]]


def printable(text: str, keep: str = "\n\t\u200d\xa0") -> str:
    """Escape control characters, so that text from a model or a file cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}" if abs(value) >= 1 else f"{value:.3f}"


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
