"""Move a pretrained model's attention sink to the ghost. docs/refit.md has the method and its results."""

from .api import SINK_STAYED, handover

__all__ = ["SINK_STAYED", "handover"]
