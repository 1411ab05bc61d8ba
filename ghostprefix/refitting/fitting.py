"""Fit the biases of one attention by L-BFGS, so that under the ghost it gives what a teacher's attention gave."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..ghost import unpaused
from ..internals import Function, Tensors
from ..options import Json
from ..running import watching
from .anatomy import Attention
from .closed_form import slowness

_FREE_REACH = 256  # channels that turn faster than this allows are left alone
_EXACT = 1e-4  # an error below this share of the output is rounding
_LOSS_SCALE = 1024  # keeps gradients within float16's range


@dataclass
class Call:
    """One call of an attention, with the output that its teacher gave."""

    arguments: Json
    expected: Tensor
    weights: Tensor  # of each token's error, [B, T]
    projected: dict[nn.Module, Tensor] = field(default_factory=dict)  # the outputs that no bias can change


@contextmanager
def calling(module: nn.Module, forward: Function) -> Iterator[None]:
    """Have a module call `forward` in place of its own for the block. Its hooks still run."""
    own = vars(module).get("forward")  # accelerate gives an offloaded module one
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own


def states_of(output: Any) -> Tensor:
    return (output if isinstance(output, Tensor) else output[0]).float()


@torch.enable_grad()
def fitted_biases(
    attention: Attention,
    start: Tensors,
    calls: list[Call],
    iterations: int,
    penalty: float,
    *,
    frees_values: bool = False,
) -> Tensors:
    """Return the biases that bring an attention nearest to its teacher, at a `penalty` times their squared change.

    Those of the queries and the keys are free, and with `frees_values` that of the values too.
    """
    device, makers = calls[0].expected.device, (attention.query_maker, attention.key_maker)
    fixed = {name: start[name].to(device) for name in attention.places if name in start}
    masks = [
        (maker.output_bias, maker.as_bias(slowness(frequencies, _FREE_REACH) * is_its_own).to(device))
        for maker, frequencies, is_its_own in zip(
            makers, attention.turning, (attention.is_query, attention.is_key), strict=True
        )
    ]
    if frees_values:
        masks.append((attention.value_maker.output_bias, attention.is_value.float().flatten().to(device)))
    steps = [torch.zeros_like(mask, requires_grad=True) for _, mask in masks]

    def biases() -> Tensors:
        made = dict(fixed)
        for (name, mask), step in zip(masks, steps, strict=True):
            made[name] = made.get(name, 0) + mask * step
        if frees_values:  # the output loses what the values gain, so that only the ghost's value moves
            made[attention.reader.restoring_bias] = made[attention.reader.restoring_bias] - attention.written_by(
                steps[2]
            )
        return made

    def error() -> Tensor:
        # A distance and not its square, which a few tokens that no bias can serve would rule.
        current = biases()
        distances = ((run_with(attention, call, current) - call.expected).norm(dim=-1) * call.weights for call in calls)
        return torch.stack([distance.sum() for distance in distances]).sum()

    first_error = error().item()
    if not first_error > _EXACT * calls[0].expected[:, 1:].norm(dim=-1).mean():
        return {}

    def loss_and_gradients() -> Tensor:
        loss = error() / first_error + penalty * sum(step.square().sum() for step in steps)
        gradients = torch.autograd.grad(_LOSS_SCALE * loss, steps)  # and none of a weight
        for step, gradient in zip(steps, gradients, strict=True):
            step.grad = gradient.nan_to_num(0, 0, 0) / _LOSS_SCALE
        return loss.detach()

    torch.optim.LBFGS(steps, max_iter=iterations, line_search_fn="strong_wolfe").step(loss_and_gradients)
    return {name: bias.detach() for name, bias in biases().items()} if error() < first_error else {}


def run_with(attention: Attention, call: Call, biases: Tensors) -> Tensor:
    """Return an attention's output under the ghost, with these biases. Its first projections are computed only once."""

    def project(module: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if module not in call.projected:
            call.projected[module] = forward(*args, **kwargs).detach()
        return call.projected[module]

    def add(bias: Tensor, module: nn.Module, states: Tensor) -> Tensor:
        return states + bias.to(states.dtype)

    with ExitStack() as undo, unpaused():
        for module in attention.projections:
            undo.enter_context(calling(module, partial(project, module, module.forward)))
        for name, bias in biases.items():
            is_input = name.endswith("input_bias")
            undo.enter_context(watching([attention.places[name]], partial(add, bias), inputs=is_input))
        return states_of(attention.module(**call.arguments))
