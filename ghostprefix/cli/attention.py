from statistics import fmean
from typing import Any

import click

from ..output.tables import table
from . import options, terminal

_BANDS = 6


@click.command()
@click.argument("model")
@click.argument("prompt")
@click.option("--layer", type=click.IntRange(min=0), help="Show this layer's heads, token by token.")
@options.plot
@options.common
def attention(model: str, prompt: str, layer: int | None, as_json: bool, **arguments: Any) -> None:
    """Show how much attention each token gives the ghost.

    It prints the shares for PROMPT by token, layer and head.
    """
    result = options.recipe("attention").attention(model, prompt, **arguments)
    layers = [each["ghost"] for each in result["layers"]]
    if layer is not None and layer >= len(layers):
        raise click.BadParameter(f"the model has {len(layers)} layers with attention.", param_hint="--layer")
    if layer is None:
        text = f"{_by_token(result['tokens'], 'layers', _bands(layers))}\n\n{_by_head(layers)}"
    else:
        text = _by_token(result["tokens"], "head", {str(index): [head] for index, head in enumerate(layers[layer])})
    terminal.show(result, f"Share of attention on the ghost\n{text}", as_json)


def _bands(layers: list[Any]) -> dict[str, list[list[float]]]:
    size, bands = -(-len(layers) // _BANDS), {}
    for first in range(0, len(layers), size):
        last = min(first + size, len(layers)) - 1
        label = f"{first}-{last}" if last > first else str(first)
        bands[label] = [head for heads in layers[first : last + 1] for head in heads]
    return bands


def _by_token(tokens: list[str], title: str, columns: dict[str, list[list[float]]]) -> str:
    rows = [[f"token \\ {title}", *columns]]
    for index, token in enumerate(tokens):
        rows.append([repr(token), *(f"{fmean(head[index] for head in heads):.2f}" for heads in columns.values())])
    return table(rows)


def _by_head(layers: list[Any]) -> str:
    width = max(map(len, layers))
    rows = [[str(i), *(f"{fmean(h):.2f}" for h in each), *[""] * (width - len(each))] for i, each in enumerate(layers)]
    return table([["layer \\ head", *map(str, range(width))], *rows])
