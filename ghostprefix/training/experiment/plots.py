"""The experiment's figures. `names` are those of the arms."""

from pathlib import Path
from typing import Any

import torch

from ...options import Json
from ...output import figures
from .analysis import METRICS
from .backcopy import TRIGGERS

Runs = list[Json]


def _colour(names: dict[str, str], arm: str) -> str:
    return figures.COLOURS[list(names).index(arm) % len(figures.COLOURS)]


def _curve(entries: list[Json], value: Any) -> tuple[list[int], list[float]]:
    return [entry["step"] for entry in entries], [value(entry) for entry in entries]


def plot_text(runs: Runs, names: dict[str, str], path: Path) -> None:
    figure = figures.new_figure(14.5, 6)
    losses, *panels = figure.subplots(2, 4).flat
    for run in runs:
        style = {"color": _colour(names, run["arm"]), "linewidth": 1.1, "alpha": 0.8}
        losses.plot(*_curve(run["losses"], lambda entry: entry["loss"]), **style)
        for axes, (_, value) in zip(panels, METRICS.values(), strict=True):
            axes.plot(*_curve(run["measurements"], value), marker=".", **style)
    figures.tidy(losses, "training loss", "step")
    for axes, (title, _) in zip(panels, METRICS.values(), strict=True):
        figures.tidy(axes, title, "step")
    panels[0].set_yscale("log")
    labels = ["stock softmax, a line for each seed", *list(names.values())[1:]]
    figure.legend(losses.lines[: len(names)], labels, loc="outside upper center", ncols=len(names), frameon=False)
    figures.save(figure, path)


def plot_backcopy(runs: Runs, names: dict[str, str], path: Path) -> None:
    figure = figures.new_figure(4.3 * len(names) + 4.8, 5)
    *maps, growth = figure.subplots(1, len(names) + 1)
    figure.suptitle("Only the rows in red need attention: they copy the symbol before. Where does the rest of it go?")
    for axes, run in zip(maps, runs, strict=False):
        image = _draw_map(
            axes, run, "Stock softmax" if run["arm"] == "stock" else f"With the ghost, {names[run['arm']]}"
        )
    figure.colorbar(image, ax=maps, label="share of a row's attention", fraction=0.03, pad=0.01)
    for index, run in enumerate(runs):
        places = {"first_token_attention": "first token"} | (
            {} if run["arm"] == "stock" else {"ghost_attention": "ghost"}
        )
        for (key, place), line in zip(places.items(), ("-", ":"), strict=False):
            label = f"{names[run['arm']]}: on the {place}" if index < len(names) else None
            steps, shares = _curve(run["measurements"], lambda found, key=key: found[key])
            growth.plot(steps, shares, line, color=_colour(names, run["arm"]), label=label)
    figures.tidy(growth, "How the sink grows, a line for each seed", "training step")
    growth.set(ylim=(-0.02, 1.02), ylabel="share of all attention")
    growth.legend(frameon=False, loc="upper left")
    figures.save(figure, path)


def _draw_map(axes: Any, run: Json, title: str) -> Any:
    tokens, weights = run["attention_map"]["tokens"], torch.tensor(run["attention_map"]["weights"])
    image = axes.imshow(weights, vmin=0, vmax=1, cmap="Blues", aspect="auto")
    axes.set_xticks(range(len(tokens) + 1), ["no ghost" if run["arm"] == "stock" else "ghost", "first", *tokens[1:]])
    axes.set_yticks(range(len(tokens)), ["first", *tokens[1:]])
    for label in axes.get_xticklabels()[:2]:
        label.set_rotation(90)
    for label in (label for label in axes.get_yticklabels() if label.get_text() in TRIGGERS):
        label.set(color="red", fontweight="bold")
    axes.axvline(0.5, color="grey", linewidth=0.8)
    axes.set_title(title, loc="left", fontsize=11)
    axes.set(xlabel="looks at this token", ylabel="this token")
    return image
