from typing import Any

import click

from . import options, terminal


@click.command()
@click.argument("model")
@click.argument("prompt")
@click.option("--layer", type=click.IntRange(min=0), help="Show this layer's heads, token by token.")
@options.plot
@options.refit()
@options.common
def attention(model: str, prompt: str, layer: int | None, as_json: bool, **arguments: Any) -> None:
    """Show how much attention each token gives the ghost.

    It prints the shares for PROMPT by token, layer and head.
    """
    recipe = options.recipe("attention")
    result = recipe.attention(model, prompt, **arguments)
    if layer is not None and layer >= (count := len(result["layers"])):
        raise click.BadParameter(f"the model has {count} layers with attention.", param_hint="--layer")
    terminal.show(result, recipe.tables(result, layer), as_json)
