"""An export to an engine's own sinks: a sink logit of ln n adds n to softmax's denominator, as n ghosts do."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ..errors import UnsupportedModelError
from ..ghost import Backbone, N
from ..ghost.hooks import Hooks
from ..ghost.transformers.anatomy import has_values
from .record import Record


def sinks_in(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if name.endswith(".sinks")]


def sink_logit(n: float) -> float:
    """Return ln n. For n = 0 it is a number far below any score, because engines refuse an infinite weight."""
    return math.log(n) if n else -(2.0**13)


def _with_n(model: nn.Module, n: N) -> list[tuple[nn.Parameter, float]]:
    every = sinks_in(model)
    return list(zip(every, n if isinstance(n, tuple) else [n] * len(every), strict=False))


def sink_limit(n: N) -> float:
    """Return how far a sink may be from ln n, which half precision rounds unless n is 1."""
    return max(abs(math.log(x)) for x in (n if isinstance(n, tuple) else [n]) if x) / 2**8


def sink_error(model: nn.Module, n: N) -> float:
    errors = [(sinks.detach().float() - sink_logit(x)).abs().max().cpu() for sinks, x in _with_n(model, n)]
    return torch.stack(errors).max().item() if errors else math.inf


@contextmanager
def sinks_at(model: nn.Module, n: N | None) -> Iterator[None]:
    """Set the model's sinks to ln n in float64 for the block, in all threads.

    0 is stock softmax, and None leaves them.
    """
    with ExitStack() as undo:
        for sinks, x in () if n is None else _with_n(model, n):
            undo.callback(setattr, sinks, "data", sinks.data)
            sinks.data = torch.full_like(sinks, math.log(x) if x else -math.inf, dtype=torch.float64 if x else None)
        yield


def attach(backbone: Backbone, record: Record) -> None:
    """Check an export's sinks, and freeze them unless n is learned, so that training leaves it softmax_n."""
    fixed, n = [] if record.learn_n else sinks_in(backbone.module), record.n
    if not record.learn_n and all(map(has_values, fixed)) and not sink_error(backbone.module, n) <= sink_limit(n):
        raise UnsupportedModelError(f"this export's sinks are no longer ln {n}, so it is not {record.formula}.")
    for sinks in fixed:
        sinks.requires_grad_(False)
    OwnSinks(n).attach(backbone.module)


class OwnSinks(Hooks):
    """Marks a model whose own sinks give it its n. It changes no call."""
