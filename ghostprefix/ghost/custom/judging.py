"""Decide of each softmax in a run whether it is attention, is something else, or is in doubt.

It is attention if its entries stand for tokens or other keys, and it sums their vectors. It is something else if they
stand for classes or experts and it weighs no tokens, or if it feeds nothing but an output or a loss.
"""

import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import first_line
from ...internals import OperationMode, tensors_in
from ...randomness import keeping_random_state
from . import flaws
from .axis import Entries, Marks, Source, Use, halves, source_of, use_of
from .tape import Memory, Origin, Step, Tape, View, has_values

KERNELS = re.compile(r"flash_?att|flex_att|efficient_att|varlen_att|paged_att|sageatt|fmha", re.IGNORECASE)
FUSED = re.compile(f"{KERNELS.pattern}|dot_?product|multi_head|encoder_layer|safe_?softmax", re.IGNORECASE)
SOFTMAX_CALL, SDPA_CALL, MULTIHEAD_CALL = (
    "_softmax",
    "SDPA",
    "MultiheadAttention",
)  # the operations that can take the ghost
_ADDS_UP = re.compile("sum$|mean|vector_norm|_add|_reduce")  # and so may normalise what `exp` has made
_OVER_TOKENS = (Entries.TOKENS, Entries.LEARNED_TOKENS)


class Verdict(NamedTuple):
    is_attention: bool | None  # None is doubt
    doubt: str = ""
    flaw: str = ""  # why it would not be softmax_n with the ghost
    is_over_choices: bool = False
    heads: int = 1


@dataclass(eq=False)
class Softmax:
    """One normalisation of scores along an axis, however it is spelled. A fused kernel has no scores."""

    caller: Any
    operation: str
    result: View
    scores: View | None = None
    dim: int = -1
    row: tuple[int, ...] = ()  # one that is little masked
    order: tuple[int, ...] = ()  # of that row's entries, from the heaviest
    flaw: str = ""  # that was plain as it ran

    def marks_on(self, view: View) -> Marks:
        return halves(view, self.dim, self.row, list(self.order))


