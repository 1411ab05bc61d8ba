import sys
from typing import Any

import click

from . import options, terminal


@click.command()
@click.argument("model", required=False)
@click.option("--text", help="Check on this text instead of the built-in sentence.")
@options.n
@options.learn_n
@options.loading
@options.as_json
def verify(as_json: bool, **arguments: Any) -> None:
    """Prove that the ghost equals explicit softmax_1.

    MODEL is a hub name or a folder. Without it, small built-in models are checked, offline.
    Exits with 0 for a pass, 1 for a failed or inconclusive check, and 2 for bad input.
    """
    report = options.recipe("verify").verify(progress=True, **arguments)
    terminal.show(report.to_dict(), report, as_json)
    sys.exit(0 if report.passed else 1)
