"""Draw and save figures, and show results in a notebook. matplotlib is an extra, so it is imported late."""

import io
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import InputError, imported
from ..options import Json, Name
from .files import require_writable, writing
from .text import printable

# Okabe and Ito's palette, which people with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_FORMATS = (".png", ".svg", ".pdf")


def require_figure_path(name: Name | None) -> None:
    """Raise now, and not after the work is done, if a figure is wanted and could not be written."""
    if name is None:
        return
    path = Path(name)
    imported("matplotlib", "plot", "a figure")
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


def save(figure: Any, name: Name) -> None:
    path = Path(name)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)


def shown_in_notebooks(result: Json, text: Callable[[Json], str], figure: Callable[[Json], Any]) -> Json:
    """Return `result`, which under IPython displays as `text` and `figure` make it.

    Elsewhere it stays a plain `dict`, because some writers, such as `yaml.safe_dump`, take no subclass. `figure`
    returns a matplotlib figure, the bytes of a PNG, or None.
    """
    ipython: Any = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        return result

    class Shown(Json):
        def _ipython_display_(self) -> None:
            ipython.display.display({"text/plain": text(self)}, raw=True)
            if find_spec("matplotlib") and (drawn := figure(self)) is not None:
                ipython.display.display(ipython.display.Image(_as_png(drawn)))

        def __reduce__(self) -> Any:
            return dict, (dict(self),)

    return Shown(result)


def _as_png(figure: Any) -> bytes:
    if isinstance(figure, bytes):
        return figure
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
