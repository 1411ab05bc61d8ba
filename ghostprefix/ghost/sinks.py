"""An export to an engine's own sinks: a sink logit of ln n adds n to softmax's denominator, as n ghosts do."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ..errors import UnsupportedModelError
from .anatomy import Backbone, has_values
from .hooks import Hooks


def sinks_in(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if name.endswith(".sinks")]


def sink_limit(n: int) -> float:
    """A model that has been in half precision has ln n rounded, which is exact for n = 1."""
    return math.log(n) / 2**8


def sink_error(model: nn.Module, n: int) -> float:
    errors = [(sinks.detach().float() - math.log(n)).abs().max() for sinks in sinks_in(model)]
    return torch.stack([error.cpu() for error in errors]).max().item() if errors else math.inf


@contextmanager
def sinks_at(model: nn.Module, n: int) -> Iterator[None]:
    """For the block, and for all threads, they are ln n in float64. With `n=0` that is stock softmax."""
    with ExitStack() as undo:
        for sinks in sinks_in(model):
            undo.callback(setattr, sinks, "data", sinks.data)
            sinks.data = (
                torch.full_like(sinks, math.log(n), dtype=torch.float64) if n else torch.full_like(sinks, -math.inf)
            )
        yield


def attach(backbone: Backbone, n: int) -> None:
    """The model needs no ghost. Its sinks are frozen, so that training leaves it softmax_n."""
    all_sinks = sinks_in(backbone.module)
    if all(map(has_values, all_sinks)) and not sink_error(backbone.module, n) <= sink_limit(n):
        raise UnsupportedModelError(f"this export's sinks are no longer ln {n}, so it is not softmax_{n}.")
    for sinks in all_sinks:
        sinks.requires_grad_(False)
    OwnSinks(n).attach(backbone.module)


class OwnSinks(Hooks):
    """Only says that the model has its n."""
