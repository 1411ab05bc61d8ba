"""Each command calls its Python function and prints the result. That needs torch, so it is imported late."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

import ghostprefix

from .. import options
from .flags import command
from .terminal import echo, show

_MODEL = click.argument("model")


@command(options.Verify)
@click.argument("model", required=False)
def verify(as_json: bool, **given: Any) -> None:
    """Prove that the ghost equals explicit softmax_1.

    MODEL is a hub name or a folder. Without it, small built-in models are checked, offline.
    Exits with 0 for a pass, 1 for a failed or inconclusive check, and 2 for bad input.
    """
    report = ghostprefix.verify(progress=True, **given)
    show(report.to_dict(), report, as_json)
    sys.exit(0 if report.passed else 1)


def _next_steps(given: dict[str, Any]) -> str:
    from ..training.next_steps import next_steps

    return next_steps(given["output_dir"], trust_remote_code=given["trust_remote_code"])


@command(options.Finetune)
@_MODEL
@click.argument("data")
def finetune(model: str, as_json: bool, **given: Any) -> None:
    """Fine-tune MODEL with the ghost on DATA.

    DATA is a text, JSON, JSON Lines, CSV, TSV, Excel or Parquet file, a folder of them, or a hub data set as
    OWNER/NAME[:SUBSET[:SPLIT]]. To use several devices, start it with `torchrun -m ghostprefix finetune`.

    By default it makes one pass over DATA, in steps of 4 sequences of 256 tokens, or 1,024 on a GPU. The learning rate
    is 5e-5, or 3e-4 with LoRA.
    """
    result = ghostprefix.finetune(model, **given)
    from ..training import report

    if given["dry_run"]:
        show(result, report.preview(result), as_json)
    else:
        show(result, f"{report.scores_table(result)}\n{_next_steps(given)}", as_json)


@command(options.Handover)
@_MODEL
@click.argument("data", required=False)
def handover(model: str, as_json: bool, **given: Any) -> None:
    """Refit MODEL and save it.

    The refit moves its attention sink to the ghost. With --steps, or if the refit cannot do the job, the model is also
    trained to match the stock one: by default for 48 steps of 4 sequences of 96 tokens. DATA is optional, and as for
    finetune. Exits with 1 if the sink did not move.
    """
    result = ghostprefix.handover(model, **given)
    from ..measuring.report import tables
    from ..training.report import SINK_STAYED

    show(result, f"{tables([result['before'], result['after']])}\n{_next_steps(given)}", as_json)
    if result["after"]["n"] and SINK_STAYED in str(result["warnings"]):  # a control has no ghost to move it to
        sys.exit(1)


@command(options.Experiment)
@click.argument("data", required=False)
def experiment(as_json: bool, **given: Any) -> None:
    """Train a small LLaMA with and without the ghost, and compare.

    DATA is as for finetune. Without it, the text of Python's own reference is used. By default each run takes 200
    steps of 8 sequences of 128 tokens at a learning rate of 3e-3. The backcopy task has defaults of its own.
    """
    result, folder = ghostprefix.experiment(**given), Path(given["output_dir"])
    from ..training.experiment.report import text

    show(result, f"{text(result)}\nSee {folder / 'figure.png'} and {folder / 'report.md'}", as_json)


@command(options.Generate, prints_json=False)
@_MODEL
@click.argument("prompt", required=False)
def generate(model: str, prompt: str | None, chat: bool, **given: Any) -> None:
    """Continue PROMPT with MODEL, or chat without one."""
    from ..generating.generate import Speaker

    on_text = partial(echo, nl=False)
    speaker = Speaker(
        options.Generate(name_or_path=model, prompt="", chat=chat or prompt is None, on_text=on_text, **given)
    )
    if prompt is not None:
        speaker.reply(prompt)
        return echo()
    echo("Type a message and press Enter. Ctrl-D ends the chat.\n> ", err=True, nl=False)
    for line in sys.stdin:
        if line.strip():
            speaker.reply(line.strip())
            echo()
        echo("> ", err=True, nl=False)
    echo(err=True)


@command(options.Attention)
@_MODEL
@click.argument("prompt")
@click.option("--layer", type=click.IntRange(min=0), help="Show this layer's heads, token by token.")
def attention(layer: int | None, as_json: bool, **given: Any) -> None:
    """Show how much attention each token gives the ghost.

    It prints the shares for PROMPT by token, layer and head.
    """
    from ..measuring.attention import tables

    result = ghostprefix.attention(**given)
    if (layer or 0) >= len(result["layers"]):
        raise click.BadParameter(f"the model has {len(result['layers'])} layers with attention.", param_hint="--layer")
    show(result, tables(result, layer), as_json)


@command(options.SideBySide)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--layers", "by_layer", is_flag=True, help="Add a table by layer.")
def outliers(models: tuple[str, ...], by_layer: bool, as_json: bool, **given: Any) -> None:
    """Measure outliers, sinks and the cost of quantization.

    A model saved with the ghost runs with it, and any other runs stock softmax. An int8 folder gets its
    perplexity, beside that of its source.
    """
    from ..measuring.outliers import side_by_side
    from ..measuring.report import tables

    results = side_by_side(models, options.SideBySide(progress=True, **given))
    show({"models": results}, tables(results, by_layer=by_layer), as_json)


@command(options.Export)
@_MODEL
def export(model: str, as_json: bool, **given: Any) -> None:
    """Write a checkpoint that runs without ghostprefix.

    MODEL is a hub name, a checkpoint or a LoRA folder, which is merged. Nothing is written unless the result equals it.
    """
    report = ghostprefix.export(model, **given)
    show(report.to_dict(), report, as_json)


@command(options.Quantize)
@_MODEL
def quantize(model: str, as_json: bool, **given: Any) -> None:
    """Write MODEL in 8 bits for ONNX Runtime.

    A stock model's sink first becomes the ghost. The folder opens in onnxruntime-genai. Exits with 1, and writes
    nothing, if no --activations is given and none keeps perplexity within 5%.
    """
    result = ghostprefix.quantize(model, **given)
    from ..quantizing.report import summary

    show(result, f"{summary(result)}\nSaved in {given['output_dir']}", as_json)
