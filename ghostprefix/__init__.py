"""Give a model softmax_1 attention with one all-zero prefix token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import moved
from .errors import UnsupportedModelError
from .wrapping import patches

if TYPE_CHECKING:
    from .models.source import load as load
    from .recipes.attention import attention as attention
    from .recipes.experiment import experiment as experiment
    from .recipes.export import export as export
    from .recipes.finetune import finetune as finetune
    from .recipes.generate import generate as generate
    from .recipes.handover import handover as handover
    from .recipes.monitor import Monitor as Monitor
    from .recipes.monitor import MonitorCallback as MonitorCallback
    from .recipes.outliers import outliers as outliers
    from .recipes.quantize import quantize as quantize
    from .recipes.refit import refit as refit
    from .recipes.verify import verify as verify
    from .reference import QuietAttention as QuietAttention
    from .reference import softmax_one as softmax_one
    from .wrapping.api import disabled as disabled
    from .wrapping.api import is_wrapped as is_wrapped
    from .wrapping.api import unwrap as unwrap
    from .wrapping.api import wrap as wrap

# Imported on first use, so that `ghostprefix --help` does not wait for torch.
_RECIPES = "attention experiment export finetune generate handover outliers quantize refit verify".split()
_HOMES = {
    **{name: f"recipes.{name}" for name in _RECIPES},
    **dict.fromkeys(("disabled", "is_wrapped", "unwrap", "wrap"), "wrapping.api"),
    **dict.fromkeys(("QuietAttention", "softmax_one"), "reference"),
    **dict.fromkeys(("Monitor", "MonitorCallback"), "recipes.monitor"),
    "load": "models.source",
}
__all__ = ["UnsupportedModelError", *_HOMES]

patches.install()
moved.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
