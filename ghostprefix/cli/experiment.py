from typing import Any

import click

from ..errors import require_extra
from . import display, options, training

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("data", required=False)
@training.common(steps="200", seq_len="128", batch_size="8", lr="3e-3, or 1e-4 from weights", eval_tokens=4096)
@click.option("--seeds", type=_COUNT, default=3, help="Pairs of runs, counted up from --seed.")
@click.option("--from", "origin", metavar="MODEL", help="Start from these weights, or from a config.json.")
@click.option("--layers", type=_COUNT, help="Of the new LLaMA.  [default: 4]")
@click.option("--width", type=_COUNT, help="Of the new LLaMA.  [default: 128]")
@click.option("--vocab-size", type=click.IntRange(min=300), default=2048, help="Of the new tokenizer.")
@options.n
@options.allow_untested
@options.loading
@options.as_json
def experiment(
    data: str | None,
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
    seeds: int,
    origin: str | None,
    layers: int | None,
    width: int | None,
    vocab_size: int,
    n: int | None,
    allow_untested: bool,
    as_json: bool,
    **loading: Any,
) -> None:
    """Train a small LLaMA with and without the ghost, and compare.

    DATA is as for finetune. Without it, the text of Python's own reference is used.
    """
    if origin and (layers or width):
        raise click.UsageError("--layers and --width size a new LLaMA, and --from has a size of its own.")
    if loading["dtype"] not in ("auto", "float32"):
        raise click.UsageError("The weights train in float32. For mixed precision, use --set bf16=true.")
    require_extra("accelerate", "train,plot", "experiment")
    require_extra("matplotlib", "train,plot", "experiment")
    from ..training.folder import RunFolder

    folder = RunFolder(options.required_dir(output_dir), resume=resume)
    from ..data.reader import Reader
    from ..experiment import report, start
    from ..experiment.run import run_experiment
    from ..loader import sequence_length
    from ..training.data import train_and_held_out
    from ..training.settings import Settings

    loader, reader = options.loader(loading), Reader(data, text_column)
    if origin:
        beginning = start.from_name(loader, origin, reader, vocab_size, allow_untested=allow_untested)
    else:
        config = start.small_llama(layers=layers or 4, width=width or 128, context=max(seq_len or 0, 1024))
        beginning = start.from_config(loader, config, reader, vocab_size, allow_untested=False)
    seq_len, tokenizer = sequence_length(seq_len, 128, beginning.source), beginning.tokenizer
    reading: dict[str, Any] = {"seq_len": seq_len, "eval_tokens": eval_tokens, "text_column": text_column}
    vocab_size = beginning.source.config.get_text_config().vocab_size
    parts = train_and_held_out(data, eval_data, tokenizer, vocab_size=vocab_size, **reading)
    lr = lr or (1e-4 if beginning.has_weights else 3e-3)
    settings = Settings(lr, batch_size or 8, steps or 200, seed, overrides=overrides)
    results = run_experiment(beginning, *parts, folder, settings, seeds=seeds, n=n or 1)
    if not display.is_first_process():
        return
    if as_json:
        options.print_json({key: value for key, value in results.items() if key != "runs"})
    else:
        click.echo(display.table(report.rows(results)))
        click.echo(f"Verdict: {results['verdict']}. The report is {folder.path / 'report.md'}")