class Watcher(OperationMode):
    """Tapes the operations within it. `find_caller` says whose a softmax is, or None to pass over it."""

    calls_seen = 0  # of softmax and of attention kernels, by all watchers

    def __init__(self, find_caller: Callable[[], Any], *, is_trial: bool = False) -> None:
        super().__init__(spares_parameters=is_trial)
        self.find_caller, self.tape = find_caller, Tape(keeps_values=is_trial)
        torch.clear_autocast_cache()  # a weight that was cast before the tape began would pass for an input
        self.waiting: list[Softmax] = []
        self._exponentials: set[Memory] = set()  # masked or scaled, at most

    def see(self, func: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        if "half_to_float" in given:  # the tape widens the scores anyway
            given = given | {"half_to_float": False}
        result, step = self.tape.record(func, given, run)
        is_fused = bool(FUSED.search(func.name()))
        Watcher.calls_seen += is_fused or step.name == "_softmax"
        self._note_exponentials(step)
        if is_fused and (caller := self.find_caller()):
            self.waiting.append(Softmax(caller, step.name, step.outputs[0]))
        elif (found := self._normalised_by(step)) and (caller := self.find_caller()):
            operation, name, dim = found
            scores = step.arguments[name]
            row, order = _least_masked_row(result if operation == SOFTMAX_CALL else given[name], scores.shape, dim)
            self.waiting.append(Softmax(caller, operation, step.outputs[0], scores, dim, row, order))
        return result

    def _note_exponentials(self, step: Step) -> None:
        kept = [parent for parent in step.parents if parent in self._exponentials and step.name != "add"]
        if step.name in ("exp", "exp2") or (kept and not step.matrices):
            self._exponentials.update(child for child in step.children if not kept or child.size == kept[0].size)

    def _normalised_by(self, step: Step) -> tuple[str, str, int] | None:
        """Return how a step normalises scores, if it does, with the name of that argument and its axis."""
        views = {name: each for name, each in step.arguments.items() if isinstance(each, View)}
        is_by_ones = step.name in ("mm", "bmm", "mv") and len(step.parents) == 1
        adds_up = is_by_ones or _ADDS_UP.search(step.name)
        summed = [name for name in views if views[name].memory in self._exponentials and adds_up]
        if not (summed or step.name in (SOFTMAX_CALL, "_log_softmax", "logsumexp", "logcumsumexp")):
            return None
        name, dim = summed[-1] if summed else "self", step.arguments.get("dim")
        dim = (-1 if name == "self" else -2) if is_by_ones else dim
        dim, shape = dim[-1] if isinstance(dim, list | tuple) and dim else dim, views[name].shape
        is_an_axis = isinstance(dim, int) and shape and all(shape)
        return ("exp" if summed else step.name, name, dim % len(shape)) if is_an_axis else None

    def verdicts(self, *, is_training: bool) -> list[tuple[Softmax, Verdict]]:
        """Judge the softmaxes that are waiting."""
        waiting, self.waiting = self.waiting, []
        return [(each, _undisturbed(_verdict, each, self.tape, is_training)) for each in waiting]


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
    if not scores.memory.varies or not _feeds_the_model(softmax.result.memory, tape):
        return Verdict(False)
    single = math.ceil(len(softmax.order) / 2)
    source = source_of(softmax.marks_on(scores), single)
    if len(softmax.order) < 2:  # which shows no axis. A router of one expert has its score from weights
        makers = (memory.maker for memory in source.scores if memory.maker)
        is_a_choice = scores.memory.origin == Origin.WEIGHT or any(step.matrices for step in makers)
        return Verdict(False) if is_a_choice else Verdict(None, "has one entry, so pass inputs of two or more tokens")
    has_keys = source.entries in (Entries.TOKENS, Entries.KEYS, Entries.UNKNOWN)
    if softmax.operation != SOFTMAX_CALL:
        return Verdict(has_keys, is_over_choices=not has_keys)
    use = use_of(softmax.marks_on(softmax.result), tape, until_summed=source.entries != Entries.CHOICES)
    weighs_tokens = bool(use.values) and source_of(use.values, single).entries in _OVER_TOKENS
    if not (has_keys or weighs_tokens):
        return Verdict(False, is_over_choices=True)
    flaw = _flaw(softmax, scores, tape, source, use, is_training) if scores.memory.kept is not None else ""
    if use.is_summed and (source.entries == Entries.KEYS or (weighs_tokens and source.entries != Entries.CHOICES)):
        return Verdict(True, flaw=flaw, heads=_heads(scores, softmax.dim))
    doubt = "weighs tokens, but has no score from each" if weighs_tokens and not has_keys else ""
    doubt = doubt or "compares vectors as attention does, but is not seen to sum those of tokens"
    return Verdict(None, doubt, flaw, heads=_heads(scores, softmax.dim))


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


def _feeds_the_model(result: Memory, tape: Tape) -> bool:
    """Return whether a result meets weights, or other activations in anything but a loss, which ends as one number."""
    reached, mixed, unused = {result}, set[Memory](), set[Memory]()
    for step in tape.steps_after([result]):
        if reached.isdisjoint(step.parents):
            continue
        children = [child for child in step.children if child.size > 1]
        if children and step.matrices and not reached.issuperset(step.matrices):
            return True
        if not mixed.isdisjoint(step.parents) or not reached.issuperset(step.parents):
            mixed.update(children)
            unused = unused.difference(step.parents if step.children else ()).union(children)
        reached.update(children)
    return bool(unused)


def _heads(scores: View, dim: int) -> int:
    """Return how many heads scores of [batch, heads, queries, keys] have, and 1 for any other layout."""
    between = [axis for axis in range(1, len(scores.shape) - 2) if scores.shape[axis] > 1]
    are_heads = dim == len(scores.shape) - 1 and all(_entries_along(scores, x) not in _OVER_TOKENS for x in between)
    return math.prod(scores.shape[1:-2]) if are_heads else 1


def _entries_along(view: View, dim: int) -> Entries:
    row = (-1,) * (len(view.shape) - 1)  # the last query sees the last key under any causal mask
    return source_of(halves(view, dim, row, [0, 1][: view.shape[dim]]), 1).entries


def _least_masked_row(weights: Tensor, shape: tuple[int, ...], dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return a row's index and the order of its entries. Without values, that is the last row as it stands."""
    others = shape[:dim] + shape[dim + 1 :]
    if not has_values(weights):
        return (-1,) * len(others), tuple(range(shape[dim]))
    counts = (weights > 0).sum(dim).flatten()
    row = tuple(map(int, torch.unravel_index(len(counts) - 1 - counts.flip(0).argmax(), others))) if others else ()
    return row, tuple(weights.movedim(dim, -1)[row].argsort(descending=True).tolist())


def calls_in_history(outputs: Any) -> int:
    """Count the calls of softmax and of attention kernels that autograd has recorded, in whichever thread."""
    nodes, waiting = set(), [x.grad_fn for x in tensors_in(outputs)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return sum(node.name().startswith("Softmax") or bool(FUSED.search(node.name())) for node in nodes)


def declare_state(tape: Tape, model: nn.Module) -> None:
    """Tell a tape a model's parameters and buffers, without running any method that the model overrides."""
    modules, waiting = set(), [model]
    while waiting:
        module = waiting.pop()
        modules.add(module)
        waiting += [child for child in module._modules.values() if child is not None and child not in modules]
        tape.declare((x for x in module._parameters.values() if x is not None), Origin.WEIGHT)
        tape.declare((x for x in module._buffers.values() if x is not None), Origin.CONSTANT)
