"""Give a transformers model softmax_1 attention with one all-zero prefix token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import moved
from .errors import UnsupportedModelError
from .saved import patches

if TYPE_CHECKING:
    from .models.source import load
    from .recipes.attention import attention
    from .recipes.experiment import experiment
    from .recipes.export import export
    from .recipes.finetune import finetune
    from .recipes.generate import generate
    from .recipes.handover import handover
    from .recipes.outliers import outliers
    from .recipes.quantize import quantize
    from .recipes.refit import refit
    from .recipes.verify import verify
    from .reference import QuietAttention, softmax_one
    from .saved.wrapping import disabled, is_wrapped, unwrap, wrap

__all__ = [
    "QuietAttention",
    "UnsupportedModelError",
    "attention",
    "disabled",
    "experiment",
    "export",
    "finetune",
    "generate",
    "handover",
    "is_wrapped",
    "load",
    "outliers",
    "quantize",
    "refit",
    "softmax_one",
    "unwrap",
    "verify",
    "wrap",
]

# Imported on first use, so that `ghostprefix --help` does not wait for torch. A command is in its recipe.
_HOMES = {
    **{name: f"recipes.{name}" for name in __all__},
    **dict.fromkeys(("disabled", "is_wrapped", "unwrap", "wrap"), "saved.wrapping"),
    **dict.fromkeys(("QuietAttention", "softmax_one"), "reference"),
    "load": "models.source",
}

patches.install()
moved.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return moved.find(__name__, name)
    globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
