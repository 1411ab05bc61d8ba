from typing import Any

import click

from .. import defaults
from . import options, terminal
from .finetune import next_steps


@click.command()
@click.argument("model")
@click.argument("data", required=False)
@options.output_dir()
@options.training(
    defaults.HANDOVER, defaults.HANDOVER_WITHOUT_REFIT, "without a refit", steps="none, if the refit does the job"
)
@click.option("--lora", is_flag=True, help="Save an adapter, and leave the weights as published.")
@options.refit("Refit the model. Without that, training moves the sink.")
@options.penalty(defaults.HANDOVER)
@options.no_ghost
@options.learn_n
@options.common
def handover(model: str, as_json: bool, **arguments: Any) -> None:
    """Move MODEL's attention sink to the ghost.

    That is the refit, which removes its massive activations. With --steps, or if the refit cannot do the job, the
    model is also trained to match the stock one. DATA is optional, and as for finetune. It exits with status 1 if
    the sink did not move.
    """
    recipe = options.recipe("handover")
    result = recipe.handover(model, **arguments)
    tables = options.recipe("outliers").tables([result["before"], result["after"]])
    terminal.show(result, f"{tables}\n{next_steps(arguments['output_dir'])}", as_json)
    for warning in result["warnings"]:
        terminal.echo(warning, err=True)
    is_control = not result["after"]["n"]  # which has no ghost to move its sink to
    if not is_control and any(warning.startswith(recipe.SINK_STAYED) for warning in result["warnings"]):
        raise SystemExit(1)
