"""The command line. Commands import torch only when they run, which keeps `--help` quick."""

import signal
import sys
import threading
from typing import Any

import click

from ..errors import InputError, TrainingError, UnsupportedModelError, first_line
from ..output.text import printable
from .attention import attention
from .experiment import experiment
from .export import export
from .finetune import finetune
from .generate import generate
from .handover import handover
from .outliers import outliers
from .quantize import quantize
from .verify import verify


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
        except TrainingError as error:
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


for command in (verify, finetune, generate, attention, outliers, experiment, handover, quantize, export):
    main.add_command(command)
