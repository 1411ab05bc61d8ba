"""Lower the scores of attention by hand where they are made, and see what follows.

Under softmax_n that quiets a head, unless a maximum or a mean is subtracted on the way. And it reaches the output
through the softmax alone, unless two softmaxes are joined.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...internals import OperationMode, tensors_in
from .finding import applies_a_matrix
from .tape import Call, Step, entries_of

Run = Callable[[Any], Any]  # calls the model within a context, in the same way each time
_MASK = 1e3  # a score below minus this is masked


class _Lowering(OperationMode):
    """Runs a taped run again with lower scores. Each softmax gives its old weights, so later layers see no change."""

    def __init__(self, calls: list[Call], steps: Iterable[Step], *, at_random: bool, choices: Any = None) -> None:
        super().__init__(spares_parameters=True)
        self.at_random, self.turns = at_random, Counter[Any]()
        self.calls = {(call.step.func, call.step.turn): call for call in calls}
        self.lowered = {(step.func, step.turn) for step in steps}
        self.choices = choices  # if given, the indices of a top-k stay those of the first run
        self.moved: dict[Call, Tensor] = {}  # how far each row's scores went

    def see(self, func: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        self.turns[func] += 1
        result = run()
        if self.choices is not None and isinstance(result, tuple) and getattr(result[-1], "dtype", None) == torch.long:
            result[-1].copy_(self.choices.setdefault((func, self.turns[func]), result[-1].clone()))
        if call := self.calls.get((func, self.turns[func])):
            moves = (given["self"].float() - call.scores).abs()
            is_visible = (call.scores > -_MASK) & (moves < _MASK * _usual_size(call.scores))  # also after a top-k
            self.moved[call] = moves.where(is_visible, 0).amax(call.dim)
            return call.weights.clone()
        if (func, self.turns[func]) in self.lowered:
            scores = tensors_in(result)[0]
            share = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0)) if self.at_random else 1
            scores -= (_usual_size(scores) * torch.as_tensor(share)).to(scores)
        return result


def _usual_size(scores: Tensor) -> float:
    return scores[scores > -_MASK].float().square().mean().sqrt().nan_to_num().clamp(min=1e-3).item()


def _steps_to(call: Call) -> list[Step]:
    """Return the steps that made a softmax's scores, from the one in which each entry first was one number."""
    value, mark, steps = call.step.inputs[0], entries_of(call, slice(1)), list[Step]()
    while step := value.maker:
        steps += [] if step.func.is_view or step.name == "_unsafe_view" else [step]
        kin = [each for each in step.variables if each.is_activation == value.is_activation and each.maker]
        leaves = {each: each.finite().requires_grad_() for each in kin}
        with torch.enable_grad():
            output = step.replay(leaves)[step.outputs.index(value)]
        if not output.requires_grad:
            break
        seed = torch.zeros_like(output).masked_fill(mark, torch.nan)
        marks = [x.isnan() for x in torch.autograd.grad(output, [*leaves.values()], seed, materialize_grads=True)]
        single = [pair for pair in zip(leaves, marks, strict=True) if pair[1].sum() == 1]
        if single:
            value, mark = max(single, key=lambda pair: pair[1].numel())
        elif len(step.inputs) == len(kin) == 1 and marks[0].shape == mark.shape:  # a normalisation of each row
            value = kin[0]
        else:
            break
    return steps[::-1]


def _own_steps(call: Call) -> list[Step]:
    """Return the steps that made nothing but scores. A wider projection may hold the values too."""

    def has_their_rows(step: Step) -> bool:
        made = step.outputs[0].tensor
        is_alike = (
            made.ndim == call.scores.ndim and made.select(call.dim, 0).shape == call.scores.select(call.dim, 0).shape
        )
        return is_alike or made.numel() == call.scores.numel()

    return [step for step in _steps_to(call) if has_their_rows(step) or not applies_a_matrix(step)]


def stay_loud(calls: list[Call], run: Run) -> list[Call]:
    """Return the calls in which lowering all scores alike, at some step of their making, leaves a row where it was."""
    loud, chains = [], {call: _steps_to(call) for call in calls}
    for depth in range(max(map(len, chains.values()), default=0)):
        steps = {call: chain[depth] for call, chain in chains.items() if depth < len(chain)}
        alike, at_random = (_Lowering(calls, steps.values(), at_random=each) for each in (False, True))
        run(alike)
        run(at_random)
        loud += [call for call in steps if (alike.moved[call] < 0.05 * at_random.moved[call]).any()]
    return loud


def reach_the_output_twice(calls: list[Call], run: Run) -> list[Call]:
    """Return the calls whose scores change the model's first output although their softmax gives the same weights."""

    choices: dict[Any, Tensor] = {}

    def output_when_lowering(some: list[Call]) -> Tensor:
        steps = (step for call in some for step in _own_steps(call)[:1])
        output = run(_Lowering(calls, steps, at_random=True, choices=choices))
        tensors = (x.float() for x in tensors_in(output) if x.is_floating_point() and x.numel() > 1)
        return next(tensors, torch.zeros(1)).nan_to_num(0, 0, 0)

    def changes_the_output(some: list[Call]) -> bool:
        return bool((output_when_lowering(some) - expected).abs().max() > 1e-4 * expected.abs().max())

    if not calls:
        return []
    expected = output_when_lowering([])
    return [call for call in calls if changes_the_output([call])] if changes_the_output(calls) else []
