from typing import Any

import click

from .. import defaults
from . import options, terminal


@click.command()
@click.argument("model")
@click.argument("data")
@options.output_dir(required=False)
@options.training(defaults.FINETUNE, defaults.FINETUNE_ON_A_GPU, "on a GPU")
@click.option("--lora", is_flag=True, help="Train a LoRA adapter. Configure it with --set lora.r=8 and so on.")
@click.option("--load-in-4bit", is_flag=True, help="Train LoRA over weights in 4 bits, as QLoRA does.")
@click.option("--gradient-checkpointing", is_flag=True, help="Compute activations twice, to save their memory.")
@click.option("--assistant-only", is_flag=True, help="Learn only the assistant's turns of a chat.")
@click.option("--refit/--no-refit", default=True, help="First move a stock model's sink to the ghost, if that helps.")
@options.penalty(defaults.FINETUNE)
@options.no_ghost
@click.option("--dry-run", is_flag=True, help="Show what was read from DATA, and stop.")
@options.learn_n
@options.common
def finetune(model: str, as_json: bool, **arguments: Any) -> None:
    """Fine-tune MODEL with the ghost on DATA.

    DATA is a text, JSON, JSON Lines, CSV, TSV, Excel or Parquet file, a folder of them, or a hub data set as
    OWNER/NAME[:SUBSET[:SPLIT]]. To use several devices, start it with `torchrun -m ghostprefix finetune`.
    """
    recipe = options.recipe("finetune")
    result = recipe.finetune(model, **arguments)
    saved = f"\nSaved in {arguments['output_dir']}"
    text = _preview(result) if arguments["dry_run"] else recipe.scores_table(result) + saved
    terminal.show(result, text, as_json)


def _preview(result: dict[str, Any]) -> str:
    lines = [result["description"]]
    for span in result["first_example"]:
        lines += [f"--- first example, {'learned' if span['learned'] else 'read but not learned'} ---", span["text"]]
    return "\n".join(lines)
