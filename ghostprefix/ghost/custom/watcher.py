"""Watch a run of a model: put its operations on a tape, and note each softmax among them, however it is spelled."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...internals import OperationMode, tensors_in
from .axis import Marks, halves
from .tape import Memory, Origin, Step, Tape, View, has_values

KERNELS = re.compile(r"flash_?att|flex_att|efficient_att|varlen_att|paged_att|sageatt|fmha", re.IGNORECASE)
FUSED = re.compile(f"{KERNELS.pattern}|dot_?product|multi_head|encoder_layer|safe_?softmax", re.IGNORECASE)
# The operations that can take the ghost.
SOFTMAX_CALL, SDPA_CALL, MULTIHEAD_CALL = "_softmax", "SDPA", "MultiheadAttention"
_ADDS_UP = re.compile("sum$|mean|vector_norm|_add|_reduce")  # and so may normalise what `exp` has made


@dataclass(eq=False, repr=False)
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
        if not (isinstance(dim, int) and shape and all(shape)):
            return None
        return "exp" if summed else step.name, name, dim % len(shape)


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
