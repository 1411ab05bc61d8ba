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
    walk = _WalkBack(start, single)
    while walk.waiting and walk.source.entries != Entries.TOKENS:
        walk.take_a_step()
    if walk.source.entries == Entries.CHOICES and walk.has_met_vectors and not walk.has_met_own_weights:
        walk.source.entries = Entries.UNKNOWN
    return walk.source


class _WalkBack:
    def __init__(self, start: Marks, single: int) -> None:
        self.single, self.source = single, Source()
        self.waiting, self.scores = dict(start), set(start)
        self.on_matrices: Marks = {}
        self.on_inputs = torch.zeros(2, dtype=torch.bool)  # whether each half has vectors there
        self.has_met_vectors = self.has_met_own_weights = False

    def take_a_step(self) -> None:
        """Carry the marks of the latest memory back through the step that made it."""
        latest = max(self.waiting, key=lambda memory: memory.maker.index if memory.maker else -1)
        step = latest.maker
        here = {x: self.waiting.pop(x) for x in (step.children if step else [latest]) if x in self.waiting}
        are_vectors = any(_count(marks) > self.single for marks in here.values())
        self.has_met_vectors |= are_vectors
        if latest in self.scores:
            self.source.scores.append(latest)
        if step and step.parents:
            reached = _joined(step.pull(_as_nan(here)))
            self._pass_on(step, latest, here, {memory: _apart(marks) for memory, marks in reached.items()})
            self._note_matrices(step, latest, reached)
        if are_vectors and _is_read_from_the_input(latest):
            self.on_inputs |= here[latest].any(1).cpu()
            self.source.entries = Entries.TOKENS if self.on_inputs.all() else self.source.entries

    def _pass_on(self, step: Step, latest: Memory, here: Marks, apart: Marks) -> None:
        counts = {memory: _count(marks) for memory, marks in apart.items() if memory.origin == latest.origin}
        if latest in self.scores:
            self.scores.update(memory for memory, count in counts.items() if 0 < count <= self.single)
        meets_a_query = 0 in counts.values() and max(counts.values()) > self.single
        if meets_a_query and latest.origin == Origin.INPUT:
            self.source.entries = Entries.KEYS if _serves_other_rows(step, apart, here) else Entries.UNKNOWN
        for memory, marks in ((memory, marks) for memory, marks in apart.items() if marks.any()):
            self.has_met_own_weights |= memory.origin == Origin.WEIGHT
            is_one_experts_input = step.matrices and memory.origin == Origin.INPUT and not marks.any(1).all()
            if not is_one_experts_input:
                # The mark that came first stays: the states of a recurrence each have their own.
                earlier = self.waiting.get(memory, torch.zeros_like(marks))
                self.waiting[memory] = earlier | (marks & ~earlier.any(0))

    def _note_matrices(self, step: Step, latest: Memory, reached: Marks) -> None:
        """Note if both halves have now used the same weights, which shows that they are tokens."""
        for matrix in reached.keys() & step.matrices:
            self.on_matrices[matrix] = reached[matrix] | self.on_matrices.get(matrix, False)
            if self.on_matrices[matrix].all(0).any():
                self.source.entries = Entries.TOKENS if latest.origin == Origin.INPUT else Entries.LEARNED_TOKENS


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
