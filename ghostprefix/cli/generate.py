import sys
from functools import partial
from typing import Any

import click

from .. import defaults
from . import options, terminal


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, through the chat template.")
@click.option("--system", metavar="TEXT", help="Start the chat with this system message.")
@click.option("--max-new-tokens", type=options.COUNT, default=defaults.MAX_NEW_TOKENS, help="Stop after this many.")
@options.window
@click.option("--temperature", type=click.FloatRange(0, 100), default=defaults.TEMPERATURE, help="Sample if over 0.")
@options.seed
@click.option("--ghost/--no-ghost", default=None, help="Run with or without the ghost.  [default: as saved]")
@options.refit()
@options.n
@options.allow_untested
@options.loading
def generate(model: str, prompt: str | None, **arguments: Any) -> None:
    """Continue PROMPT with MODEL, or chat without one."""
    arguments |= {"chat": arguments["chat"] or prompt is None, "on_text": partial(terminal.echo, nl=False)}
    speaker = options.recipe("generate").Speaker(model, **arguments)
    if prompt is not None:
        speaker.reply(prompt)
        terminal.echo()
        return
    terminal.echo("Type a message and press Enter. Ctrl-D ends the chat.\n> ", err=True, nl=False)
    for line in sys.stdin:
        if line.strip():
            speaker.reply(line.strip())
            terminal.echo()
        terminal.echo("> ", err=True, nl=False)
    terminal.echo(err=True)
