"""What the figures share. matplotlib is an extra, so nothing imports it until a figure is wanted."""

from pathlib import Path
from typing import Any

from ..errors import InputError, require_extra
from .files import require_writable, writing
from .text import printable

# Okabe and Ito's palette, which people with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_FORMATS = (".png", ".svg", ".pdf")


def require_figure_path(path: Path) -> None:
    require_extra("matplotlib", "plot", "a figure")
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise InputError(f"cannot draw to {path}: name a file that ends in {', '.join(_FORMATS)}.")
    require_writable(path.parent)


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def label(text: str) -> str:
    """Escape text for a figure.

    matplotlib reads `$` as mathematics, and leaves a label that starts with `_` out of the legend.
    """
    text = printable(text, keep="").replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def tidy(axes: Any, title: str, xlabel: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(xlabel)
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def save(figure: Any, path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
