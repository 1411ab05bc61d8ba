from typing import Any

import click

from . import options


@click.command()
@click.argument("model")
@options.output_dir
@click.option("--for-llama-cpp", is_flag=True, help="Lay the tokenizer out for llama.cpp's converter.")
@options.n
@options.allow_untested
@options.loading
@options.as_json
def export(model: str, output_dir: str | None, as_json: bool, **settings: Any) -> None:
    """Write a stock checkpoint that computes softmax_1 without ghostprefix.

    MODEL is a hub name, a checkpoint or a LoRA folder, which is merged. The result is checked before it appears.
    """
    destination = options.required_dir(output_dir)
    from .. import exporting

    options.quiet_transformers()
    report = exporting.export(model, destination, **settings)
    if as_json:
        options.print_json(report.to_dict())
    else:
        click.echo(report)
