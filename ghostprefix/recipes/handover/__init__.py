"""Move a pretrained model's attention sink to the ghost. docs/refit.md has the method and its results."""

from .api import handover

__all__ = ["handover"]
