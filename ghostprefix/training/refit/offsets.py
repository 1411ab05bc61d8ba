"""Step 2 of method.py: find the offsets to keys and values that put the ghost where the sink was."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...models.activations import watching
from ...models.precision import in_double
from ...models.structure import weight_of
from ...reference.swap import explicit_softmax
from ...saved.wrapping import disabled
from .block import Block, Extras

Offsets = dict[nn.Module, Tensor]  # by the reader to whose output they are added
_SURE = 5.0  # log-odds beyond which a share counts as all or nothing
_ROUNDS = 12
_ITERATIONS = 10
_WORTH_REFINING = 0.8  # of the error; a smaller gain is a fit to these few tokens


def find_offsets(
    block: Block,
    states: Tensor,
    extras: Extras,
    roles: "Roles",
    *,
    wanted: Tensor,
    counted: Tensor,
    sinks: Offsets,
    scales: Offsets,
    shares: Callable[[], Tensor],
) -> tuple[Offsets, Tensor]:
    """Return the offsets, and the constant that attention's output then lacks to be `wanted`.

    `sinks` are the readers' mean outputs on sink tokens, and `scales` their spread on other tokens. `shares` gives
    the attention that the sinks get.
    """
    readers, writer = block.attention_readers, block.attention_writer
    units = {reader: is_shared * scales[reader] for reader, is_shared in by_reader(block, ~roles.is_query).items()}

    def errors(steps: list[Tensor]) -> Tensor:
        with added({reader: step * units[reader] for reader, step in zip(readers, steps, strict=True)}):
            return (wanted - block.watch(states, extras, [], [writer])[1][writer])[counted]

    def loss(steps: list[Tensor]) -> Tensor:
        return errors(steps).var(0, correction=0).sum().clamp(min=1e-30).log()

    def loss_with_gradient() -> Any:
        optimizer.zero_grad()
        (value := loss(steps)).backward()
        return value

    sink = torch.cat([sinks[reader] for reader in readers]).nan_to_num(0, 0, 0)
    guesses = [0 * sink, -sink]
    if roles.is_free.any():
        guesses.append(key_offset(block, states, extras, shares(), counted, roles.is_free).where(roles.is_key, -sink))
    starts = [[(x / scales[r]).nan_to_num(0, 0, 0) for r, x in by_reader(block, guess).items()] for guess in guesses]
    start = min(starts, key=lambda start: loss(start).item())
    steps = [step.clone().requires_grad_() for step in start]
    optimizer = torch.optim.LBFGS(steps, max_iter=_ITERATIONS, line_search_fn="strong_wolfe")
    optimizer.step(loss_with_gradient)
    if not loss(steps) < loss(start) + math.log(_WORTH_REFINING):
        steps = start
    return {reader: step * units[reader] for reader, step in zip(readers, steps, strict=True)}, errors(steps).mean(0)


def added(offsets: Offsets) -> Any:
    return watching(offsets, lambda reader, output: output + offsets[reader])


def causal_scores(block: Block, states: Tensor, extras: Extras) -> Tensor:
    """[B, H, T, T], without the ghost."""
    seen: list[Tensor] = []
    with disabled(block.module), explicit_softmax(block.module, 0, lambda _, scores, weights: seen.append(scores)):
        block.watch(states, extras, [block.attention_writer], [])
    length = states.shape[1]
    scores = torch.cat(seen).reshape(len(states), -1, length, length)
    return scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf)


def by_reader(block: Block, joined: Tensor) -> Offsets:
    readers = block.attention_readers
    return dict(zip(readers, joined.split([len(weight_of(reader)) for reader in readers]), strict=True))


@dataclass
class Roles:
    """Of the readers' joined outputs."""

    is_query: Tensor
    is_key: Tensor
    is_free: Tensor  # a key that is the same at every position

    @classmethod
    @torch.enable_grad()
    def of(cls, block: Block, states: Tensor, extras: Extras) -> "Roles":
        """Scores tell them in any fused layout. Attention's output would not, where softmax has saturated."""
        probes = _probes(block, states[:1])
        with added(probes):
            scores = causal_scores(block, states[:1], extras)[0, :, -1].sum(0)
        first, other = _gradient(scores[0], probes)[0], _gradient(scores[-2], probes)[0, -2]
        is_key = first[0] != 0
        return cls(first[-1] != 0, is_key, is_key & ((first[0] - other).abs() <= 1e-6 * other.abs()))


def key_offset(block: Block, states: Tensor, extras: Extras, shares: Tensor, counted: Tensor, free: Tensor) -> Tensor:
    """For the readers' joined outputs, where `free`. `shares` are the ghost's due, [B, H, T]."""
    probes = _probes(block, states)
    with torch.enable_grad():
        with added(probes):
            scores = causal_scores(block, states, extras)
        own = scores.diagonal(0, 2, 3).sum((0, 2))  # its gradient to a token's key is that token's query
        queries = torch.stack([_gradient(head, probes)[counted][:, free] for head in own])  # [H, N, F]
    totals, shares = (in_double(x.detach().transpose(0, 1)[:, counted]) for x in (scores.logsumexp(-1), shares))
    offset, owners = totals.new_zeros(int(free.sum())), queries.any(1).to(totals.device)
    for part in owners.unique(dim=0):  # the heads that share a key
        heads = (owners == part).all(1)
        features = in_double(queries[heads.to(queries.device)])[..., part].flatten(0, 1)
        offset[part] = _regress(features, totals[heads].flatten(), shares[heads].flatten())
    return states.new_zeros(free.shape).masked_scatter(free, offset.float().to(states.device))


def _regress(queries: Tensor, totals: Tensor, shares: Tensor) -> Tensor:
    """Least squares on the log-odds, which do not count the part of an error that lies beyond `_SURE`."""
    wanted = -shares.clamp(0, 1).logit().clamp(-_SURE, _SURE)
    gram = queries.T @ queries
    gram.diagonal().mul_(1 + 1e-12).add_(1e-30)
    goal = wanted
    for _ in range(_ROUNDS):
        offset = torch.linalg.solve(gram, queries.T @ (goal - totals))
        reached = totals + queries @ offset
        goal = reached.where((wanted.abs() == _SURE) & (reached * wanted > _SURE**2), wanted)
    return offset


def _probes(block: Block, states: Tensor) -> Offsets:
    """An offset of zero for each token."""
    readers = block.attention_readers
    return {reader: states.new_zeros(*states.shape[:2], len(weight_of(reader))).requires_grad_() for reader in readers}


def _gradient(value: Tensor, probes: Offsets) -> Tensor:
    return torch.cat(torch.autograd.grad(value, list(probes.values()), retain_graph=True, materialize_grads=True), -1)
