from typing import Any

import click

from .. import defaults
from ..output.tables import table
from . import options, terminal


@click.command()
@click.argument("model")
@click.argument("data")
@options.output_dir(required=False)
@options.training(defaults.FINETUNE, defaults.FINETUNE_ON_A_GPU, "on a GPU")
@click.option("--lora", is_flag=True, help="Train a LoRA adapter. Configure it with --set lora.r=8 and so on.")
@options.penalty(defaults.FINETUNE)
@options.no_ghost
@click.option("--dry-run", is_flag=True, help="Show what was read from DATA, and stop.")
@options.n
@options.allow_untested
@options.loading
@options.as_json
def finetune(model: str, as_json: bool, **arguments: Any) -> None:
    """Fine-tune MODEL with the ghost on DATA.

    DATA is a text, JSON, JSON Lines, CSV, TSV or Parquet file, a folder of them, or a hub data set as
    OWNER/NAME[:SUBSET[:SPLIT]]. To use several devices, start it with `torchrun -m ghostprefix finetune`.
    """
    result = options.recipe("finetune").finetune(model, **arguments)
    text = _preview(result) if arguments["dry_run"] else _scores(result, arguments["output_dir"])
    terminal.show(result, text, as_json)


def _preview(result: dict[str, Any]) -> str:
    lines = [result["description"]]
    for span in result["first_example"]:
        lines += [f"--- first example, {'learned' if span['learned'] else 'read but not learned'} ---", span["text"]]
    return "\n".join(lines)


def _scores(result: dict[str, Any], folder: str) -> str:
    kind = "wrapped" if result["n"] else "no ghost"
    labels = {"stock": "stock", "before": f"{kind}, before", "after": f"{kind}, after {result['steps']} steps"}
    rows = [(label, f"{result['perplexity'][key]:.2f}") for key, label in labels.items()]
    return f"Perplexity on {result['held_out_tokens']:,} held-out tokens\n{table(rows)}\nSaved in {folder}"
