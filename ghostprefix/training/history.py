"""A run's loss, step by step."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..output import figures
from ..output.files import write_json

FORMAT = 1
CURVE_FILE = "loss.png"
MONITORED = ("block_inf_norm", "block_kurtosis", "first_token_norm_ratio", "learned_n")
_LOGGED = ("step", "loss", "eval_loss", "learning_rate", "grad_norm", *MONITORED)


def write_history(log: list[dict[str, Any]], folder: Path) -> None:
    """Write the loss by step and its curve, from the Trainer's log."""
    steps = [{key: e[key] for key in _LOGGED if key in e} for e in log if "loss" in e or "eval_loss" in e]
    write_json(folder / "history.json", {"format": FORMAT, "history": steps})
    if not find_spec("matplotlib"):
        return
    figure = figures.new_figure(6.5, 3.5)
    axes = figure.subplots()
    for (key, label), colour in zip(
        {"loss": "training", "eval_loss": "held out"}.items(), figures.COLOURS, strict=False
    ):
        if points := [(entry["step"], entry[key]) for entry in steps if key in entry]:
            axes.plot(*zip(*points, strict=True), color=colour, marker=".", label=label)
            axes.legend(frameon=False)
    figures.tidy(axes, "Loss", "step")
    figures.save(figure, folder / CURVE_FILE)
