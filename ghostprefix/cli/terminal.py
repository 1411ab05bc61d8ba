"""The one place where the commands print. Text from a file or a model must not drive the terminal."""

import logging
import sys
import warnings
from functools import partial
from typing import Any

import click
from tqdm import tqdm

from ..output.files import to_json
from ..output.text import printable
from ..processes import is_first_process


def echo(message: object = "", **options: Any) -> None:
    if is_first_process():
        click.echo(printable(str(message)), **options)


def show(result: Any, text: object, as_json: bool) -> None:
    echo(to_json(result) if as_json else text)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stderr):  # above a progress bar, and not through it
            echo(record.getMessage(), err=True)


def take_over_messages(context: click.Context) -> None:
    """Send our own and other libraries' messages through `echo` until the command ends."""
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    logging.getLogger("ghostprefix").setLevel(logging.INFO)
    for log in map(logging.getLogger, ("ghostprefix", "transformers", "huggingface_hub")):
        context.call_on_close(partial(_set, log, log.handlers, log.propagate))
        _set(log, [_Messages()], False)
    context.with_resource(warnings.catch_warnings())
    warnings.showwarning = lambda message, *_, **__: echo(f"Warning: {message}", err=True)


def _set(log: logging.Logger, handlers: list[logging.Handler], propagate: bool) -> None:
    log.handlers, log.propagate = handlers, propagate
