"""Tables and text for the terminal."""

import os
from collections.abc import Sequence
from typing import Any

import click

BUILT_IN = "Python's reference text"


def is_first_process() -> bool:
    """Under torchrun, one process speaks for all."""
    return os.environ.get("RANK", "0") == "0"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def describe_data(name: str | None, corpus: Any, *, err: bool = True) -> None:
    if not is_first_process():
        return
    summary = corpus.summary()
    extent = " (stopped at the token budget)" if corpus.is_partial else ""
    counts = ", ".join(f"{unit}: {summary[unit]:,}" for unit in ("documents", "tokens", "sequences"))
    click.echo(f"{name or BUILT_IN}, read as {'; '.join(summary['read_as'])}\n  {counts}{extent}", err=err)
    for note, count in summary["notes"].items():
        click.echo(f"  {note}: {count:,}", err=err)
