"""Make a command's flags from its class in options.py."""

import functools
from collections.abc import Callable
from dataclasses import MISSING, Field
from typing import Any, get_args

import click

from ..options import Finetune, Training, declared
from . import config
from .terminal import main, take_over_messages


def command(options: type, *, prints_json: bool = True) -> Callable[[Callable[..., None]], click.Command]:
    """Add a function to the command line, with a flag for each of these options."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def run(**given: Any) -> None:
            context = click.get_current_context()
            take_over_messages(context)
            function(**config.with_overrides(context, given) if issubclass(options, Training) else given)

        made = main.command()(run)
        made.params += [_flag(each, options) for each in declared(options) if each.metadata["flag"].get("flags") != ""]
        if issubclass(options, Training):
            made.params += config.FLAGS
        if prints_json:
            made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON instead of a table."))
        return made

    return decorate


def _flag(option: Field[Any], options: type) -> click.Option:
    settings, name = dict(option.metadata["flag"]), option.name.replace("_", "-")
    kind = next((kind for kind in (bool, int, float) if kind in (option.type, *get_args(option.type))), str)
    flags = settings.pop("flags", f"--{name}/--no-{name}" if kind is bool and option.default is not False else None)
    if "choices" in settings:
        settings["type"] = click.Choice(settings.pop("choices"))
    if option.default is MISSING:  # the output folder, which a dry run does without
        settings |= {"required": options is not Finetune, "metavar": "DIR"}
    else:
        settings["default"] = option.default
    usual = {"is_flag": True, "show_default": False} if kind is bool else {"type": kind}
    return click.Option(
        [*(flags or f"--{name}").split(), option.name], help=option.metadata["meaning"], **usual | settings
    )
