from typing import Any

import click

from . import options, terminal


@click.command()
@click.argument("model")
@options.output_dir()
@click.option("--for-llama-cpp", is_flag=True, help="Lay the tokenizer out for llama.cpp's converter.")
@options.n
@options.allow_untested
@options.loading
@options.as_json
def export(model: str, as_json: bool, **arguments: Any) -> None:
    """Write a stock checkpoint that computes softmax_1 without ghostprefix.

    MODEL is a hub name, a checkpoint or a LoRA folder, which is merged. The result is checked before it appears.
    """
    report = options.recipe("export").export(model, **arguments)
    terminal.show(report.to_dict(), report, as_json)
