"""Follow a softmax's axis along a tape: back to what its entries stand for, and on to what they weigh.

The entries of one row are split into two halves, and each half is marked with NaN in a derivative. The marks stay apart
for as long as the axis lasts, and a step that sums it makes them one.
"""

from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor

from .tape import Flats, Memory, Origin, Step, Tape, View

Marks = dict[Memory, Tensor]  # each [2, size]: whether an element has the first half's mark, and the second's


class Entries(Enum):
    """What the entries along an axis stand for."""

    TOKENS = "vectors that the same weights made from the input, or that are the input"
    LEARNED_TOKENS = "vectors that the same weights made from other weights"
    KEYS = "vectors that each have weights of their own, and meet many queries, as in attention across channels"
    UNKNOWN = "vectors that are neither, such as those of a graph's edges"
    CHOICES = "classes or experts, which each have weights of their own"


@dataclass
class Source:
    entries: Entries = Entries.CHOICES
    scores: list[Memory] = field(default_factory=list)  # at each step since an entry became one number


@dataclass
class Use:
    values: Marks = field(default_factory=dict)  # the vectors that the entries multiply
    steps: list[Step] = field(default_factory=list)  # that do so
    is_summed: bool = False


def halves(view: View, dim: int, row: tuple[int, ...], order: list[int]) -> Marks:
    """Mark the entries of one row, to each half in turn. `row` is its index on the other axes."""
    marks = [torch.zeros(view.memory.size, dtype=torch.bool, device=view.memory.device) for _ in range(2)]
    for half, marked in enumerate(marks):
        view.of(marked).movedim(dim, -1)[row][order[half::2]] = True
    return {view.memory: torch.stack(marks)}


def source_of(start: Marks, single: int) -> Source:
    """Follow marks back to the weights that made them. `single` is how many a half has, at one number an entry."""
    source, waiting, on_weights, on_inputs = Source(), dict(start), Marks(), torch.zeros(2, dtype=torch.bool)
    scores, has_vectors, has_weights = set(start), False, False
    while waiting:
        latest = max(waiting, key=lambda memory: memory.maker.index if memory.maker else -1)
        step = latest.maker
        here = {memory: waiting.pop(memory) for memory in (step.children if step else [latest]) if memory in waiting}
        are_vectors = any(_count(marks) > single for marks in here.values())
        if _is_read_from_the_input(latest) and are_vectors:
            on_inputs |= here[latest].any(1).cpu()
        reached = _joined(step.pull(_as_nan(here))) if step and step.parents else {}
        for matrix in set(step.matrices if step else ()) & reached.keys():
            on_weights[matrix] = reached[matrix] | on_weights.get(matrix, False)
            if on_weights[matrix].all(0).any():
                source.entries = Entries.TOKENS if latest.origin == Origin.INPUT else Entries.LEARNED_TOKENS
        apart = {memory: _apart(marks) for memory, marks in reached.items()}
        has_vectors |= are_vectors
        has_weights |= any(memory.origin == Origin.WEIGHT and marks.any() for memory, marks in apart.items())
        inputs = [_count(marks) for memory, marks in apart.items() if memory.origin == latest.origin]
        if latest in scores:
            source.scores.append(latest)
            scores.update(x for x, marks in apart.items() if x.origin == latest.origin and 0 < _count(marks) <= single)
        if on_inputs.all() or source.entries == Entries.TOKENS:
            return Source(Entries.TOKENS, source.scores)
        if step and latest.origin == Origin.INPUT and 0 in inputs and max(inputs) > single:
            source.entries = Entries.KEYS if _serves_other_rows(step, apart, here) else Entries.UNKNOWN
        for memory, marks in apart.items():
            has_met_its_weights = step and step.matrices and not marks.any(1).all() and memory.origin == Origin.INPUT
            if marks.any() and not has_met_its_weights:
                # The mark that came first stays: the states of a recurrence each have their own.
                earlier = waiting.get(memory, torch.zeros_like(marks))
                waiting[memory] = earlier | (marks & ~earlier.any(0))
    if source.entries == Entries.CHOICES and has_vectors and not has_weights:
        source.entries = Entries.UNKNOWN
    return source


def use_of(start: Marks, tape: Tape, *, until_summed: bool) -> Use:
    """Follow marks on, to the vectors that they multiply."""
    use, marked, weighted = Use(), dict(start), set[Memory]()
    for step in tape.steps_after(start):
        here = {memory: marked[memory] for memory in step.parents if memory in marked}
        is_weighted = not weighted.isdisjoint(here)
        if not here or not step.children or (is_weighted and (use.is_summed or step.matrices or not until_summed)):
            continue
        reached = _joined(step.push(_as_nan(here)))
        others = {
            memory: _apart(reached[memory]) for memory in step.parents if memory in reached and memory not in here
        }
        values = {x: marks for x, marks in others.items() if _count(marks) > max(map(_count, here.values()))}
        if values and not is_weighted:
            use.values |= {memory: marks | use.values.get(memory, False) for memory, marks in values.items()}
            use.steps.append(step)
        for child in (child for child in step.children if child in reached):
            if values or is_weighted:
                weighted.add(child)
                use.is_summed |= bool(reached[child].all(0).any())
            if _apart(reached[child]).any():
                marked[child] = _apart(reached[child])
    return use


def _serves_other_rows(step: Step, of_parents: Marks, of_children: Marks) -> bool:
    try:
        reached = _joined(step.push(_as_nan(of_parents)))
    except NotImplementedError:  # it has no second derivative, and the values will have to tell
        return False
    return any(_count(reached[child]) > _count(marks) for child, marks in of_children.items() if child in reached)


def _is_read_from_the_input(memory: Memory) -> bool:
    """Return whether a memory is an input, or was looked up by one, as embeddings are."""
    origins = {parent.origin for parent in memory.maker.parents} if memory.maker else {Origin.WEIGHT}
    return memory.origin == Origin.INPUT and origins == {Origin.WEIGHT}


def _as_nan(marks: Marks) -> list[Flats]:
    return [{memory: torch.where(each[half], torch.nan, 0.0) for memory, each in marks.items()} for half in (0, 1)]


def _joined(pair: list[Flats]) -> Marks:
    marks = {memory: torch.stack([half[memory].isnan() for half in pair]) for memory in pair[0]}
    return {memory: each for memory, each in marks.items() if each.any()}


def _apart(marks: Tensor) -> Tensor:
    return marks & ~marks.all(0)


def _count(marks: Tensor) -> int:
    return int(marks.sum(1).max())
