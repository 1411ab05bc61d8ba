"""A model in 8 bits throughout, for ONNX Runtime. docs/quantize.md has the method."""

from .api import quantize
from .report import summary

__all__ = ["quantize", "summary"]
