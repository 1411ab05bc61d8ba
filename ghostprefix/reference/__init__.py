"""Explicit softmax_1, the yardstick for the ghost. It shares no code with the ghost."""

from .attention import QuietAttention
from .softmax import softmax_one

__all__ = ["QuietAttention", "softmax_one"]
