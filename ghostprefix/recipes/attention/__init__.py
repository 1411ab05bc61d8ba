"""Where heads stay quiet: how much of its attention each token gives the ghost."""

from .api import attention
from .report import tables

__all__ = ["attention", "tables"]
