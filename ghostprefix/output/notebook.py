"""Show a result in a notebook as its command prints it."""

import io
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

Result = dict[str, Any]


def shown_in_notebooks(result: Result, text: Callable[[Result], str], figure: Callable[[Result], Any]) -> Result:
    """Return `result`, which under IPython displays as `text` and `figure` make it.

    Elsewhere it stays a plain `dict`, because some writers, such as `yaml.safe_dump`, take no subclass. `figure`
    returns a matplotlib figure, the bytes of a PNG, or None.
    """
    ipython: Any = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        return result

    class Shown(Result):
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
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()
