"""Watch the attention weights of any model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tensors_in
from ..errors import InputError
from ..ghost import Inputs, borrowed, call, hooks_in, is_own, own_counts, paused, zero_tokens_by_name
from ..reference.swap import Observer, attention_by_hand, explicit_attention, explicit_softmax
from .sequences import TELLING, Sequences


def ghost_columns(model: nn.Module) -> dict[str, int]:
    """Return, by attention module, how many of the columns that `observing` shows are the ghost's."""
    return {name: 1 for name, _ in model.named_modules()} if is_own(model) else zero_tokens_by_name(model)


def by_head(weights: Tensor, rows: int) -> Tensor:
    """Return attention weights as [B, H, Q, K]. With fewer axes, the heads are folded into the `rows` of the batch."""
    weights = weights if weights.ndim > 2 else weights[:, None]
    batch = rows if weights.ndim == 3 and not len(weights) % rows else len(weights)
    return weights.reshape(batch, -1, *weights.shape[-2:])


def rows_in(model: nn.Module, inputs: Inputs) -> int:
    """Return how many rows example inputs have, and raise unless each is one whole sequence."""
    given = call(
        lambda *args, **kwargs: dict(zip(signature(model.forward).parameters, args, strict=False), **kwargs), inputs
    )
    first = next((x for x in tensors_in(given) if x.ndim > 1), torch.empty(1, 1))
    told = {name: x for name, x in given.items() if isinstance(x, Tensor) and TELLING.fullmatch(name)}
    found = Sequences.read(told, first, has_prefix=True)
    if not (found.is_readable and found.real.all()) or found.first[:, 1:].any():
        raise InputError("these inputs are padded or packed. Give rows of one sequence each, or use a `Monitor`.")
    return len(first)


@contextmanager
def observing(model: nn.Module, observer: Observer, example: Callable[[], Any]) -> Iterator[None]:
    """Show `observer` each attention's weights as the model is now, with the ghost's columns first.

    `example` calls the model, which finds the attention that a model of one's own computes by hand.
    """
    if not is_own(model):
        with explicit_softmax(model, 0, observer):
            yield
        return
    counts = own_counts(model)

    def with_the_rest(name: str, scores: Tensor, weights: Tensor) -> None:
        n = counts.get(model.get_submodule(name), 0)
        rest = (1 - weights.sum(-1, keepdim=True)).clamp(min=0) * (isinstance(n, Tensor) or n > 0)
        observer(name, scores, torch.cat([rest, weights], -1))

    with borrowed(model), paused(hooks_in(model)):
        sites = attention_by_hand(model, example)
    with paused(hooks_in(model)), explicit_attention(model, counts, with_the_rest, sites):
        yield
