"""Options that commands share. Each has the name of its recipe's argument."""

import functools
import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from .. import defaults
from . import terminal
from .config import SET, read_config

Command = Callable[..., Any]
COUNT = click.IntRange(min=1)


def recipe(name: str) -> Any:
    """Import a command's recipe, and route its messages to the terminal.

    It needs torch, which `--help` must not wait for.
    """
    terminal.take_over_messages(click.get_current_context())
    return import_module(f"..recipes.{name}", __package__)


def together(*options: Command) -> Command:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def output_dir(*, required: bool = True) -> Command:
    return click.option(
        "-o", "--output-dir", metavar="DIR", required=required, help="Save in this new or empty folder."
    )


def numbers(text: str) -> float | list[float]:
    """Parse one number, or several with commas between them. The recipe checks their range."""
    try:
        return [float(part) for part in text.split(",")] if "," in text else float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or numbers with commas between them.") from None


def flag(*names: str, help: str, **options: Any) -> Command:
    return click.option(*names, is_flag=True, help=help, **options)


_N = "Use softmax_n with this n, such as 0.5, or 0,1,1,0 by layer.  [default: as saved, or 1]"
n = click.option("--n", type=numbers, metavar="N", help=_N)
learn_n = flag("--learn-n", default=None, help="Give each head an n to train, starting from --n.")
as_json = flag("--json", "as_json", help="Print JSON instead of a table.")
seed = click.option("--seed", type=click.IntRange(0, 2**31), default=defaults.SEED, help="Seed the random numbers.")
reading = together(
    click.option("--text-column", metavar="NAME", help="Read this column as plain text."),
    click.option("--encoding", metavar="NAME", help="Read text files in this encoding, such as cp1252."),
)
allow_untested = flag("--allow-untested", help="Accept an untested model type. Run `verify` on it first.")
no_ghost = flag(
    "--no-ghost", "ghost", callback=lambda *given: not given[-1], help="Train a control with stock softmax."
)
revision = click.option("--revision", help="Load this branch, tag or commit from the hub.")
trust_remote_code = flag("--trust-remote-code", help="Run Python code that comes with the model.")
_DTYPES = click.Choice(["auto", "float32", "bfloat16", "float16"])
loading = together(
    revision,
    click.option("--dtype", type=_DTYPES, default=defaults.DTYPE, help="Load the weights in this type."),
    click.option("--device", help="Run on this device, such as cpu or cuda:1.  [default: a GPU if there is one]"),
    trust_remote_code,
)
common = together(n, allow_untested, loading, as_json)
plot = click.option("--plot", type=click.Path(path_type=Path), metavar="FILE", help="Draw a PNG, SVG or PDF figure.")
_SEQ_LEN = f"Put this many tokens in a sequence.  [default: {defaults.OUTLIERS_SEQ_LEN}]"
seq_len = click.option("--seq-len", type=click.IntRange(min=2), help=_SEQ_LEN)
_WINDOW = "Keep only the last N tokens, and go on past the context. A stock model is refitted first."
window = click.option("--window", type=click.IntRange(min=2), metavar="N", help=_WINDOW)


def tokens(name: str, default: int, verb: str) -> Command:
    return click.option(name, type=COUNT, default=default, help=f"{verb} on about this many tokens at most.")


def refit(meaning: str = "Refit a stock model that gets the ghost. Without that, it is only wrapped.") -> Command:
    return click.option("--refit/--no-refit", default=True, help=meaning)


def penalty(usual: defaults.Training) -> Command:
    meaning = "Give the loss on massive activations this weight."
    return click.option("--penalty", type=click.FloatRange(0, 1e6), default=usual.penalty, help=meaning)


def training(usual: defaults.Training, other: defaults.Training, when: str, **worded: str) -> Command:
    """Return the options of a command that trains. `other` has the defaults that apply `when`, unless `worded`."""

    def option(name: str, kind: Any, meaning: str) -> Command:
        def shown(values: defaults.Training) -> str:
            value = getattr(values, name.replace("-", "_"))
            with_lora = name == "lr" and values.lora_lr is not None
            return f"{value} ({values.lora_lr} with LoRA)" if with_lora else str(value or "one pass")

        default = shown(usual) + (shown(other) != shown(usual)) * f", or {shown(other)} {when}"
        return click.option(f"--{name}", type=kind, help=f"{meaning}  [default: {worded.get(name, default)}]")

    held_out = f"the last {defaults.HELD_OUT_SHARE:.0%} of DATA"
    return together(
        option("steps", COUNT, "Take this many optimizer steps."),
        option("seq-len", click.IntRange(min=2), "Put this many tokens in a sequence."),
        option("batch-size", COUNT, "Give each device this many sequences a step."),
        option("lr", float, "Rise to this learning rate."),
        click.option("--eval-data", metavar="DATA", help=f"Score on this.  [default: {held_out}]"),
        tokens("--eval-tokens", usual.eval_tokens, "Score"),
        click.option("--resume", is_flag=True, help="Continue the run in DIR, if there is one."),
        click.option(
            "--set",
            "overrides",
            metavar="KEY=VALUE",
            multiple=True,
            help="Set any other field of TrainingArguments. You may repeat this.",
        ),
        reading,
        click.option(
            "--config",
            type=click.File("rb"),
            is_eager=True,
            expose_value=False,
            callback=read_config,
            help="Take options from this YAML or JSON file.",
        ),
        seed,
        _with_overrides,
    )


def _with_overrides(command: Command) -> Command:
    """Join `--set` with the config file's settings. Whichever way each says a thing, the command line wins."""

    @functools.wraps(command)
    def run(overrides: tuple[str, ...], **arguments: Any) -> Any:
        context = click.get_current_context()
        typed, filed = _parsed(overrides), _parsed(context.meta.get(SET, ()))
        for name, fields in defaults.SET_BY.items():
            is_typed = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
            if is_typed or typed.keys() & fields:
                filed = {key: value for key, value in filed.items() if key not in fields}
            if not is_typed and typed.keys() & fields:
                arguments[name] = defaults.SEED if name == "seed" else None
        return command(overrides=filed | typed, **arguments)

    return run


def _parsed(pairs: tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.", param_hint="--set")
        try:
            overrides[key.replace("-", "_")] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            overrides[key.replace("-", "_")] = value
    return overrides
