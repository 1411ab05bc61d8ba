"""Explicit softmax_1, which the ghost is compared with. It shares no code with the ghost."""
