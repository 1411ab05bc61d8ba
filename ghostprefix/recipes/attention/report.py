"""The tables and the figure of `attention`."""

from statistics import fmean
from typing import Any

import torch
from torch import nn

from ...output import figures
from ...output.tables import table

_BANDS = 6
_LABELLED_TOKENS = 64


def tables(result: dict[str, Any], layer: int | None = None) -> str:
    """Return the ghost's shares by token and by head, or those of one layer's heads, token by token."""
    layers = [each["ghost"] for each in result["layers"]]
    if layer is None:
        text = f"{_by_token(result['tokens'], 'layers', _bands(layers))}\n\n{_by_head(layers)}"
    else:
        text = _by_token(result["tokens"], "head", {str(index): [head] for index, head in enumerate(layers[layer])})
    return f"Share of attention on the ghost\n{text}"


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
        shares = ([head[index] for head in heads if index < len(head)] for heads in columns.values())
        rows.append([repr(token), *(f"{fmean(each):.2f}" if each else "" for each in shares)])
    return table(rows)


def _by_head(layers: list[Any]) -> str:
    width = max(map(len, layers))
    rows = [[str(i), *(f"{fmean(h):.2f}" for h in each), *[""] * (width - len(each))] for i, each in enumerate(layers)]
    return table([["layer \\ head", *map(str, range(width))], *rows])


def figure_of(result: dict[str, Any]) -> Any:
    layers, tokens = [torch.tensor(layer["ghost"]) for layer in result["layers"]], result["tokens"]
    by_head = nn.utils.rnn.pad_sequence([shares.mean(1) for shares in layers], True, torch.nan)
    figure = figures.new_figure(11, 5.5)
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[5, 2])
    style = {"vmin": 0, "vmax": 1, "cmap": "Blues", "aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    left.imshow(nn.utils.rnn.pad_sequence([shares.mean(0) for shares in layers], True, torch.nan), **style)
    figure.colorbar(right.imshow(by_head, **style), label="share of attention on the ghost")
    figures.tidy(left, "By token, over all heads", "")
    figures.tidy(right, "By head, over all tokens", "head")
    if len(tokens) <= _LABELLED_TOKENS:
        left.set_xticks(range(len(tokens)), [figures.label(token) for token in tokens], rotation=90)
    left.set_ylabel("layer")
    left.locator_params(axis="y", integer=True)
    for axes in (left, right):
        axes.grid(False)
    return figure
