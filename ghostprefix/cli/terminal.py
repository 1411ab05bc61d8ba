"""The program `ghostprefix`, and the one place where it prints. No text that it reads may drive a terminal."""

import logging
import signal
import sys
import threading
import warnings
from typing import Any

import click
from tqdm import tqdm

from ..errors import InputError, QualityError, TrainingError, UnsupportedModelError, first_line
from ..options import Json
from ..output.files import to_json
from ..output.progress import is_first_process
from ..output.text import printable


class _Failure(click.ClickException):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(printable(error.format_message()), error.ctx) from error
        except (InputError, UnsupportedModelError) as error:
            raise _Failure(str(error), 2) from error
        except (TrainingError, QualityError) as error:
            raise _Failure(str(error), 1) from error
        except UnicodeDecodeError as error:  # the data's reader reports its own
            raise _Failure(f"what was typed or read is not text in {error.encoding}: {error.reason}.", 2) from error
        except BrokenPipeError:
            raise
        except (OSError, EOFError) as error:  # click would take the second for Ctrl-D
            raise _Failure(f"a file could not be read or written: {first_line(error)}", 2) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="ghostprefix")
@click.pass_context
def main(context: click.Context) -> None:
    """Give a transformer softmax_1 attention with one all-zero prefix token."""
    if threading.current_thread() is threading.main_thread():  # so that `kill` removes drafts, as Ctrl-C does
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        context.call_on_close(lambda: signal.signal(signal.SIGTERM, before))


def echo(message: object = "", **options: Any) -> None:
    if is_first_process():
        click.echo(printable(str(message)), **options)


def show(result: Json, text: object, as_json: bool) -> None:
    """Print a result to stdout, and its warnings to stderr."""
    echo(to_json(result) if as_json else text)
    for warning in result.get("warnings", ()):
        echo(warning, err=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stderr):  # above a progress bar, and not through it
            echo(record.getMessage(), err=True)


def take_over_messages(context: click.Context) -> None:
    """Send our own and other libraries' messages through `echo` until the command ends."""
    import transformers

    from ..internals import overriding

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    logging.getLogger("ghostprefix").setLevel(logging.INFO)
    for log in map(logging.getLogger, ("ghostprefix", "transformers", "huggingface_hub")):
        context.with_resource(overriding(log, handlers=[_Messages()], propagate=False))
    context.with_resource(warnings.catch_warnings())
    warnings.showwarning = lambda message, *_, **__: echo(f"Warning: {message}", err=True)
