"""Fit the biases of each attention's queries and keys, so that under the ghost it gives what it gave behind the sink.

The closed form keeps only the slow channels of the sink's key, so a text's first tokens lack the token before them. The
teacher is the stock model behind the sink's token. As it runs, each attention is called again on the same input, with
the ghost in place of that token, and L-BFGS lowers the distance between the two outputs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..api import disabled
from ..errors import UnsupportedModelError
from ..ghost import Refit, parameters_of, unpaused
from ..internals import Function, Tensors
from ..options import Json
from ..running import watching
from .anatomy import Attention
from .closed_form import slowness
from .texts import Texts

_LONG_ROWS, _LONG = 8, 72
_SHORT_ROWS, _SHORT, _SHORT_WEIGHT = 96, 2, 0.3  # a first token that is fitted badly becomes a sink again
_ROWS_WITH_GAPS, _PIECES = 5, 4
_FIRST_STEPS, _LAST_STEPS = 40, 6  # in the first and the last layer. Later layers magnify an early one's error.
_FREE_REACH = 256  # channels that turn faster than this allows are left alone
_PENALTY = 1e-4  # times the squared change
_EXACT = 1e-4  # an error below this share of the output is rounding
_LOSS_SCALE = 1024  # keeps gradients within float16's range


@dataclass
class _Call:
    """One call of an attention by the teacher, changed so that no token sees the sink's."""

    arguments: Json
    expected: Tensor
    weights: Tensor  # of each token's error, [B, T]
    projected: dict[nn.Module, Tensor] = field(default_factory=dict)  # the outputs that no bias can change


@dataclass
class _Batch:
    """Rows to fit on, behind the sink's token. Those with gaps in their positions stand in for long texts."""

    ids: Tensor
    positions: Tensor
    crowding: Tensor  # added to the scores, so that a token before a gap weighs as much as all that the gap leaves out
    weight: float

    @classmethod
    def of(cls, ids: Tensor, weight: float, longest: int = 0) -> "_Batch":
        """Make a batch. Its first rows get gaps in their positions, which stretch them to `longest` tokens or fewer."""
        (rows, length), generator = ids.shape, torch.Generator().manual_seed(0)
        gaps = torch.zeros(rows, _PIECES)  # after each piece
        for row in range(_ROWS_WITH_GAPS if longest else 0):
            shares = torch.rand(_PIECES - 1, generator=generator) + 0.2
            gaps[row, :-1] = (shares / shares.sum() * (longest - length) ** (1 - row / (2 * _ROWS_WITH_GAPS))).floor()
        piece = torch.arange(length) * _PIECES // length
        positions = torch.arange(length) + (gaps.cumsum(1) - gaps)[:, piece].long()
        crowding = (gaps[:, piece] * _PIECES / length).log1p()[:, None, None] * (piece[:, None] > piece)
        crowding[..., 0] = 0
        return cls(ids, positions.to(ids.device), crowding, weight)


def fit(
    model: Any, attentions: list[Attention], start: Refit, texts: Texts, token: int, advance: Callable[[], None]
) -> Refit:
    """Return a refit whose biases are fitted, given the closed form for the sink `token`."""
    span, changes = max(attention.span for attention in attentions), dict(start.changes)

    def behind_the_sink(ids: Tensor) -> Tensor:
        return F.pad(start.as_read(ids[:, : span - 1]), (1, 0), value=token).to(model.device)

    batches = [
        _Batch.of(behind_the_sink(texts.beginnings(_SHORT_ROWS, _SHORT)), _SHORT_WEIGHT),
        _Batch.of(behind_the_sink(texts.rows(_LONG_ROWS, _LONG)), 1.0, longest=span),
    ]
    calls: dict[nn.Module, list[_Call]] = {attention.module: [] for attention in attentions}

    def teach(batch: _Batch, attention: Attention, forward: Function, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters_of(attention.module), args, strict=False)) | kwargs
        mask = arguments.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 4 or not mask.is_floating_point():
            raise UnsupportedModelError("its attention takes no mask that could hide the sink")
        mask = mask + batch.crowding.to(mask)
        output = forward(**arguments | {"attention_mask": mask})
        arguments["attention_mask"] = F.pad(mask[..., 1:], (1, 0), value=torch.finfo(mask.dtype).min)
        counts = (batch.positions > 0) & (batch.positions < attention.span)  # a sliding layer sees no further
        weights = (batch.weight * counts / counts.sum()).to(mask.device)
        calls[attention.module].append(_Call(arguments, _states(output).clone(), weights))
        if batch is batches[-1]:  # fitted here, while this layer is on the device
            depth = [*calls].index(attention.module) / len(calls)
            iterations = round(_FIRST_STEPS * (_LAST_STEPS / _FIRST_STEPS) ** depth)
            with _calling(attention.module, forward):
                changes.update(_fitted_biases(attention, changes, calls[attention.module], iterations))
            calls[attention.module].clear()
            advance()
        return output

    for batch in batches:
        with ExitStack() as undo, disabled(model):
            for each in attentions:
                undo.enter_context(_calling(each.module, partial(teach, batch, each, each.module.forward)))
            # Without a mask, transformers would take each gap for the start of another text.
            inputs = {"position_ids": batch.positions, "attention_mask": torch.ones_like(batch.ids)}
            model.base_model(input_ids=batch.ids, **inputs, use_cache=False)
    return Refit(changes)


