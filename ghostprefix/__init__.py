"""Give any transformers decoder softmax_1 attention with one all-zero prefix token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UnsupportedModelError

if TYPE_CHECKING:
    from .checkpoint import load
    from .distillation import handover
    from .exporting import export
    from .ghost import disabled, is_wrapped, unwrap, wrap
    from .measurement import outliers
    from .reference import QuietAttention, softmax_one
    from .verification import verify

__all__ = [
    "QuietAttention",
    "UnsupportedModelError",
    "disabled",
    "export",
    "handover",
    "is_wrapped",
    "load",
    "outliers",
    "softmax_one",
    "unwrap",
    "verify",
    "wrap",
]

# Imported on first use, so that `ghostprefix --help` does not wait for torch.
_HOMES = {
    "QuietAttention": "reference",
    "disabled": "ghost",
    "export": "exporting",
    "handover": "distillation",
    "is_wrapped": "ghost",
    "load": "checkpoint",
    "outliers": "measurement",
    "softmax_one": "reference",
    "unwrap": "ghost",
    "verify": "verification",
    "wrap": "ghost",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
