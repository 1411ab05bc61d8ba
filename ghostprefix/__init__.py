"""Give a model softmax_1 attention with one all-zero prefix token."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UnsupportedModelError
from .saving import patches

if TYPE_CHECKING:
    from .api import disabled as disabled
    from .api import is_wrapped as is_wrapped
    from .api import unwrap as unwrap
    from .api import wrap as wrap
    from .exporting.export import export as export
    from .generating.generate import generate as generate
    from .measuring.attention import attention as attention
    from .measuring.monitor import Monitor as Monitor
    from .measuring.monitor import MonitorCallback as MonitorCallback
    from .measuring.outliers import outliers as outliers
    from .pretrained import load as load
    from .quantizing.quantize import quantize as quantize
    from .refitting.refit import refit as refit
    from .training.experiment.arms import experiment as experiment
    from .training.finetune import finetune as finetune
    from .training.handover import handover as handover
    from .verification.reference.attention import QuietAttention as QuietAttention
    from .verification.reference.softmax import softmax_one as softmax_one
    from .verification.verify import verify as verify

# Imported on first use, so that `ghostprefix --help` does not wait for torch.
_HOMES = {
    "load": "pretrained",
    "wrap": "api",
    "unwrap": "api",
    "disabled": "api",
    "is_wrapped": "api",
    "refit": "refitting.refit",
    "verify": "verification.verify",
    "QuietAttention": "verification.reference.attention",
    "softmax_one": "verification.reference.softmax",
    "finetune": "training.finetune",
    "handover": "training.handover",
    "experiment": "training.experiment.arms",
    "outliers": "measuring.outliers",
    "attention": "measuring.attention",
    "Monitor": "measuring.monitor",
    "MonitorCallback": "measuring.monitor",
    "export": "exporting.export",
    "quantize": "quantizing.quantize",
    "generate": "generating.generate",
}
__all__ = ["UnsupportedModelError", *_HOMES]


class _NamesInOldPickles:
    """Lets a pickle of an earlier release import the modules of ours that it names and that are gone."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name.startswith(f"{__name__}."):
            return import_module(".saving.migrations", __name__).GoneModule.find_spec(name)


patches.install()
sys.meta_path.append(_NamesInOldPickles())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
