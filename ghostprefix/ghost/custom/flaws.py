"""Find what keeps an attention from being softmax_n if it gets the ghost, by experiments on a trial run's tape."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...internals import SDPA
from .tape import Flats, Memory, Origin, Step, Tape, View, has_values

SHIFTED = "has the largest score or their mean subtracted first, so no head could go quiet"
CANCELLED = "is normalised again afterwards, which cancels the ghost"
JOINED = "has scores that also reach its result by a second path, as when two softmaxes are joined"
HAS_A_SINK = "has a sink already: an entry that takes weight and adds nothing"
_MASK = 1e3  # a score below minus this is masked
_NOTHING = 0.02  # of an effect, beside that of a random change; a norm's epsilon leaves a little


def is_shifted(tape: Tape, earlier: list[Memory], scores: View, dim: int) -> bool:
    """Return whether lowering all scores alike, at some `earlier` step of their making, leaves a row as it was."""
    values = scores.of(scores.memory.values())
    for start in earlier:
        changes = [{start: torch.ones_like(start.noise())}, {start: start.noise()}]
        for step in tape.steps_after([start]):
            if scores.memory in changes[0]:
                break
            _push(step, changes)
        if scores.memory in changes[0]:
            moves = (scores.of(each[scores.memory]).masked_fill(values < -_MASK, 0) for each in changes)
            alike, at_random = (each.abs().amax(dim) for each in moves)
            if (alike < 1e-3 * at_random).any():
                return True
    return _look_shifted(values.movedim(dim, -1))


def _look_shifted(scores: Tensor) -> bool:
    """Return whether the largest score or each row's mean is zero, as after a shift that left no trace on the tape."""
    rows = scores.reshape(-1, scores.shape[-1])
    rows = rows.masked_fill(rows < -_MASK, torch.nan)
    sizes = rows.abs().nanmean(-1)
    rows, sizes = rows[sizes > 0], sizes[sizes > 0]
    if len(rows) < 2:
        return False
    tops = rows.nan_to_num(-torch.inf).amax(-1)
    is_topped = tops.max() == 0 and (rows == 0).sum() <= len(rows)  # many zeros are a ReLU's
    return bool(is_topped or (rows.nanmean(-1).abs() < 1e-4 * sizes).all())


def flaw_in_result(tape: Tape, result: View, dim: int, weighing: list[Step], scores: list[Memory]) -> str:
    """Return what undoes the ghost between an attention's result and the residual stream, or else "".

    The ghost scales each row of the result. So that must matter about as much as scaling each entry at random.
    """
    values, noise = result.of(result.memory.values()), result.of(result.memory.noise())
    changes = [{result.memory: result.flattened(values * scale)} for scale in (noise.narrow(dim, 0, 1), noise)]
    weighted, from_scores = set() if weighing else {result.memory}, set(scores)
    for step in tape.steps_after([result.memory, *scores]):
        if step is not result.memory.maker and not from_scores.isdisjoint(step.parents):
            from_scores.update(step.children)
        others = [x for x in step.parents if x.origin == Origin.INPUT and x not in changes[0]]
        is_weighted = step in weighing or not weighted.isdisjoint(step.parents)
        if is_weighted and step not in weighing and ("softmax" in step.name or "attention" in step.name):
            continue
        if is_weighted and not from_scores.isdisjoint(step.parents):
            return JOINED
        if is_weighted and step.name == "add" and others:  # the residual stream
            continue
        with suppress(RuntimeError):  # a fused kernel, such as an LSTM's, is where the experiment ends
            for child in _push(step, changes):
                weighted.update([child] if is_weighted else ())
                if is_weighted and changes[0][child].norm() < _NOTHING * changes[1][child].norm():
                    return CANCELLED
    return ""


def has_a_sink(tape: Tape, weights: View, dim: int, weighing: list[Step]) -> bool:
    """Return whether some entry takes weight, and in no row changes what is weighed."""
    gradients = {child: child.noise() for step in weighing for child in step.children}
    for step in reversed(tape.steps[tape.steps_after([weights.memory])[0].index : weighing[-1].index + 1]):
        if any(child in gradients for child in step.children):
            for parent, gradient in step.pull([gradients])[0].items():
                gradients[parent] = gradient + gradients.get(parent, 0)
    taken, matters = (
        weights.of(flat).movedim(dim, -1).reshape(-1, weights.shape[dim]) != 0
        for flat in (weights.memory.values(), gradients[weights.memory])
    )
    return bool((taken[matters.any(1)].any(0) & ~matters.any(0)).any())


def attends_to_zeros(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Return whether a call of SDPA has a sink: a key that is not masked, and whose value is zero in every row."""
    if not has_values(value):
        return False
    is_zero = ~value.movedim(-2, 0).flatten(1).any(1)
    marks = is_zero[:, None].to(value.dtype).expand_as(value)
    return bool(is_zero.any() and not is_zero.all() and (SDPA(query, key, marks, *args, **kwargs) > 0).any())


def _push(step: Step, changes: list[Flats]) -> list[Memory]:
    """Carry changes through a step, in place, and return the children that they reach."""
    if not any(parent in changes[0] for parent in step.parents):
        return []
    for known, new in zip(changes, step.push(changes), strict=True):
        known.update({child: new[child].nan_to_num() for child in step.children if child in new})
    return [child for child in step.children if child in changes[0]]
