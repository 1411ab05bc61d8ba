"""Decide of each softmax in a run whether it is attention, is something else, or is in doubt.

It is attention if its entries stand for tokens or other keys, and it sums their vectors. It is something else if they
stand for classes or experts and it weighs no tokens, or if it feeds nothing but an output or a loss.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import first_line
from ...randomness import keeping_random_state
from . import flaws
from .axis import Entries, Source, Use, halves, source_of, use_of
from .tape import Memory, Origin, Tape, View
from .watcher import SDPA_CALL, SOFTMAX_CALL, Softmax, Watcher

_OVER_TOKENS = (Entries.TOKENS, Entries.LEARNED_TOKENS)


class Verdict(NamedTuple):
    is_attention: bool | None  # None is doubt
    doubt: str = ""
    flaw: str = ""  # why it would not be softmax_n with the ghost
    is_over_choices: bool = False
    heads: int = 1


class _Fate(Enum):
    """What becomes of a softmax's result."""

    OUTPUT = "it meets no other weights or activations"
    LOSS = "it meets activations, and ends as one number"
    MODEL = "it goes on in the model"


def verdicts_of(watcher: Watcher, *, is_training: bool) -> list[tuple[Softmax, Verdict]]:
    """Judge the softmaxes that are waiting."""
    waiting, watcher.waiting = watcher.waiting, []
    return [(each, _undisturbed(_verdict, each, watcher.tape, is_training)) for each in waiting]


def is_over_choices(tape: Tape, scores: Tensor, dim: int) -> bool:
    """Return whether an axis of a taped tensor stands for classes or experts."""
    view = tape.view_of(scores)
    return view.memory.maker is not None and _undisturbed(_entries_along, view, dim % scores.ndim) == Entries.CHOICES


def _undisturbed(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new thread, which no mode, autocast, checkpoint or tracer of the model's caller reaches."""
    with keeping_random_state(), ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def _verdict(softmax: Softmax, tape: Tape, is_training: bool) -> Verdict:
    try:
        if softmax.scores is None:
            is_tested = softmax.operation == SDPA_CALL and softmax.result.memory.kept is not None
            flaw = flaws.flaw_in_result(tape, softmax.result, -1, [], []) if is_tested else ""
            return Verdict(True, flaw=softmax.flaw or flaw)
        return _verdict_by_hand(softmax, softmax.scores, tape, is_training)
    except (RuntimeError, NotImplementedError, IndexError) as error:  # an operation without a derivative
        return Verdict(softmax.scores is None or None, f"cannot be followed ({first_line(error)})")


def _verdict_by_hand(softmax: Softmax, scores: View, tape: Tape, is_training: bool) -> Verdict:
    fate = _fate_of(softmax.result.memory, tape) if scores.memory.varies else _Fate.OUTPUT
    if fate == _Fate.OUTPUT or (fate == _Fate.LOSS and softmax.operation != SOFTMAX_CALL):
        return Verdict(False)
    single = math.ceil(len(softmax.order) / 2)
    source = source_of(softmax.marks_on(scores), single)
    if len(softmax.order) < 2:  # which shows no axis. A router of one expert has its score from weights
        makers = (memory.maker for memory in source.scores if memory.maker)
        is_a_choice = scores.memory.origin == Origin.WEIGHT or any(step.matrices for step in makers)
        return Verdict(False) if is_a_choice else Verdict(None, "has one entry, so pass inputs of two or more tokens")
    has_keys = source.entries in (Entries.TOKENS, Entries.KEYS, Entries.UNKNOWN)
    if softmax.operation != SOFTMAX_CALL or (fate == _Fate.LOSS and not has_keys):
        return Verdict(has_keys, is_over_choices=not has_keys)
    use = use_of(softmax.marks_on(softmax.result), tape, until_summed=source.entries != Entries.CHOICES)
    weighs_tokens = bool(use.values) and source_of(use.values, single).entries in _OVER_TOKENS
    if not (has_keys or weighs_tokens) or (fate == _Fate.LOSS and not use.values):
        return Verdict(False, is_over_choices=not has_keys)
    flaw = _flaw(softmax, scores, tape, source, use, is_training) if scores.memory.kept is not None else ""
    heads = _heads(scores, softmax.dim)
    if use.is_summed and (source.entries == Entries.KEYS or (weighs_tokens and source.entries != Entries.CHOICES)):
        return Verdict(True, flaw=flaw, heads=heads)
    if has_keys:
        return Verdict(None, "compares vectors as attention does, but is not seen to sum tokens", flaw, heads=heads)
    return Verdict(None, "weighs tokens, but has no score from each", flaw, heads=heads)


def _flaw(softmax: Softmax, scores: View, tape: Tape, source: Source, use: Use, is_training: bool) -> str:
    if flaws.is_shifted(tape, source.scores, scores, softmax.dim):
        return flaws.SHIFTED
    if not use.steps:
        return ""
    if not is_training and flaws.has_a_sink(tape, softmax.result, softmax.dim, use.steps):  # dropout would mislead
        return flaws.HAS_A_SINK
    # Without a key's norm, and without a projection that also holds the values.
    size = math.prod(scores.shape)
    whole = [x for x in source.scores if x.size == size or (x.size > size and x.maker and not x.maker.matrices)]
    return flaws.flaw_in_result(tape, softmax.result, softmax.dim, use.steps, whole)


def _fate_of(result: Memory, tape: Tape) -> _Fate:
    reached, mixed, unused = {result}, set[Memory](), set[Memory]()
    for step in tape.steps_after([result]):
        if reached.isdisjoint(step.parents):
            continue
        children = [child for child in step.children if child.size > 1]
        if children and step.matrices and not reached.issuperset(step.matrices):
            return _Fate.MODEL
        if not mixed.isdisjoint(step.parents) or not reached.issuperset(step.parents):
            mixed.update(children)
            unused = unused.difference(step.parents if step.children else ()).union(children)
        reached.update(children)
    return _Fate.MODEL if unused else _Fate.LOSS if mixed else _Fate.OUTPUT


def _heads(scores: View, dim: int) -> int:
    """Return how many heads scores of [batch, heads, queries, keys] have, and 1 for any other layout."""
    between = [axis for axis in range(1, len(scores.shape) - 2) if scores.shape[axis] > 1]
    are_heads = dim == len(scores.shape) - 1 and all(_entries_along(scores, x) not in _OVER_TOKENS for x in between)
    return math.prod(scores.shape[1:-2]) if are_heads else 1


def _entries_along(view: View, dim: int) -> Entries:
    row = (-1,) * (len(view.shape) - 1)  # the last query sees the last key under any causal mask
    return source_of(halves(view, dim, row, [0, 1][: view.shape[dim]]), 1).entries
