"""The command line. Commands import torch only when they run, which keeps `--help` quick."""

import logging
from typing import Any

import click

from ..errors import InputError, TrainingError, UnsupportedModelError
from .display import is_first_process
from .experiment import experiment
from .export import export
from .finetune import finetune
from .generate import generate
from .handover import handover
from .outliers import outliers
from .verify import verify


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, UnsupportedModelError) as error:
            raise _BadInput(str(error)) from error
        except TrainingError as error:
            raise click.ClickException(str(error)) from error


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_process():
            click.echo(record.getMessage(), err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="ghostprefix")
def main() -> None:
    """Give a transformers decoder softmax_1 attention with one all-zero prefix token."""
    log = logging.getLogger("ghostprefix")
    log.handlers, log.propagate = [_Progress()], False
    log.setLevel(logging.INFO)


for command in (verify, finetune, generate, outliers, experiment, handover, export):
    main.add_command(command)
