"""Record a run's low-level operations with their real values, so that parts of it can be run again."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...internals import OperationMode, has_storage, name_of_operation, tensors_in


@dataclass(eq=False, repr=False)
class Value:
    tensor: Tensor
    is_activation: bool
    is_weight: bool = False  # a parameter or a buffer, or made from those alone
    maker: "Step | None" = None

    def finite(self) -> Tensor:
        return self.tensor.nan_to_num().clamp(-1e4, 1e4) if self.tensor.is_floating_point() else self.tensor.clone()


@dataclass(eq=False, repr=False)
class Step:
    index: int
    turn: int  # among the steps of this function, which names the step in another run
    func: Any
    arguments: dict[str, Any]
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return name_of_operation(self.func)

    @property
    def inputs(self) -> list[Value]:
        return [each for each in tree_leaves(self.arguments) if isinstance(each, Value)]

    @property
    def variables(self) -> list[Value]:
        """The inputs that have a derivative, and are not constant."""
        varying = (each for each in self.inputs if each.is_activation or each.is_weight)
        return [each for each in varying if each.tensor.is_floating_point() or each.tensor.is_complex()]

    def replay(self, tensors: Mapping[Value, Tensor]) -> list[Tensor]:
        """Run the step again, with these tensors in place of some of its inputs."""
        given = tree_map_only(Value, lambda x: tensors[x].clone() if x in tensors else x.finite(), self.arguments)
        if self.name == "detach":
            return [given["self"]]
        is_view = self.name in ("view", "_unsafe_view") and "size" in given  # a copy may be laid out otherwise
        return tensors_in(given["self"].reshape(given["size"]) if is_view else self.func(**given))


@dataclass(eq=False, repr=False)
class Call:
    """One call of softmax, with copies of its tensors, which the model may go on to overwrite."""

    site: Any
    step: Step
    scores: Tensor
    weights: Tensor

    @property
    def dim(self) -> int:
        return int(self.step.arguments["dim"])


class Tape(OperationMode):
    """Records the operations that run within it. `site` names each softmax among them as it runs, or gives None."""

    def __init__(self, model: nn.Module, site: Callable[[], Any]) -> None:
        super().__init__(spares_parameters=True)
        self._site, self._turns = site, Counter[Any]()
        self.steps: list[Step] = []
        self.calls: list[Call] = []
        self._values: dict[int, tuple[Tensor, Value]] = {}  # by id, with the tensor so that no other gets that id
        self._state = {x.untyped_storage() for x in (*model.parameters(), *model.buffers()) if has_storage(x)}

    def see(self, func: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        self._turns[func] += 1
        step = Step(len(self.steps), self._turns[func], func, tree_map_only(Tensor, self._value_of, given))
        result = run()
        inputs = [] if step.name.startswith("new_") or step.name.endswith("_like") else step.inputs
        is_activation = any(each.is_activation for each in inputs)
        is_weight = not is_activation and any(each.is_weight for each in inputs)
        for tensor in tensors_in(result):
            step.outputs.append(Value(tensor.detach(), is_activation, is_weight, step))
            self._values[id(tensor)] = tensor, step.outputs[-1]
            if has_storage(tensor):
                (self._state.discard if is_activation else self._state.add)(tensor.untyped_storage())
        self.steps.append(step)
        if step.name in ("_softmax", "_log_softmax") and result.ndim and (site := self._site()):
            self.calls.append(Call(site, step, given["self"].detach().clone(), result.detach().clone()))
        return result

    def _value_of(self, tensor: Tensor) -> Value:
        is_activation = tensor.ndim > 0 and not (has_storage(tensor) and tensor.untyped_storage() in self._state)
        _, value = self._values.get(id(tensor), (None, None))
        if value is None or is_activation > value.is_activation:  # an input, or filled in through a view
            value = Value(tensor.detach(), is_activation, is_weight=not is_activation and tensor.ndim > 0)
            self._values[id(tensor)] = tensor, value
        return value


def entries_of(call: Call, ranks: slice) -> Tensor:
    """Return a mask of some entries in the least masked row of a softmax, by their rank from the heaviest."""
    rows = call.scores.float().softmax(call.dim).nan_to_num().movedim(call.dim, -1)
    flat = rows.reshape(-1, rows.shape[-1])
    chosen, mask = torch.special.entr(flat).sum(-1).argmax(), torch.zeros_like(flat, dtype=torch.bool)
    mask[chosen, flat[chosen].argsort(descending=True)[ranks]] = True
    return (mask & (flat > 0)).view(rows.shape).movedim(-1, call.dim)
