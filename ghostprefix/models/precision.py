"""Apple's MPS has no float64, so that arithmetic moves to the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

WITHOUT_FLOAT64 = ("mps",)


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


@contextmanager
def where_float64_is(model: nn.Module) -> Iterator[None]:
    own = next(model.parameters()).device
    with ExitStack() as undo:
        if (other := float64_device(own)) != own:
            undo.callback(model.to, own)
            model.to(other)
        yield
