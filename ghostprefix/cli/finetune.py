import shlex
from pathlib import Path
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
@click.option("--load-in-4bit", is_flag=True, help="Train LoRA over weights in 4 bits, as QLoRA does.")
@click.option("--gradient-checkpointing", is_flag=True, help="Compute activations twice, to save their memory.")
@click.option("--assistant-only", is_flag=True, help="Learn only the assistant's turns of a chat.")
@options.refit("First move a stock model's sink to the ghost, if that helps.")
@click.option("--monitor", is_flag=True, help="Log outliers and the first token's norm beside the loss.")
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
    if arguments["dry_run"]:
        text = _preview(result)
    else:
        text = f"{recipe.scores_table(result)}\n{next_steps(arguments['output_dir'])}"
    terminal.show(result, text, as_json)


def next_steps(folder: str) -> str:
    """Return the commands that try, score, export and quantize a run's result."""
    out = Path(folder).resolve() if not Path(folder).name else Path(folder)
    is_adapter, has_ghost = (
        (out / "adapter_config.json").exists(),
        "needs ghostprefix" in (out / "README.md").read_text("utf-8"),
    )
    whole, stock, narrow = (out.with_name(f"{out.name}-{kind}") for kind in ("merged", "stock", "int8"))
    scored, trust = f"pretrained={whole if is_adapter else out}", ["--trust_remote_code"] * has_ghost
    chats = (out / "chat_template.jinja").exists()
    steps: list[tuple[str, list[Any]]] = [
        ("To chat:" if chats else "To try it:", ["ghostprefix", "generate", out, *["Once upon a"] * (not chats)]),
        *[("To merge it:", ["ghostprefix", "export", out, "-o", whole, "--merge"])] * is_adapter,
        ("To score it:", ["lm_eval", "--model", "hf", "--model_args", scored, *trust, "--tasks", "hellaswag"]),
        *[("To export it:", ["ghostprefix", "export", out, "-o", stock, "--sinks"])] * has_ghost,
        ("To run it in int8:", ["ghostprefix", "quantize", out, "-o", narrow]),
    ]
    return f"Saved in {folder}\n{table([(label, shlex.join(map(str, words))) for label, words in steps], 'll')}"


def _preview(result: dict[str, Any]) -> str:
    lines = [result["description"]]
    for span in result["first_example"]:
        lines += [f"--- first example, {'learned' if span['learned'] else 'read but not learned'} ---", span["text"]]
    return "\n".join(lines)
