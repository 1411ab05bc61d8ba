"""Find which of a run's softmaxes were attention, by experiments on a tape of its operations.

A softmax is attention if its axis came from an activation, and is then summed against the vectors of another one. To
see that, a whole row is marked with NaN, and so are a few of its entries. The two marks stay apart for as long as the
axis lasts, and an operation that sums it makes them one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...internals import OperationMode, has_storage, name_of_operation, tensors_in

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "convolution")
Marks = tuple[Tensor, Tensor]  # where a whole row has gone, and where a few of its entries have


@dataclass(eq=False)
class _Value:
    tensor: Tensor
    is_activation: bool
    maker: "_Step | None" = None

    def with_nan(self, mark: Tensor | None = None) -> Tensor:
        """Return a copy that is finite but for the mark."""
        if not self.tensor.is_floating_point():
            return self.tensor.clone()
        finite = self.tensor.nan_to_num().clamp(-1e4, 1e4)
        return finite if mark is None else finite.masked_fill(mark, torch.nan)


@dataclass(eq=False)
class _Step:
    func: Any
    arguments: dict[str, Any]
    outputs: list[_Value]

    @property
    def name(self) -> str:
        return name_of_operation(self.func)

    @property
    def inputs(self) -> list[_Value]:
        return [each for each in tree_leaves(self.arguments) if isinstance(each, _Value)]

    def replay(self, tensors: dict[_Value, Tensor]) -> list[Tensor]:
        given = tree_map_only(_Value, lambda x: tensors[x].clone() if x in tensors else x.with_nan(), self.arguments)
        is_view = self.name in ("view", "_unsafe_view") and "size" in given  # a copy may be laid out otherwise
        return tensors_in(given["self"].reshape(given["size"]) if is_view else self.func(**given))

    def activations(self) -> list[_Value]:
        return [each for each in self.inputs if each.is_activation and each.tensor.is_floating_point()]


class Tape(OperationMode):
    """Records the operations that run within it. `name_of_call` names each softmax among them as it runs."""

    def __init__(self, model: nn.Module, name_of_call: Callable[[], Any]) -> None:
        super().__init__(spares_parameters=True)
        self._name_of_call, self._names = name_of_call, dict[_Step, Any]()
        self._steps: list[_Step] = []
        self._values: dict[int, tuple[Tensor, _Value]] = {}  # by id, with the tensor so that no other gets that id
        self._weights = {x.untyped_storage() for x in (*model.parameters(), *model.buffers()) if has_storage(x)}

    def see(self, func: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        step = _Step(func, tree_map_only(Tensor, self._value_of, given), [])
        result = run()
        takes_a_shape = step.name.startswith("new_") or step.name.endswith("_like")
        is_activation = not takes_a_shape and any(each.is_activation for each in step.inputs)
        for tensor in tensors_in(result):
            value = _Value(tensor.detach(), is_activation, step)
            step.outputs.append(value)
            self._values[id(tensor)] = tensor, value
            if has_storage(tensor):
                (self._weights.discard if is_activation else self._weights.add)(tensor.untyped_storage())
        self._steps.append(step)
        if step.name == "_softmax":
            self._names[step] = self._name_of_call()
        return result

    def _value_of(self, tensor: Tensor) -> _Value:
        is_activation = tensor.ndim > 0 and not (has_storage(tensor) and tensor.untyped_storage() in self._weights)
        _, value = self._values.get(id(tensor), (None, None))
        if value is None or is_activation > value.is_activation:  # an input, or filled in through a view
            value = _Value(tensor.detach(), is_activation)
            self._values[id(tensor)] = tensor, value
        return value

    def attentions(self) -> Iterator[Any]:
        """Yield the name of each softmax that was attention."""
        for step, name in self._names.items():
            (scores,), (weights,), dim = step.inputs, step.outputs, step.arguments["dim"]
            if name is not None and scores.is_activation and weights.tensor.ndim and weights.tensor.shape[dim] > 1:
                marks = _marks_in(weights.tensor, dim)
                if _came_from_an_activation(scores, marks) and self._weighs_vectors(step, marks):
                    yield name

    def _weighs_vectors(self, softmax: _Step, marks: Marks) -> bool:
        marked, weighted = {softmax.outputs[0]: marks}, set[_Value]()
        for step in self._steps[self._steps.index(softmax) + 1 :]:
            carriers = [each for each in step.inputs if each in marked]
            if not carriers:
                continue
            meets_values = any(each not in marked for each in step.activations())
            is_product, was_weighted = step.name in _PRODUCTS, not weighted.isdisjoint(carriers)
            runs = [step.replay({x: x.with_nan(marked[x][which]) for x in carriers}) for which in (0, 1)]
            for output, row, few in zip(step.outputs, *([x.isnan() for x in run] for run in runs), strict=True):
                if few.any() and row.equal(few):  # the axis was summed
                    if row.sum() > 1 and (meets_values if is_product else was_weighted):
                        return True
                elif few.any() and not (is_product and was_weighted):
                    marked[output] = row, few
                    if was_weighted or (
                        step.name == "mul" and meets_values and row.sum() > marked[carriers[0]][0].sum()
                    ):
                        weighted.add(output)
        return False


def _marks_in(weights: Tensor, dim: int) -> Marks:
    """Mark the row that is least masked, and its largest entries."""
    rows = weights.nan_to_num().float().movedim(dim, -1)
    row, few = torch.zeros(2, rows.shape[:-1].numel(), rows.shape[-1], dtype=torch.bool, device=rows.device)
    chosen = torch.special.entr(rows).sum(-1).argmax()
    entries = rows.reshape(row.shape)[chosen]
    row[chosen] = few[chosen, entries.topk(2 if entries.count_nonzero() > 2 else 1).indices] = True
    return row.view(rows.shape).movedim(-1, dim), few.view(rows.shape).movedim(-1, dim)


def _came_from_an_activation(value: _Value, marks: Marks) -> bool:
    """Follow the marks back, as gradients, to the product that made their axis."""
    step = value.maker
    if step is None or step.name == "embedding":
        return True
    with torch.enable_grad():
        leaves = {each: each.with_nan().requires_grad_() for each in step.activations()}
        output = step.replay(leaves)[step.outputs.index(value)] if leaves else value.tensor
    if not output.requires_grad:
        return False
    seeds = (torch.zeros_like(output).masked_fill(mark, torch.nan) for mark in marks)
    runs = [
        torch.autograd.grad(output, [*leaves.values()], x, retain_graph=True, materialize_grads=True) for x in seeds
    ]
    for source, row, few in zip(leaves, *([x.isnan() for x in run] for run in runs), strict=True):
        if (
            few.any()
            and not row.equal(few)
            and (step.name in _PRODUCTS or _came_from_an_activation(source, (row, few)))
        ):
            return True
    return False
