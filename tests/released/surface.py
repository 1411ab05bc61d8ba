"""All that a program can be written against, as a list of facts. A later release may only add to them."""

import inspect
import json

from click.testing import CliRunner

import ghostprefix
from ghostprefix.cli.terminal import main
from ghostprefix.verification.report import Check, Report

TRAINING = "--steps 1 --seq-len 16 --eval-tokens 32"
PRINTING_JSON = {
    "verify": "verify base",
    "outliers": "outliers base --data data/text.txt --seq-len 32 --tokens 64",
    "export": "export base -o {}/export",
    "attention": "attention base tide",
    "quantize": "quantize base -o {}/int8 --tokens 64 --eval-tokens 32 --seq-len 16",
    "dry run": "finetune base data --dry-run",
    "finetune": f"finetune base data -o {{}}/finetune {TRAINING}",
    "handover": f"handover base data -o {{}}/handover {TRAINING}",
    "experiment": f"experiment data/text.txt -o {{}}/experiment --seeds 2 --layers 1 --width 32 {TRAINING}",
}
KEYED_BY_DATA = ("read_as", "notes", "top", "overrides")


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == ("The sink did not move" in result.stderr), result.output
    return result.stdout


def signature(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} in position {index}"
        yield f"{name} takes {'**' * (parameter.kind is parameter.VAR_KEYWORD)}{parameter.name}"
        if parameter.default is not parameter.empty:
            yield f"{name} has the default {parameter.name}={parameter.default!r}"


def library():
    yield from (f"ghostprefix.{name}" for name in ghostprefix.__all__)
    public = {name: getattr(ghostprefix, name) for name in ghostprefix.__all__}
    for name, value in (public | {"Check": Check, "Report": Report}).items():
        if inspect.isclass(value):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
            yield from (f"{name} has {member}" for member in vars(value) if not member.startswith("_"))
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from signature(name, value)
    yield from signature("QuietAttention.forward", ghostprefix.QuietAttention.forward)


def command_line():
    for name, command in main.commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for index, argument in enumerate(arguments):
            yield f"`{name}` takes argument {index}{' many times' * (argument.nargs < 0)}"
            if not argument.required:
                yield f"`{name}` can do without argument {index}"
        for option in (parameter for parameter in command.params if parameter not in arguments):
            for flag in (*option.opts, *option.secondary_opts):
                yield f"`{name}` takes {flag}{' VALUE' * (not option.is_flag)}{' many times' * option.multiple}"
                yield from (f"`{name}` takes {flag} {choice}" for choice in getattr(option.type, "choices", ()))


def keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(KEYED_BY_DATA):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in KEYED_BY_DATA:
                yield from keys(item, f"{path}.{key}")


def printed_json(scratch, left_out):
    for name, command in PRINTING_JSON.items():
        if name in left_out or command.split()[0] not in main.commands:
            continue
        printed = json.loads(run(*(word.format(scratch) for word in command.split()), "--json"))
        yield from (f"`{name}` prints {key}" for key in keys(printed))


def surface(scratch, left_out=()):
    """The working directory must hold `base` and `data`."""
    return sorted({*library(), *command_line(), *printed_json(scratch, left_out)})
