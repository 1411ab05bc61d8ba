"""Move a model's attention sink to the ghost by least squares. docs/handover.md says how."""

from .layers import obstacle, refit

__all__ = ["obstacle", "refit"]
