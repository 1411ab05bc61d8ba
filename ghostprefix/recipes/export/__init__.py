"""Bake the ghost into an ordinary checkpoint. docs/export.md says what the result can and cannot do."""

from .api import export

__all__ = ["export"]
