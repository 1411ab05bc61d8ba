"""Move a pretrained model's attention sink to the ghost. docs/handover.md has the recipe and its results."""

from .api import handover

__all__ = ["handover"]
