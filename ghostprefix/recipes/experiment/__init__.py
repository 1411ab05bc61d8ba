"""Miller's test: train the same model with stock softmax and with the ghost, over several seeds."""

from .api import experiment

__all__ = ["experiment"]
