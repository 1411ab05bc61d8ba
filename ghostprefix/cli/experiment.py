from pathlib import Path
from typing import Any

import click

from .. import defaults
from . import options, terminal


def _arm(text: str) -> Any:
    return text if text == "learned" else options.numbers(text)


@click.command()
@click.argument("data", required=False)
@options.output_dir()
@click.option(
    "--task",
    type=click.Choice(["text", "backcopy"]),
    default=defaults.EXPERIMENT_TASK,
    help="Learn DATA, or a toy task on which a sink grows in seconds, and which has defaults of its own.",
)
@options.training(defaults.EXPERIMENT, defaults.EXPERIMENT_FROM_WEIGHTS, "from weights")
@click.option("--weight-decay", type=float, help="Decay the weights by this.  [default: 0, or 0.2 for backcopy]")
@click.option("--seeds", type=options.COUNT, default=defaults.EXPERIMENT_SEEDS, help="Train this many pairs of runs.")
@click.option("--from", "origin", metavar="MODEL", help="Start from these weights, or from a config.json.")
@click.option("--layers", type=options.COUNT, help=f"Set the model's depth.  [default: {defaults.EXPERIMENT_LAYERS}]")
@click.option("--width", type=options.COUNT, help=f"Set the model's width.  [default: {defaults.EXPERIMENT_WIDTH}]")
@click.option("--vocab-size", type=options.COUNT, default=defaults.EXPERIMENT_VOCAB_SIZE, help="Size the tokenizer.")
@options.learn_n
@click.option("--also", type=_arm, multiple=True, metavar="N|learned", help="Add an arm with this n, once or more.")
@options.common
def experiment(as_json: bool, **arguments: Any) -> None:
    """Train a small LLaMA with and without the ghost, and compare.

    DATA is as for finetune. Without it, the text of Python's own reference is used.
    """
    recipe = options.recipe("experiment")
    result = recipe.experiment(**arguments)
    folder = Path(arguments["output_dir"])
    files = f"See {folder / 'figure.png'} and {folder / 'report.md'}"
    terminal.show(result, f"{recipe.report.text(result)}\n{files}", as_json)
