"""`--config FILE`: options by their names on the command line, which overrides them."""

import difflib
import json
from typing import IO, Any

import click


def read_config(context: click.Context, parameter: click.Parameter, file: IO[bytes] | None) -> None:
    if file is None:
        return
    import yaml

    try:
        entries = yaml.safe_load(file) or {}
    except yaml.YAMLError as error:
        raise click.BadParameter(" ".join(str(error).split())) from error
    if not isinstance(entries, dict):
        raise click.BadParameter("it must map the names of options to their values.")
    known = {
        flag.lstrip("-").replace("_", "-"): (option, flag in option.secondary_opts)
        for option in context.command.params
        for flag in (*option.opts, *option.secondary_opts)
        if option is not parameter
    }
    context.default_map = {}
    for key, value in entries.items():
        if (name := str(key).replace("_", "-")) not in known:
            close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            raise click.BadParameter(f"{key!r} is not an option of this command.{close}")
        option, is_negated = known[name]
        if name == "set":
            context.meta["set"] = _pairs(value)
        elif isinstance(value, dict | list):
            raise click.BadParameter(f"{key!r} takes one value.")
        elif value is not None:  # as text, so that it is checked as it would be on the command line
            context.default_map[str(option.name)] = not click.BOOL(str(value), option) if is_negated else str(value)


def _pairs(settings: Any) -> list[str]:
    if not isinstance(settings, dict):
        raise click.BadParameter("'set' must map settings to their values.")
    # YAML reads a bare `no` as false, and none of the strategies that take it is a boolean.
    words = {
        key: "no" if value is False and str(key).endswith("strategy") else value for key, value in settings.items()
    }
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}" for key, value in words.items()
    ]
