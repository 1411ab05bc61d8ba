"""Move a model's attention sink to the ghost by least squares. docs/handover.md says how."""

from .adapters import set_aside
from .attempt import Outcome, refit_if_better
from .layers import obstacle
from .regression import weight_of

__all__ = ["Outcome", "obstacle", "refit_if_better", "set_aside", "weight_of"]
