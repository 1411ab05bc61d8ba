"""Watch the attention weights of any model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ghost import Inputs, call, copy_of, hooks_in, is_own, own_counts, paused, zero_tokens_by_name
from ..internals import tensors_in
from ..running import evaluating
from ..verification.account import account_of, swap_in
from ..verification.reference.swap import explicit_softmax
from .sequences import TELLING, Sequences

# Gets an attention's name, its weight on the ghost as [B, H, Q], and its weights on the tokens as [B, H, Q, K].
See = Callable[[str, Tensor, Tensor], None]


@contextmanager
def observing(model: nn.Module, see: See, example: Inputs, rows: int = 1) -> Iterator[None]:
    """Show `see` each attention's weights, for the real tokens of a batch of `rows`.

    The `example` inputs find the attention that a model of one's own computes by hand.
    """
    ghosts, counts = zero_tokens_by_name(model), own_counts(model)

    def in_transformers(name: str, scores: Tensor, weights: Tensor) -> None:
        if name in ghosts:
            count = ghosts[name]
            weights = _by_head(weights, rows)[:, :, count - weights.shape[-1] :]  # without the ghost's own rows
            see(name, weights[..., :count].sum(-1), weights[..., count:])

    def in_own(name: str, scores: Tensor, weights: Tensor) -> None:
        weights, n = _by_head(weights, rows), counts.get(model.get_submodule(name), 0)
        rest = (1 - weights.sum(-1)).clamp(min=0)
        see(name, rest if isinstance(n, Tensor) or n else torch.zeros_like(rest), weights)

    if is_own(model):
        account = account_of(model, example)
        with_ghost = {path for (path, _), entry in account.items() if entry.has_ghost}
        by_hand = {site for site, entry in account.items() if entry.has_ghost or entry.is_attention}
        stock = {site for site, entry in account.items() if not entry.has_ghost and site[0] in with_ghost}
        for path, _ in account.keys() - stock:
            counts[model.get_submodule(path)] = counts.get(model.get_submodule(path), 0) if path in with_ghost else 0
        with paused(hooks_in(model)), swap_in(model, counts, by_hand=by_hand, stock=stock, observer=in_own):
            yield
    else:
        with explicit_softmax(model, 0, in_transformers):
            yield


@torch.no_grad()
def observe(model: nn.Module, inputs: Inputs, see: See, during: Any = None) -> None:
    """Call a model on a copy of `inputs`, within the context `during`, and show `see` each attention's weights."""
    with evaluating(model), observing(model, see, inputs, _rows_in(model, inputs)), during or nullcontext():
        call(model, copy_of(inputs, model))


def _by_head(weights: Tensor, rows: int) -> Tensor:
    """Return attention weights as [B, H, Q, K]. With fewer axes, the heads are folded into the `rows` of the batch."""
    weights = weights if weights.ndim > 2 else weights[:, None]
    batch = rows if weights.ndim == 3 and not len(weights) % rows else len(weights)
    return weights.reshape(batch, -1, *weights.shape[-2:]).float()


def _rows_in(model: nn.Module, inputs: Inputs) -> int:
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
