from typing import Any

import click

from . import display, options, training
from .outliers import overview


@click.command()
@click.argument("model")
@click.argument("data", required=False)
@training.common(
    steps="48, or 160 without a refit",
    seq_len="96",
    batch_size="4",
    lr="5e-5, or 2e-4 with LoRA; more without a refit",
    eval_tokens=2048,
)
@click.option("--lora", is_flag=True, help="Train an adapter, and hold the model in memory once.")
@click.option("--refit/--no-refit", default=True, help="Move the sink by least squares before training.")
@training.penalty(default=0.3)
@training.no_ghost
@options.n
@options.allow_untested
@options.loading
@options.as_json
def handover(
    model: str, data: str | None, output_dir: str | None, no_ghost: bool, as_json: bool, **settings: Any
) -> None:
    """Move MODEL's attention sink to the ghost, to lose its massive activations.

    The wrapped model is refitted and then trained to match the stock one. DATA is as for finetune; without it,
    MODEL writes its own.
    """
    destination = options.required_dir(output_dir)
    options.require_agreement(not no_ghost, settings["n"])
    from .. import distillation

    options.quiet_transformers()
    result = distillation.handover(model, destination, data, ghost=not no_ghost, **settings)
    if not display.is_first_process():
        return
    if as_json:
        options.print_json(result)
    else:
        click.echo("\n".join([overview([result["before"], result["after"]]), f"Saved in {destination}"]))
    for warning in result["warnings"]:
        click.echo(warning, err=True)
