from typing import Any

import click

from . import options, terminal


@click.command()
@click.argument("model")
@options.output_dir()
@click.option("--merge", is_flag=True, help="Only merge the adapter, into a checkpoint that still needs ghostprefix.")
@click.option("--sinks", is_flag=True, help="Use an architecture's own attention sinks, in place of a ghost token.")
@options.window
@click.option("--for-llama-cpp", is_flag=True, help="Lay the ghost token out for llama.cpp's converter.")
@click.option("--bos-in-prompts", is_flag=True, help="Promise to start llama.cpp's raw prompts with the BOS.")
@options.refit()
@options.common
def export(model: str, as_json: bool, **arguments: Any) -> None:
    """Write a checkpoint that runs without ghostprefix.

    MODEL is a hub name, a checkpoint or a LoRA folder, which is merged. The result must equal it.
    """
    report = options.recipe("export").export(model, **arguments)
    terminal.show(report.to_dict(), report, as_json)
