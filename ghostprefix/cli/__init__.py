"""The command line. Commands import torch only when they run, which keeps `--help` quick."""

from typing import Any

import click

from ..errors import InputError, UnsupportedModelError
from .verify import verify


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, UnsupportedModelError) as error:
            raise _BadInput(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="ghostprefix")
def main() -> None:
    """Give a transformers decoder softmax_1 attention with one all-zero prefix token."""


main.add_command(verify)
