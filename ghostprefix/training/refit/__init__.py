"""Move a model's attention sink to the ghost by least squares. method.py has the method from end to end."""

from ...models.structure import weight_of
from .adapters import UndoDecay, first_matrices, set_aside
from .attempt import Outcome, refit_if_better
from .method import obstacle

__all__ = ["Outcome", "UndoDecay", "first_matrices", "obstacle", "refit_if_better", "set_aside", "weight_of"]
