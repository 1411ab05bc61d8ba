"""Outliers, attention sinks and the cost of quantization. docs/outliers.md defines every figure."""

from .api import compare_outliers, outliers
from .measuring import measure
from .tables import tables

__all__ = ["compare_outliers", "measure", "outliers", "tables"]
