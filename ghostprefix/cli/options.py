"""Options that commands share. Each has the name of its recipe's argument."""

import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

import click

from .. import defaults
from . import terminal
from .config import read_config

Command = Callable[..., Any]
COUNT = click.IntRange(min=1)


def recipe(name: str) -> Any:
    """Imported only now, because it needs torch."""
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
        "-o", "--output-dir", metavar="DIR", required=required, help="A new or empty folder for the result."
    )


def numbers(text: str) -> float | list[float]:
    """The recipe checks their range."""
    try:
        return [float(part) for part in text.split(",")] if "," in text else float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or numbers with commas between them.") from None


n = click.option(
    "--n", type=numbers, metavar="N", help="Of softmax_n, such as 0.5, or 0,1,1,0 by layer.  [default: as saved, or 1]"
)
learn_n = click.option("--learn-n", is_flag=True, default=None, help="Give each head an n to train, from --n on.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
seed = click.option("--seed", type=click.IntRange(0, 2**31), default=defaults.SEED)
reading = together(
    click.option("--text-column", metavar="NAME", help="Read this column as plain text."),
    click.option("--encoding", metavar="NAME", help="Of text files that are not Unicode, such as cp1252."),
)
allow_untested = click.option(
    "--allow-untested", is_flag=True, help="Accept an untested model type. Run `verify` on it first."
)
no_ghost = click.option(
    "--no-ghost",
    "ghost",
    is_flag=True,
    callback=lambda context, parameter, given: not given,
    help="Train with stock softmax, as a matched control.",
)
revision = click.option("--revision", help="A branch, tag or commit on the hub.")
trust_remote_code = click.option("--trust-remote-code", is_flag=True, help="Run Python code that comes with the model.")
loading = together(
    revision,
    click.option("--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default=defaults.DTYPE),
    click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU if there is one]"),
    trust_remote_code,
)


def penalty(usual: defaults.Training) -> Command:
    weight = click.FloatRange(0, 1e6)
    return click.option(
        "--penalty", type=weight, default=usual.penalty, help="Weight of the loss on massive activations."
    )


def training(usual: defaults.Training, other: defaults.Training, when: str) -> Command:
    """`other` holds the defaults that apply `when`."""

    def option(name: str, kind: Any, meaning: str) -> Command:
        def shown(values: defaults.Training) -> str:
            value = getattr(values, name.replace("-", "_"))
            with_lora = name == "lr" and values.lora_lr is not None
            return f"{value} ({values.lora_lr} with LoRA)" if with_lora else str(value or "one pass")

        default = shown(usual) + (shown(other) != shown(usual)) * f", or {shown(other)} {when}"
        return click.option(f"--{name}", type=kind, help=f"{meaning}  [default: {default}]")

    held_out = f"the last {defaults.HELD_OUT_SHARE:.0%} of DATA"
    return together(
        option("steps", COUNT, "Optimizer steps."),
        option("seq-len", click.IntRange(min=2), "Tokens a sequence."),
        option("batch-size", COUNT, "Sequences a device and step."),
        option("lr", float, "Peak learning rate."),
        click.option("--eval-data", metavar="DATA", help=f"Score on this.  [default: {held_out}]"),
        click.option("--eval-tokens", type=COUNT, default=usual.eval_tokens, help="Score on about this many at most."),
        click.option("--resume", is_flag=True, help="Continue the run in DIR, if there is one."),
        click.option(
            "--set",
            "overrides",
            metavar="KEY=VALUE",
            multiple=True,
            callback=_parse_overrides,
            help="Any other TrainingArguments field. May be repeated.",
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
    )


def _parse_overrides(ctx: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for pair in (*ctx.meta.get("set", ()), *pairs):
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            overrides[key.replace("-", "_")] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            overrides[key.replace("-", "_")] = value
    return overrides
