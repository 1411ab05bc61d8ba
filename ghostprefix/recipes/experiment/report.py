"""The experiment's table, report and figure."""

from pathlib import Path
from typing import Any

from ...output import figures
from ...output.tables import markdown_table
from ...output.text import number, printable
from ...saved.record import formula
from .analysis import CONFIDENCE, INHERITED_SHARE, METRICS


def rows(results: dict[str, Any]) -> list[list[str]]:
    table = [["", "stock", "ghost", "difference", "interval", "verdict"]]
    for key, row in results["comparison"].items():
        interval = " to ".join(map(number, row["interval"] or [None]))
        means = (number(row[column]) for column in ("stock", "ghost", "difference"))
        table.append([METRICS[key][0], *means, interval, row["verdict"]])
    for other in results.get("also", ()):
        table += [[""] * 6, [other["name"], *rows(other)[0][1:]], *rows(other)[1:]]
    return table


def markdown(results: dict[str, Any]) -> str:
    settings = results["settings"]
    table = markdown_table(rows(results), align="lrrrrl")
    shown = "\n".join(f"    {key}: {printable(str(value), keep='')}" for key, value in settings.items())
    return f"""\
# Stock softmax against {formula(settings["n"], settings["learn_n"])}

**Verdict: {results["verdict"]}.**

{table}

Each seed trains two models from the same weights, in the same data order. Figures are means over the seeds, on
held-out text after the last step. A difference is ghost minus stock. The intervals are Student's t on the paired
differences, widened to hold together at {CONFIDENCE:.0%}. They cover the choice of seed, and say nothing of other
data, longer training or larger models. A difference of which {INHERITED_SHARE:.0%} or more was there at step 0 is
marked "already before training".

![Loss and statistics through training](figure.png)

## Settings

{shown}
"""


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    figure = figures.new_figure(14.5, 6)
    losses, *panels = figure.subplots(2, 4).flat
    arms = list(dict.fromkeys(run["arm"] for run in runs))
    for run in runs:
        colour = figures.COLOURS[arms.index(run["arm"]) % len(figures.COLOURS)]
        style = {"color": colour, "linewidth": 1.1, "alpha": 0.8}
        losses.plot(*([entry[key] for entry in run["losses"]] for key in ("step", "loss")), label=run["arm"], **style)
        for axes, (_, value) in zip(panels, METRICS.values(), strict=True):
            steps = [found["step"] for found in run["measurements"]]
            axes.plot(steps, [value(found) for found in run["measurements"]], marker=".", **style)
    figures.tidy(losses, "training loss", "step")
    for axes, (title, _) in zip(panels, METRICS.values(), strict=True):
        figures.tidy(axes, title, "step")
    panels[0].set_yscale("log")
    labels = ["stock softmax, a line for each seed", *arms[1:]]
    figure.legend(losses.lines[: len(arms)], labels, loc="outside upper center", ncols=len(arms), frameon=False)
    figures.save(figure, path)
