"""Step 2 of method.py: find the offsets to keys and values that put the ghost where the sink was."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .block import Block, Extras
from .shares import Offsets, Roles, added, by_reader, key_offset

_ITERATIONS = 10
_WORTH_REFINING = 0.8  # of the error; a smaller gain is a fit to these few tokens


def find_offsets(
    block: Block,
    states: Tensor,
    extras: Extras,
    roles: Roles,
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
    starts = [
        [(part / scales[r]).nan_to_num(0, 0, 0) for r, part in by_reader(block, guess).items()] for guess in guesses
    ]
    start = min(starts, key=lambda start: loss(start).item())
    steps = [step.clone().requires_grad_() for step in start]
    optimizer = torch.optim.LBFGS(steps, max_iter=_ITERATIONS, line_search_fn="strong_wolfe")
    optimizer.step(loss_with_gradient)
    if not loss(steps) < loss(start) + math.log(_WORTH_REFINING):
        steps = start
    return {reader: step * units[reader] for reader, step in zip(readers, steps, strict=True)}, errors(steps).mean(0)
