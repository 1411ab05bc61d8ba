"""Find the offsets to keys and values that put the ghost where the sink was.

Subtracting the sink's key from every key leaves softmax as it was, and makes the sink's key zero. Subtracting its
value from every value makes its value zero, and takes a constant from the output. The sink is then the ghost.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .block import Block, Extras
from .regression import weight_of

Offsets = dict[nn.Module, Tensor]  # by the reader to whose output they are added
_ITERATIONS = 10
_WORTH_REFINING = 0.8  # of the error; a smaller gain is a fit to these few tokens


def find_offsets(
    block: Block, states: Tensor, extras: Extras, *, wanted: Tensor, counted: Tensor, sinks: Offsets, scales: Offsets
) -> tuple[Offsets, Tensor]:
    """Returns the offsets, and the constant that attention's output then lacks to be `wanted`.

    `sinks` are the readers' mean outputs on sink tokens, and `scales` their spread on other tokens.
    The search starts from the sinks, or from zero if that is better, and refines because rotary positions turn
    part of a key, and a layer may have several sinks or none.
    """
    readers, writer = block.attention_readers, block.attention_writer
    units = {
        reader: is_shared * scales[reader] for reader, is_shared in _keys_and_values(block, states, extras).items()
    }

    def errors(steps: list[Tensor]) -> Tensor:
        with _added({reader: step * units[reader] for reader, step in zip(readers, steps, strict=True)}):
            return (wanted - block.watch(states, extras, [], [writer])[1][writer])[counted]

    def loss(steps: list[Tensor]) -> Tensor:
        return errors(steps).var(0, correction=0).sum().clamp(min=1e-30).log()

    def loss_with_gradient() -> Any:
        optimizer.zero_grad()
        (value := loss(steps)).backward()
        return value

    starts = [[(-share * sinks[reader] / scales[reader]).nan_to_num(0, 0, 0) for reader in readers] for share in (0, 1)]
    start = min(starts, key=lambda start: loss(start).item())
    steps = [step.clone().requires_grad_() for step in start]
    optimizer = torch.optim.LBFGS(steps, max_iter=_ITERATIONS, line_search_fn="strong_wolfe")
    optimizer.step(loss_with_gradient)
    if not loss(steps) < loss(start) + math.log(_WORTH_REFINING):
        steps = start
    return {reader: step * units[reader] for reader, step in zip(readers, steps, strict=True)}, errors(steps).mean(0)


@torch.enable_grad()
def _keys_and_values(block: Block, states: Tensor, extras: Extras) -> Offsets:
    """Which of each reader's outputs affect a later token. That tells them from queries in any fused layout."""
    writer = block.attention_writer

    probes = {reader: states.new_zeros(len(weight_of(reader))).requires_grad_() for reader in block.attention_readers}
    with _added(probes, skip_last=True):
        last = block.watch(states[:1], extras, [], [writer])[1][writer][0, -1]
    gradients = torch.autograd.grad(last.square().sum(), list(probes.values()))
    return {reader: gradient != 0 for reader, gradient in zip(probes, gradients, strict=True)}


@contextmanager
def _added(offsets: Offsets, *, skip_last: bool = False) -> Iterator[None]:
    def add(reader: nn.Module, args: Any, output: Tensor) -> Tensor:
        moved = output + offsets[reader]
        return torch.cat([moved[:, :-1], output[:, -1:]], 1) if skip_last else moved

    with ExitStack() as hooks:
        for reader in offsets:
            hooks.enter_context(reader.register_forward_hook(add))
        yield
