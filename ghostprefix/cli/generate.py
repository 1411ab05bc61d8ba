from functools import partial
from typing import Any

import click

from .. import defaults
from . import options, terminal


@click.command()
@click.argument("model")
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, through the chat template.")
@click.option("--max-new-tokens", type=options.COUNT, default=defaults.MAX_NEW_TOKENS)
@click.option(
    "--temperature", type=click.FloatRange(0, 100), default=defaults.TEMPERATURE, help="0 takes the likeliest token."
)
@options.seed
@click.option("--ghost/--no-ghost", default=None, help="Run with or without the ghost.  [default: as saved]")
@options.n
@options.allow_untested
@options.loading
def generate(model: str, **arguments: Any) -> None:
    """Stream MODEL's continuation of PROMPT. A model saved with the ghost runs with it."""
    options.recipe("generate").generate(model, on_text=partial(terminal.echo, nl=False), **arguments)
    terminal.echo()
