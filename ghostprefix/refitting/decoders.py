"""Fit the biases of each attention's queries and keys, so that under the ghost it gives what it gave behind the sink.

The closed form keeps only the slow channels of the sink's key, so a text's first tokens lack the token before them. The
teacher is the stock model behind the sink's token. As it runs, each attention is called again on the same input, with
the ghost in place of that token, and L-BFGS lowers the distance between the two outputs.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..api import disabled
from ..errors import UnsupportedModelError
from ..ghost import Refit, parameters_of
from ..internals import Function
from .anatomy import Attention
from .fitting import Call, calling, fitted_biases, states_of
from .texts import Texts

_LONG_ROWS, _LONG = 8, 72
_SHORT_ROWS, _SHORT, _SHORT_WEIGHT = 96, 2, 0.3  # a first token that is fitted badly becomes a sink again
_ROWS_WITH_GAPS, _PIECES = 5, 4
_FIRST_STEPS, _LAST_STEPS = 40, 6  # in the first and the last layer. Later layers magnify an early one's error.
_PENALTY = 1e-4  # times the squared change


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
    calls: dict[nn.Module, list[Call]] = {attention.module: [] for attention in attentions}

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
        calls[attention.module].append(Call(arguments, states_of(output).clone(), weights))
        if batch is batches[-1]:  # fitted here, while this layer is on the device
            depth = [*calls].index(attention.module) / len(calls)
            iterations = round(_FIRST_STEPS * (_LAST_STEPS / _FIRST_STEPS) ** depth)
            with calling(attention.module, forward):
                changes.update(fitted_biases(attention, changes, calls[attention.module], iterations, _PENALTY))
            calls[attention.module].clear()
            advance()
        return output

    for batch in batches:
        with ExitStack() as undo, disabled(model):
            for each in attentions:
                undo.enter_context(calling(each.module, partial(teach, batch, each, each.module.forward)))
            # Without a mask, transformers would take each gap for the start of another text.
            inputs = {"position_ids": batch.positions, "attention_mask": torch.ones_like(batch.ids)}
            model.base_model(input_ids=batch.ids, **inputs, use_cache=False)
    return Refit(changes)
