"""One figure: infinity norm and kurtosis by layer, over a pair of attention maps for each model."""

import math
from itertools import cycle
from typing import Any

from ...output import figures
from .activations import BLOCK

_CURVES = {"inf_norm": "Infinity norm of each block's output", "kurtosis": "Pearson kurtosis of each block's output"}
_MAPS = {"first_token_attention": "first token", "ghost_attention": "ghost"}


def figure_of(models: list[dict[str, Any]]) -> Any:
    figure = figures.new_figure(11, 3.8 + 1.9 * len(models))
    top, bottom = figure.subfigures(2, 1, height_ratios=[3.8, 1.9 * len(models)])
    for axes, (field, title) in zip(top.subplots(1, 2), _CURVES.items(), strict=True):
        for model, colour in zip(models, cycle(figures.COLOURS)):
            blocks = [layer["tensors"][BLOCK] for layer in model["layers"]]
            axes.plot([b[field] for b in blocks], color=colour, marker=".", label=figures.label(model["name"]))
            axes.plot([b[f"{field}_without_first"] for b in blocks], color=colour, linestyle=":")
        axes.plot([], color="grey", linestyle=":", label="without the first token")
        axes.set_yscale("log")
        figures.tidy(axes, title, "layer")
    top.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)

    grid = bottom.subplots(len(models), 2, squeeze=False)
    for model, row in zip(models, grid, strict=True):
        for axes, (field, target) in zip(row, _MAPS.items(), strict=True):
            layers = [layer["heads"][field] for layer in model["layers"]]
            heads = range(max(1, *map(len, layers)))
            cells = [[layer[head] if head < len(layer) else math.nan for layer in layers] for head in heads]
            image = axes.imshow(cells, vmin=0, vmax=1, aspect="auto", cmap="Blues", interpolation="nearest")
            axes.set_title(f"On the {target}: {figures.label(model['name'])}", loc="left", fontsize=10)
            axes.set(xlabel="layer", ylabel="head")
            axes.locator_params(integer=True)
            if field == "ghost_attention" and not model["n"]:
                axes.text(0.5, 0.5, "no ghost", color="grey", ha="center", va="center", transform=axes.transAxes)
    bottom.colorbar(image, ax=grid, label="mean attention", fraction=0.03, pad=0.02)
    return figure
