from typing import Any

import click

from .. import defaults
from . import options, terminal
from .finetune import next_steps
from .outliers import overview


@click.command()
@click.argument("model")
@click.argument("data", required=False)
@options.output_dir()
@options.training(defaults.HANDOVER, defaults.HANDOVER_WITHOUT_REFIT, "without a refit")
@click.option("--lora", is_flag=True, help="Train an adapter, and hold the model in memory once.")
@click.option("--refit/--no-refit", default=True, help="Move the sink by least squares before training.")
@options.penalty(defaults.HANDOVER)
@options.no_ghost
@options.learn_n
@options.common
def handover(model: str, as_json: bool, **arguments: Any) -> None:
    """Move MODEL's attention sink to the ghost.

    That removes its massive activations. The wrapped model is refitted and then trained to match the stock one.
    DATA is as for finetune; without it, MODEL writes its own.
    """
    result = options.recipe("handover").handover(model, **arguments)
    text = f"{overview([result['before'], result['after']])}\n{next_steps(arguments['output_dir'])}"
    terminal.show(result, text, as_json)
    for warning in result["warnings"]:
        terminal.echo(warning, err=True)