@contextmanager
def _calling(module: nn.Module, forward: Function) -> Iterator[None]:
    """Have a module call `forward` in place of its own for the block. Its hooks still run."""
    own = vars(module).get("forward")  # accelerate gives an offloaded module one
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own


def _states(output: Any) -> Tensor:
    return (output if isinstance(output, Tensor) else output[0]).float()


@torch.enable_grad()
def _fitted_biases(attention: Attention, start: Tensors, calls: list[_Call], iterations: int) -> Tensors:
    """Return the biases of one attention's queries and keys that bring it nearest to the teacher."""
    device, parts = calls[0].expected.device, (attention.query_maker, attention.key_maker)
    is_free = (attention.is_query, attention.is_key)
    masks = [(slowness(x, _FREE_REACH) * free).to(device) for x, free in zip(attention.turning, is_free, strict=True)]
    steps = [torch.zeros_like(mask, requires_grad=True) for mask in masks]
    fixed = {name: start[name].to(device) for name in attention.places if name in start}

    def biases() -> Tensors:
        made = dict(fixed)
        for part, mask, step in zip(parts, masks, steps, strict=True):
            made[part.output_bias] = made.get(part.output_bias, 0) + part.as_bias(mask * step)
        return made

    def error() -> Tensor:
        # A distance and not its square, which a few tokens that no bias can serve would rule.
        current = biases()
        distances = ((_run(attention, call, current) - call.expected).norm(dim=-1) * call.weights for call in calls)
        return torch.stack([distance.sum() for distance in distances]).sum()

    first_error = error().item()
    if not first_error > _EXACT * calls[0].expected[:, 1:].norm(dim=-1).mean():
        return {}

    def loss_and_gradients() -> Tensor:
        loss = error() / first_error + _PENALTY * sum(step.square().sum() for step in steps)
        gradients = torch.autograd.grad(_LOSS_SCALE * loss, steps)  # and none of a weight
        for step, gradient in zip(steps, gradients, strict=True):
            step.grad = gradient.nan_to_num(0, 0, 0) / _LOSS_SCALE
        return loss.detach()

    torch.optim.LBFGS(steps, max_iter=iterations, line_search_fn="strong_wolfe").step(loss_and_gradients)
    return {name: bias.detach() for name, bias in biases().items()} if error() < first_error else {}


def _run(attention: Attention, call: _Call, biases: Tensors) -> Tensor:
    """Return an attention's output under the ghost, with these biases. Its first projections are computed only once."""

    def project(module: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if module not in call.projected:
            call.projected[module] = forward(*args, **kwargs).detach()
        return call.projected[module]

    def add(bias: Tensor, module: nn.Module, states: Tensor) -> Tensor:
        return states + bias.to(states.dtype)

    with ExitStack() as undo, unpaused():
        for module in attention.projections:
            undo.enter_context(_calling(module, partial(project, module, module.forward)))
        for name, bias in biases.items():
            is_input = name.endswith("input_bias")
            undo.enter_context(watching([attention.places[name]], partial(add, bias), inputs=is_input))
        return _states(attention.module(**call.arguments))
