"""Outliers, attention sinks and the cost of quantization. docs/outliers.md defines every figure."""

from .api import outliers

__all__ = ["outliers"]
