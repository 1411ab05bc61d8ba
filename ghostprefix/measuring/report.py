"""The tables and the figure of `outliers`."""

import math
from itertools import cycle
from statistics import fmean
from typing import Any

from ..options import Json
from ..output import figures
from ..output.text import number, printable, table
from .measure import BLOCK

_LABELS = {
    "perplexity": "perplexity",
    "perplexity_w8a8": "  with W8A8",
    "perplexity_w8a8_unseen": "    ranges from other text",
    "perplexity_all8": "  and outputs and sums in 8 bits",
    "perplexity_all8_unseen": "    ranges from other text",
    "perplexity_w4": "  with 4-bit weights",
    "perplexity_real_text": "perplexity on real text",
    "max_inf_norm": "max infinity norm",
    "max_inf_norm_without_first": "  without the first token",
    "block_inf_norm": "  of block outputs",
    "mean_kurtosis": "mean kurtosis (Pearson)",
    "mean_kurtosis_without_first": "  without the first token",
    "block_kurtosis": "  of block outputs",
    "first_token_norm_ratio": "first token's norm over the rest",
    "weight_excess_kurtosis": "weight kurtosis (excess)",
    "first_token_attention": "attention on the first token",
    "ghost_attention": "attention on the ghost",
    "sink_rate": "sink rate of the first token",
    "sink_attention": "attention on sinks, wherever they are",
    "sink_token_share": "  share of tokens that they are",
}
_SHARES = {
    "first_token_share": "  on the first token",
    "delimiter_share": "  on whitespace and punctuation",
    "special_share": "  on special tokens",
}
_QUANTIZED = """\
Only the decoder layers' linear maps are quantized ({share} of their weights). W8A8: weights per output
channel, inputs per tensor with static min-max ranges. 4-bit: weights alone, in groups of 32."""


_CURVES = {"inf_norm": "Infinity norm of each block's output", "kurtosis": "Pearson kurtosis of each block's output"}
_GRIDS = 6
_MAPS = {"first_token_attention": "first token", "ghost_attention": "ghost"}


def tables(results: list[Json], *, by_layer: bool = False) -> str:
    """Return the models' figures side by side. Int8 models have a perplexity alone."""
    if "layers" not in results[0]:
        return _perplexities(results)
    return "\n\n".join([overview(results), *(map(_layer_table, results) if by_layer else ())])


def _perplexities(results: list[Json]) -> str:
    first = results[0]["perplexity"]
    rows = [
        [printable(x["name"], keep=""), number(x["perplexity"]), f"{x['perplexity'] / first - 1:+.1%}"] for x in results
    ]
    return table([[f"on {results[0]['tokens']:,} tokens", "perplexity", "over the first"], *rows])


def overview(results: list[Json]) -> str:
    names = [printable(result["name"], keep="") for result in results]
    rows = [["", *names], ["ghosts", *(str(result["n"]) for result in results)]]
    known = [key for key in _LABELS if any(result.get(key) is not None for result in results) or key == "perplexity"]
    rows += [[_LABELS[key], *(number(result.get(key)) for result in results)] for key in known]
    carriers = [result["outliers"] for result in results]
    # Their count says little: massive activations widen the deviation, and so hide all the others.
    rows.append(["of the values beyond 6 deviations", *[""] * len(results)])
    rows += [[label, *(f"{carrier[key]:.1%}" for carrier in carriers)] for key, label in _SHARES.items()]
    lines = [table(rows), "", "Tokens with the most outliers, after the first position:"]
    for name, carrier in zip(names, carriers, strict=True):
        top = ", ".join(f"{token['text']!r} {token['share']:.1%}" for token in carrier["top"])
        lines.append(f"  {name}: {top or 'none'}")
    lines.append("Sinks, with their share of all attention:")
    for name, result in zip(names, results, strict=True):
        top = ", ".join(f"{token['text']!r} {token['attention']:.1%}" for token in result.get("sinks", ()))
        lines.append(f"  {name}: {top or 'none'}")
    shares = dict.fromkeys(f"{result['quantized_share']:.0%}" for result in results if "quantized_share" in result)
    return "\n".join([*lines, *([_QUANTIZED.format(share=", ".join(shares))] if shares else [])])


def _layer_table(result: Json) -> str:
    keys = ("max_inf_norm", "max_inf_norm_without_first", "mean_kurtosis", "mean_kurtosis_without_first")
    rows = [
        ["", "infinity", "without", "Pearson", "without", "weights'", "attention", "on", "sink", "on"],
        ["layer", "norm", "first", "kurtosis", "first", "excess", "on first", "ghost", "rate", "sinks"],
    ]
    for index, layer in enumerate(result["layers"]):
        attention = [fmean(heads) if heads else None for heads in layer["heads"].values()]
        values = [
            *(layer[key] for key in keys),
            layer["weight_excess_kurtosis"],
            *attention,
            layer.get("sink_attention"),
        ]
        rows.append([str(index), *map(number, values)])
    return f"{printable(result['name'], keep='')}\n{table(rows)}"


def figure_of(models: list[Json]) -> Any:
    pictures = [model for model in models if all("attention_by_patch" in layer for layer in model["layers"])]
    heights = [3.8, 1.9 * len(models), *[2.2] * len(pictures)]
    figure = figures.new_figure(11, sum(heights))
    top, bottom, *rest = figure.subfigures(len(heights), 1, height_ratios=heights)
    for part, model in zip(rest, pictures, strict=True):
        _draw_patches(part, model["layers"])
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


def _draw_patches(figure: Any, layers: list[Json]) -> None:
    """Draw the attention that each patch of the first image gets, in a few layers from first to last."""
    chosen = sorted({round(step * (len(layers) - 1) / (_GRIDS - 1)) for step in range(_GRIDS)})
    largest = max(share for index in chosen for row in layers[index]["attention_by_patch"] for share in row)
    row = figure.subplots(1, len(chosen), squeeze=False)[0]
    for axes, index in zip(row, chosen, strict=True):
        image = axes.imshow(layers[index]["attention_by_patch"], vmin=0, vmax=largest, cmap="Blues")
        axes.set(xticks=[], yticks=[], xlabel=f"layer {index}")
    figure.suptitle("Attention on each patch of the first image", fontsize=10)
    figure.colorbar(image, ax=row, fraction=0.03, pad=0.02)
