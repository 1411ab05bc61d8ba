"""Options that commands share."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ..storage import to_json

if TYPE_CHECKING:
    from ..checkpoint import Source
    from ..loader import Loader

Command = Callable[..., Any]

n = click.option("--n", type=click.IntRange(min=1), help="Ghosts, for softmax_n.  [default: as saved, or 1]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
seed = click.option("--seed", type=click.IntRange(0, 2**31), default=0)
output_dir = click.option("-o", "--output-dir", metavar="DIR", help="A new or empty folder for the result.")
text_column = click.option("--text-column", metavar="NAME", help="Read this column as plain text.")
ghost = click.option(
    "--ghost/--no-ghost", "use_ghost", default=None, help="Run with or without the ghost.  [default: as saved]"
)
allow_untested = click.option(
    "--allow-untested", is_flag=True, help="Accept an untested model type. Run `verify` on it first."
)


def loading(command: Command) -> Command:
    """The arguments of `loader`."""
    for option in (
        click.option("--trust-remote-code", is_flag=True, help="Run Python code that comes with the model."),
        click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU if there is one]"),
        click.option("--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default="auto"),
        click.option("--revision", help="A branch, tag or commit on the hub."),
    ):
        command = option(command)
    return command


def required_dir(output_dir: str | None) -> str:
    """Not click's `required`, because a dry run writes nothing."""
    if not output_dir:
        raise click.UsageError("Missing option '-o' / '--output-dir'.")
    return output_dir


def print_json(value: Any) -> None:
    click.echo(to_json(value))


def quiet_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def loader(loading: dict[str, Any]) -> "Loader":
    from ..loader import Loader

    quiet_transformers()
    return Loader(**loading)


def require_agreement(use_ghost: bool | None, n: int | None) -> None:
    if use_ghost is False and n:
        raise click.UsageError("--n and --no-ghost contradict each other.")


def ghosts(source: "Source", use_ghost: bool | None, n: int | None) -> int:
    """How many ghosts to run with: as asked, or else as saved."""
    require_agreement(use_ghost, n)
    if use_ghost is None and n is None and not source.saved_n:
        click.echo(f"{source.name} was not saved with the ghost, so it runs stock softmax.", err=True)
        return 0
    return 0 if use_ghost is False else n or source.saved_n or 1
