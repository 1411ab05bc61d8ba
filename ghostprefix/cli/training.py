"""Options that the commands that train share."""

import json
import math
from typing import Any

import click

from . import options


def _parse_overrides(ctx: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            overrides[key.replace("-", "_")] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            overrides[key.replace("-", "_")] = value
    return overrides


def _positive(ctx: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter(f"{value} is not a positive number.")
    return value


def common(*, steps: str, seq_len: str, batch_size: str, lr: str, eval_tokens: int = 8192) -> options.Command:
    """The arguments describe each command's defaults."""
    count = click.IntRange(min=1)
    shared = (
        options.output_dir,
        click.option("--steps", type=count, help=f"Optimizer steps.  [default: {steps}]"),
        click.option("--seq-len", type=click.IntRange(min=2), help=f"Tokens a sequence.  [default: {seq_len}]"),
        click.option("--batch-size", type=count, help=f"Sequences a device and step.  [default: {batch_size}]"),
        click.option("--lr", type=float, callback=_positive, help=f"Peak learning rate.  [default: {lr}]"),
        click.option("--eval-data", metavar="DATA", help="Score on this.  [default: the last 5% of DATA]"),
        click.option("--eval-tokens", type=count, default=eval_tokens, help="Score on about this many at most."),
        click.option("--resume", is_flag=True, help="Continue the run in DIR, if there is one."),
        click.option(
            "--set",
            "overrides",
            metavar="KEY=VALUE",
            multiple=True,
            callback=_parse_overrides,
            help="Any other TrainingArguments field. May be repeated.",
        ),
        options.text_column,
        options.seed,
    )

    def decorate(command: options.Command) -> options.Command:
        for option in reversed(shared):
            command = option(command)
        return command

    return decorate


no_ghost = click.option("--no-ghost", is_flag=True, help="Train with stock softmax, as a matched control.")


def penalty(*, default: float) -> options.Command:
    weight = click.FloatRange(0, 1e6)
    return click.option("--penalty", type=weight, default=default, help="Weight of the loss on massive activations.")
