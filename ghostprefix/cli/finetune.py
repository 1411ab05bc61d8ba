from itertools import groupby
from typing import Any

import click

from ..errors import require_extra
from ..text import printable
from . import display, options, training


@click.command()
@click.argument("model")
@click.argument("data")
@training.common(steps="one pass", seq_len="256, or 1024 on a GPU", batch_size="4", lr="5e-5, or 3e-4 with LoRA")
@click.option("--lora", is_flag=True, help="Train a LoRA adapter. Configure it with --set lora.r=8 and so on.")
@training.penalty(default=0.0)
@training.no_ghost
@click.option("--dry-run", is_flag=True, help="Show what was read from DATA, and stop.")
@options.n
@options.allow_untested
@options.loading
@options.as_json
def finetune(
    model: str,
    data: str,
    output_dir: str | None,
    steps: int | None,
    seq_len: int | None,
    batch_size: int | None,
    lr: float | None,
    eval_data: str | None,
    eval_tokens: int,
    resume: bool,
    overrides: dict[str, Any],
    text_column: str | None,
    seed: int,
    lora: bool,
    penalty: float,
    no_ghost: bool,
    dry_run: bool,
    n: int | None,
    allow_untested: bool,
    as_json: bool,
    **loading: Any,
) -> None:
    """Fine-tune MODEL with the ghost on DATA.

    DATA is a text, JSON, JSON Lines, CSV, TSV or Parquet file, a folder of them, or a hub data set as
    OWNER/NAME[:SUBSET[:SPLIT]]. To use several devices, start it with `torchrun -m ghostprefix finetune`.
    """
    from ..training.folder import RunFolder

    if not dry_run:
        require_extra("accelerate", "train", "finetune")
        folder = RunFolder(options.required_dir(output_dir), resume=resume)
    from ..data.corpus import Corpus
    from ..loader import sequence_length

    loader = options.loader(loading)
    source = loader.open(model)
    ghosts = options.ghosts(source, not no_ghost, n)
    seq_len = sequence_length(seq_len, 256 if loader.device.type == "cpu" else 1024, source)
    tokenizer = source.tokenizer()
    if dry_run:
        _show(Corpus.read(data, tokenizer, seq_len, text_column=text_column), tokenizer, as_json)
        return
    from ..training import finetune as finetuning
    from ..training.data import train_and_held_out
    from ..training.settings import Settings

    reading: dict[str, Any] = {"seq_len": seq_len, "eval_tokens": eval_tokens, "text_column": text_column}
    vocab_size = source.config.get_text_config().vocab_size
    parts = train_and_held_out(data, eval_data, tokenizer, vocab_size=vocab_size, **reading)
    settings = Settings(lr or (3e-4 if lora else 5e-5), batch_size or 4, steps, seed, lora, overrides)
    result = finetuning.finetune(
        loader, source, *parts, folder, settings, n=ghosts, penalty=penalty, allow_untested=allow_untested
    )
    if display.is_first_process():
        _report(result, folder.path, as_json)


def _show(corpus: Any, tokenizer: Any, as_json: bool) -> None:
    first = corpus[0]
    spans = groupby(zip(first["input_ids"].tolist(), (first["labels"] >= 0).tolist(), strict=True), lambda t: t[1])
    example = [{"learned": learned, "text": tokenizer.decode([token for token, _ in span])} for learned, span in spans]
    if as_json:
        options.print_json({**corpus.summary(), "first_example": example})
        return
    click.echo(corpus.describe())
    for span in example:
        click.echo(f"--- first example, {'learned' if span['learned'] else 'read but not learned'} ---")
        click.echo(printable(span["text"]))


def _report(result: dict[str, Any], folder: Any, as_json: bool) -> None:
    if as_json:
        options.print_json(result)
        return
    kind = "wrapped" if result["n"] else "no ghost"
    labels = {"stock": "stock", "before": f"{kind}, before", "after": f"{kind}, after {result['steps']} steps"}
    click.echo(f"Perplexity on {result['held_out_tokens']:,} held-out tokens")
    click.echo(display.table([(label, f"{result['perplexity'][key]:.2f}") for key, label in labels.items()]))
    click.echo(f"Saved in {folder}")
