"""Options that commands share."""

import json
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]

n = click.option("--n", type=click.IntRange(min=1), help="Ghosts, for softmax_n.  [default: as saved, or 1]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
allow_untested = click.option(
    "--allow-untested", is_flag=True, help="Accept an untested model type. Run `verify` on it first."
)


def loading(command: Command) -> Command:
    """The arguments of `models.Loader`."""
    for option in (
        click.option("--trust-remote-code", is_flag=True, help="Run Python code that comes with the model."),
        click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU if there is one]"),
        click.option(
            "--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default="auto"
        ),
        click.option("--revision", help="A branch, tag or commit on the hub."),
    ):
        command = option(command)
    return command


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))
