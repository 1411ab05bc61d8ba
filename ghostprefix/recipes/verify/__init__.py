"""The proof that a model under the ghost equals explicit softmax_1."""

from .api import verify
from .report import Check, Report

__all__ = ["Check", "Report", "verify"]
