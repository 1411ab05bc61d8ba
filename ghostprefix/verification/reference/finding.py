"""Form an opinion of whether a softmax is attention, from real gradients on a tape of the run.

Attention scores and weighs each of its entries with the same weights, on another vector. A router has other weights for
each entry. Where a run shows neither, there is no opinion.
"""

from enum import Enum

import torch
from torch import Tensor

from .tape import Call, Step, Tape, Value, entries_of

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution")


class Opinion(Enum):
    ATTENTION = "it is attention"
    CHOICE = "its entries are classes or experts"
    NO_VECTORS = "it weighs no vectors"
    NONE = "it is not seen to weigh tokens"


def opinion_of(call: Call, tape: Tape) -> Opinion:
    (scores,), (weights,) = call.step.inputs, call.step.outputs
    halves = [entries_of(call, slice(first, None, 2)) for first in (0, 1)]
    if not halves[1].any():
        return Opinion.NONE
    try:
        weighing = _weighing_step(weights, entries_of(call, slice(1)), tape)
        if weighing is None:
            return Opinion.NO_VECTORS
        are_scored_alike = _shares_weights(scores, [(half, {}) for half in halves])
        if are_scored_alike is False:
            return Opinion.CHOICE
        result = weighing.outputs[0]
        direction = torch.randn(result.tensor.shape, generator=torch.Generator().manual_seed(0)).to(result.tensor)
        alone = [(direction, {weights: call.weights * half}) for half in halves]
        is_attention = are_scored_alike and _shares_weights(result, alone)
    except RuntimeError:  # an operation that cannot be run again, or has no derivative
        return Opinion.NONE
    return Opinion.ATTENTION if is_attention and call.step.name == "_softmax" else Opinion.NONE


def _weighing_step(weights: Value, entry: Tensor, tape: Tape) -> Step | None:
    """Return the product in which one entry, marked with NaN, first spreads over an activation's vector."""
    assert weights.maker is not None
    marked, fallback = {weights: entry}, None
    for step in tape.steps[weights.maker.index + 1 :]:
        carriers = [each for each in step.inputs if each in marked]
        others = [each for each in step.variables if each not in marked]
        if not carriers or (fallback and step.name == "add" and any(each.is_activation for each in others)):
            continue
        if step.name == "copy":  # into a part of another tensor, which the tape does not follow
            raise RuntimeError("the weights were copied")
        poisoned = {each: each.finite().masked_fill(marked[each], torch.nan) for each in carriers}
        for output, tensor in zip(step.outputs, step.replay(poisoned), strict=True):
            mark = tensor.isnan()
            spreads = mark.sum() > max(marked[each].sum() for each in carriers)
            if others and spreads and step.name in (*_PRODUCTS, "mul", "addcmul"):
                if any(each.is_activation for each in others):
                    return step
                fallback = fallback or step  # learned vectors, or a mixing of heads that the real values follow
            if mark.any() and mark.numel() > 1:
                marked[output] = mark
    return fallback


def _shares_weights(result: Value, cases: list[tuple[Tensor, dict[Value, Tensor]]]) -> bool | None:
    """Return whether two cases use the same weights on different vectors, or False if each has weights of its own.

    A case is a direction in `result`, and tensors to put in the place of some values as that is computed again.
    """
    steps, leaves = _back_to_the_weights(result, set(cases[0][1]))
    if not leaves:
        return None
    gradients = []
    for direction, tensors in cases:
        known = {leaf: leaf.finite().requires_grad_() for leaf in leaves} | tensors
        with torch.enable_grad():
            for step in steps:
                known |= dict(zip(step.outputs, step.replay(known), strict=False))
        sources, seed = [known[leaf] for leaf in leaves], direction.to(known[result].dtype)
        gradients.append(torch.autograd.grad(known[result], sources, seed, materialize_grads=True))
    apart = []  # the leaves of which each case uses another part
    for leaf, *pair in zip(leaves, *gradients, strict=True):
        first, second = (gradient.nan_to_num().float().flatten() for gradient in pair)
        if ((first != 0) & (second != 0)).any():
            first, second = first / first.abs().max(), second / second.abs().max()
            if min((first - second).abs().max(), (first + second).abs().max()) > 0.05:  # not one common factor
                return True
        elif first.any() or second.any():
            apart.append(leaf)
    return False if apart and all(leaf.is_weight for leaf in apart) else None


def _back_to_the_weights(result: Value, given: set[Value]) -> tuple[list[Step], list[Value]]:
    """Return the steps from the nearest matrices of weights to a value, and the weights and inputs that they read."""
    steps, leaves, seen, waiting = set[Step](), [], set(given), [result]
    from_given = _descendants(given, result) if given else set()
    while waiting:
        value = waiting.pop()
        if value in seen:
            continue
        seen.add(value)
        if value.maker is None:
            leaves.append(value)
            continue
        steps.add(step := value.maker)
        if value.is_weight or applies_a_matrix(step):
            waiting += [each for each in step.variables if each.is_weight or each in from_given]
        else:  # a table of biases by position has an entry for each key, and is no sign of a router
            waiting += [each for each in step.variables if each.is_activation or each in from_given]
    return sorted(steps, key=lambda step: step.index), leaves


def _descendants(given: set[Value], last: Value) -> set[Value]:
    """Return the values between those given and a later one."""
    first = min(each.maker.index for each in given if each.maker)
    steps, waiting = set[Step](), [last]
    while waiting:
        step = waiting.pop().maker
        if step and step.index > first and step not in steps:
            steps.add(step)
            waiting += step.variables
    found = set(given)
    for step in sorted(steps, key=lambda step: step.index):
        found.update(() if found.isdisjoint(step.variables) else step.outputs)
    return found


def applies_a_matrix(step: Step) -> bool:
    """Return whether a step makes something new of an activation, and does not just add a table or rows to it."""
    has_a_matrix = any(each.is_weight and each.tensor.squeeze().ndim > 1 for each in step.variables)
    keeps_shape = any(x.is_activation and x.tensor.shape == step.outputs[0].tensor.shape for x in step.variables)
    return has_a_matrix and (step.name in _PRODUCTS or not (keeps_shape or step.name == "cat"))
