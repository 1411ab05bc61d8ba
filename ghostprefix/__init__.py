"""Give a transformers model softmax_1 attention with one all-zero prefix token."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import plugins
from .errors import UnsupportedModelError

if TYPE_CHECKING:
    from .ghost import disabled, is_wrapped, unwrap, wrap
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
    **dict.fromkeys(("disabled", "is_wrapped", "unwrap", "wrap"), "ghost"),
    **dict.fromkeys(("QuietAttention", "softmax_one"), "reference"),
    "load": "models.source",
}
# Programs and pickles may name these modules.
_MOVED = {
    "checkpoint": "models.source",
    "distillation": "recipes.handover",
    "exporting": "recipes.export",
    "measurement": "recipes.outliers",
    "verification": "recipes.verify",
    "verification.report": "recipes.verify.report",
}


plugins.install()


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__all__":  # tools that inspect every module must not import torch
            raise AttributeError(name)
        return getattr(import_module(f".{_MOVED[self.__name__.partition('.')[2]]}", __name__), name)


sys.modules.update({f"{__name__}.{old}": _Moved(f"{__name__}.{old}") for old in _MOVED})


def __getattr__(name: str) -> Any:
    if name in _MOVED:
        return sys.modules[f"{__name__}.{name}"]
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
