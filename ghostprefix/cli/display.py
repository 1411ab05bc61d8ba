"""Tables and text for the terminal."""

import os
from collections.abc import Sequence
from typing import Any

import click


def is_first_process() -> bool:
    """Under torchrun, one process speaks for all."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Text from a model or a file must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t\u200d\xa0" else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def describe_data(name: str, corpus: Any, *, err: bool = True) -> None:
    if not is_first_process():
        return
    summary = corpus.summary()
    extent = " (stopped at the token budget)" if corpus.is_partial else ""
    counts = ", ".join(f"{unit}: {summary[unit]:,}" for unit in ("documents", "tokens", "sequences"))
    click.echo(f"{name}, read as {'; '.join(summary['read_as'])}\n  {counts}{extent}", err=err)
    for note, count in summary["notes"].items():
        click.echo(f"  {note}: {count:,}", err=err)
