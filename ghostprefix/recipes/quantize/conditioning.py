"""Rotate and smooth a model, and check against what the user gave that it still computes the same."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.corpus import Batch
from ...errors import InputError, UnsupportedModelError
from ...ghost import ghost_count
from ...models.structure import Structure
from . import rotation, sink
from .smoothing import smooth
from .texts import first_tokens

log = logging.getLogger(__name__)
TOLERANCE = 1e-3  # of the logits' spread, in float32. Stock softmax in place of softmax_1 is off by 0.1 and more.
TOKENS_FOR_PEAKS, _TOKENS_FOR_A_MEAN = 3072, 512


@dataclass
class Probe:
    """The logits of the model as it was given, with its adapter unmerged, and behind its sink token if it has one."""

    name: str
    ids: Tensor  # one row
    expected: Tensor
    sink_token: int | None

    @classmethod
    def of(cls, name: str, model: Any, ids: Tensor, sink_token: int | None) -> "Probe":
        probe = cls(name, sink.without_leading(sink_token, ids)[None], torch.empty(0), sink_token)
        probe.expected = probe.logits_of(model)
        if not probe.expected.std(-1).any():
            raise InputError(f"{name} is broken: it gives every token the same logit.")
        return probe

    def logits_of(self, model: Any) -> Tensor:
        ids = self.ids if self.sink_token is None else F.pad(self.ids, (1, 0), value=self.sink_token)
        return model(input_ids=ids, use_cache=False).logits[:, -self.ids.shape[1] :]

    def error(self, logits: Tensor) -> float:
        return ((logits - self.expected).norm() / (self.expected - self.expected.mean(-1, keepdim=True)).norm()).item()

    def require_equal(self, what: str, logits: Tensor) -> None:
        if not (error := self.error(logits)) <= TOLERANCE:
            raise UnsupportedModelError(f"the {what} differs from {self.name} by {error:.1e}, so nothing was written.")


def condition(load: Callable[[], Any], model: Any, rows: list[Tensor], probe: Probe) -> tuple[Any, bool]:
    """Rotate and smooth a model as far as its logits stay the same. Returns it, and whether it was rotated."""
    batches = [_batch(model, row, probe.sink_token) for row in first_tokens(rows, TOKENS_FOR_PEAKS)]
    if not (reason := rotation.why_not(model, structure := Structure.of(model))):
        rotation.rotate(model, structure, batches[: len(first_tokens(rows, _TOKENS_FOR_A_MEAN))])
        if not probe.error(probe.logits_of(model)) <= TOLERANCE:
            model, reason = load(), "a rotation changes what it computes"
    if reason:
        log.warning("This model cannot be rotated, so it is only smoothed: %s.", reason)
    smooth(model, Structure.of(model), batches)
    if probe.error(probe.logits_of(model)) <= TOLERANCE:
        return model, not reason
    log.warning("Smoothing changes what this model computes, so it is rounded as it is.")
    return load(), False


def _batch(model: Any, row: Tensor, sink_token: int | None) -> Batch:
    """Return a row as a batch in which no sink counts: the sink token will be gone, and any other will be clipped."""
    if sink_token is None:
        return {"input_ids": row[None]} | ({"counts": ~sink.sinks_in(model, row)} if ghost_count(model) else {})
    counts = F.pad(~sink.behind(model.base_model, sink_token, row)[1], (1, 0), value=False)
    return {"input_ids": F.pad(row, (1, 0), value=sink_token)[None], "counts": counts}
