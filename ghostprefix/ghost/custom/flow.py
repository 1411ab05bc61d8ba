"""Tell attention from any other softmax, by where its axis comes from and where it goes.

A softmax is attention if its axis came from an activation, and is then summed against the vectors of another one.
A router's axis comes from a weight. A loss is summed against nothing, or against single numbers.

`Flow` watches torch's low-level operations, and labels the axes of their results. A label belongs to a range of strides
in a tensor's storage, so it holds for every view of that storage, and only operations that compute need a rule.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...internals import OperationMode, has_storage, name_of_operation, tensors_in, writes
from ..compiler import size_hint

KERNELS = re.compile(r"flash_?att|flex_att|efficient_att|varlen_att|paged_att|sageatt|fmha", re.IGNORECASE)
FUSED = re.compile(f"{KERNELS.pattern}|dot_?product|multi_head|encoder_layer|safe_?softmax", re.IGNORECASE)
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv")
_SUMS = ("sum", "mean")
_FROM_A_WEIGHT, _ONCE_FROM_A_WEIGHT = "from a weight", "from a weight, and since an activation's in a product"
_SHIFTED = "shifted by its largest entry"


@dataclass(eq=False)
class Softmax:
    """One call that may be attention, and what has become of its result so far."""

    caller: Any
    operation: str
    is_over_activations: bool = True
    is_normalised: bool = True  # an `exp` is only once it has been summed
    weighs_values: bool = False
    is_shifted: bool = False
    was_checked: bool = False
    heads: int = 1

    @property
    def is_attention(self) -> bool:
        return self.is_over_activations and self.is_normalised and self.weighs_values


class _Weighted(NamedTuple):
    """The label of an axis along which values were multiplied by a softmax's weights, and not summed yet."""

    softmax: Softmax


Labels = set[tuple[Any, float, float]]  # each with the range that it holds for
Axes = list[Labels | None]  # None where no activation varies along the axis


@dataclass
class _Storage:
    is_activation: bool  # or else it was made of weights and constants alone
    labels: Labels = field(default_factory=set)
    is_maximum: bool = False
    exponentials: dict[int, Softmax | None] = field(default_factory=dict)  # of it, by axis


class Flow(OperationMode):
    """Follows the operations that run within it. `find_caller` says whose a softmax is, or None to pass over it."""

    calls_seen = 0  # of softmax and of attention kernels, by all flows

    def __init__(self, find_caller: Callable[[], Any], *, spares_parameters: bool = False) -> None:
        super().__init__(spares_parameters=spares_parameters)
        self.find_caller = find_caller
        self.softmaxes: list[Softmax] = []
        self._storages: WeakKeyDictionary[Any, _Storage] = WeakKeyDictionary()

    def add_weights(self, weights: Iterable[Tensor]) -> None:
        for weight in filter(has_storage, weights):
            self._storages.setdefault(weight.untyped_storage(), _Storage(is_activation=False))

    @torch.compiler.disable
    def has_softmax_in(self, arguments: Any) -> bool:
        known = (self._storages.get(x.untyped_storage()) for x in _tensors_in(arguments))
        labels = (label for storage in known if storage for label, *_ in storage.labels)
        return any(isinstance(label, Softmax | _Weighted) for label in labels)

    def is_from_a_weight(self, scores: Tensor, dim: int) -> bool:
        labels = self._axes(scores)[dim]
        return labels is None or _FROM_A_WEIGHT in _names(labels)

    def see(self, func: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        name, inputs, result = name_of_operation(func), _tensors_in(given), run()
        self.add_weights(x for x in inputs if isinstance(x, nn.Parameter))  # a view of one no longer shows it
        Flow.calls_seen += name == "_softmax" or bool(FUSED.search(func.name()))
        if FUSED.search(func.name()) and (caller := self.find_caller()):
            self.softmaxes.append(Softmax(caller, name, weighs_values=True))
        for output in _tensors_in(result):
            if inputs and (func.is_view or name == "_unsafe_view"):  # that of a tensor subclass may not share storage
                self._storages[output.untyped_storage()] = self._storage(inputs[0])
            elif writes(func) or all(output is not x for x in inputs):
                takes_only_a_shape = name.startswith("new_") or name.endswith("_like")
                self._follow(name, given, [] if takes_only_a_shape else inputs, output)
        return result

    def _follow(self, name: str, given: dict[str, Any], inputs: list[Tensor], output: Tensor) -> None:
        is_activation = any(self._storage(x).is_activation for x in inputs)
        if not is_activation:
            self._storages.setdefault(output.untyped_storage(), _Storage(is_activation=False))
        axes = _merged(self._operands(name, given, inputs, output) if inputs else [], output.ndim)
        if name == "sub" and len(inputs) == 2 and self._storage(inputs[1]).is_maximum:
            axes = [labels | _whole(_SHIFTED) for labels in axes]
        if is_activation:
            storage = self._storages.setdefault(output.untyped_storage(), _Storage(is_activation=True))
            storage.is_activation, storage.is_maximum = True, name in ("max", "amax")
            self._label(output, axes)
        if name in ("_softmax", "_log_softmax") and output.ndim:
            self._label_axis(output, given["dim"], self._start(name, inputs[0], given["dim"]))
        elif name == "logsumexp" and given["dim"]:
            self._label_axis(inputs[0], given["dim"][0], self._start(name, inputs[0], given["dim"][0]))
        elif name == "exp":  # a formula may take it twice, once for the sum
            known = self._storage(inputs[0]).exponentials
            for dim in range(output.ndim):
                known[dim] = known.get(dim) or self._start(name, output, dim)
                self._label_axis(output, dim, known[dim])

    def _operands(self, name: str, given: dict[str, Any], inputs: list[Tensor], output: Tensor) -> list[Axes]:
        """Return the labels that each operand passes on, with its axes where the output has them."""
        operands = [self._axes(x) for x in inputs]
        if name in _PRODUCTS:
            return [*operands[:-2], *_multiplied(*operands[-2:])]
        if name == "convolution":
            return [[None if dim == 1 else _past_a_product(labels) for dim, labels in enumerate(operands[0])]]
        if name == "embedding":
            return [[set() for _ in output.shape]]
        if name == "stack":
            dim = given.get("dim", 0) % output.ndim
            return [[*axes[:dim], None, *axes[dim:]] for axes in operands]
        if name == "mul" and len(operands) == 2:
            return [_weighting(*operands), _weighting(*reversed(operands))]
        if output.ndim < inputs[0].ndim or name in _SUMS:
            dims = given.get("dim")
            dims = {dim % max(inputs[0].ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims or ())}
            for dim in dims if name in _SUMS and operands[0] else ():
                _note_sum(operands[0][dim])
            if output.ndim < inputs[0].ndim:
                return [[labels for dim, labels in enumerate(operands[0]) if dim not in dims]]
        return operands

    def _start(self, operation: str, scores: Tensor, dim: int) -> Softmax | None:
        """Note that scores are being normalised along an axis, and return the softmax if it may be attention."""
        if not scores.ndim or size_hint(scores.shape[dim]) < 2 or not (caller := self.find_caller()):
            return None
        softmax = Softmax(caller, operation, not self.is_from_a_weight(scores, dim), is_normalised=operation != "exp")
        softmax.is_shifted = _SHIFTED in _names(self._axes(scores)[dim])
        # Heads are parts of a projection's output, so their axes come from a weight.
        between = (labels for labels in self._axes(scores)[1:-2] if labels is not None)
        if dim in (-1, scores.ndim - 1) and all({_FROM_A_WEIGHT, _ONCE_FROM_A_WEIGHT} & {*_names(x)} for x in between):
            softmax.heads = math.prod(map(size_hint, scores.shape[1:-2]))
        self.softmaxes.append(softmax)
        return softmax if softmax.is_over_activations else None

    def _label_axis(self, tensor: Tensor, dim: int, softmax: Softmax | None) -> None:
        if softmax:
            self._label(tensor, [_whole(softmax) if x == dim % tensor.ndim else set() for x in range(tensor.ndim)])

    def _storage(self, tensor: Tensor) -> _Storage:
        """Return what is known of a tensor. One that was not seen to be made is an activation."""
        return self._storages.setdefault(tensor.untyped_storage(), _Storage(is_activation=tensor.ndim > 0))

    def _axes(self, tensor: Tensor) -> Axes:
        """Return each axis's labels, with ranges in steps of that axis: a reshape may have merged several."""
        storage, axes = self._storage(tensor), []
        for size, stride in _layout(tensor):
            end = size * stride
            within = ((label, low, high) for label, low, high in storage.labels if low < end and stride < high)
            varies = storage.is_activation and tensor.is_floating_point() and size > 1 and stride > 0
            axes.append(
                {
                    (label, max(low / stride, 1), high / stride if high < end else math.inf)
                    for label, low, high in within
                }
                if varies
                else None
            )
        return axes

    def _label(self, tensor: Tensor, axes: list[Labels]) -> None:
        for (size, stride), labels in zip(_layout(tensor), axes, strict=True):
            ranges = {(label, low * stride, min(high, size) * stride) for label, low, high in labels if low < size}
            self._storage(tensor).labels |= ranges


def calls_in_history(outputs: Any) -> int:
    """Count the calls of softmax and of attention kernels that autograd has recorded, in whichever thread."""
    nodes, waiting = set(), [x.grad_fn for x in tensors_in(outputs)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return sum(node.name().startswith("Softmax") or bool(FUSED.search(node.name())) for node in nodes)


def _merged(operands: list[Axes], ndim: int) -> list[Labels]:
    """Broadcast the operands' labels. An axis comes from a weight unless some activation has it from elsewhere."""
    merged = []
    for dim in range(-ndim, 0):
        varying = [labels for axes in operands if len(axes) >= -dim and (labels := axes[dim]) is not None]
        labels = set().union(*varying) if varying else _whole(_FROM_A_WEIGHT)
        is_from_a_weight = all(_FROM_A_WEIGHT in _names(each) for each in varying)
        merged.append({each for each in labels if is_from_a_weight or each[0] != _FROM_A_WEIGHT})
    return merged


def _multiplied(left: Axes, right: Axes) -> list[Axes]:
    """Return what the factors of a matrix product pass on, and note the weights that it sums against vectors."""
    if len(right) == 1:
        return [[_past_a_product(left[0])]]
    for summed, other_summed, other_kept in ((left[-1], right[-2], right[-1]), (right[-2], left[-1], left[-2])):
        for softmax in _softmaxes(summed) if other_summed is not None and other_kept is not None else ():
            softmax.weighs_values = True
    return [[*left[:-2], _past_a_product(left[-2]), None], [*right[:-2], None, _past_a_product(right[-1])]]


def _past_a_product(labels: Labels | None) -> Labels | None:
    """Return an activation's labels after a product along another axis. Talking heads still mix weights."""
    if labels is None:
        return None
    kept = {each for each in labels if isinstance(each[0], Softmax) and each[0].operation == "_softmax"}
    return kept | {(_ONCE_FROM_A_WEIGHT, low, high) for label, low, high in labels if label == _FROM_A_WEIGHT}


def _weighting(weights: Axes, values: Axes) -> Axes:
    """Return the labels that one factor gives an elementwise product. They show if it weights the other's vectors."""
    ndim = max(len(weights), len(values))
    pairs = list(zip(*([None] * (ndim - len(axes)) + axes for axes in (weights, values)), strict=True))
    if not any(ours is None and theirs is not None for ours, theirs in pairs):
        return weights
    return [
        ours and {(_Weighted(x) if isinstance(x, Softmax) and theirs is not None else x, *span) for x, *span in ours}
        for ours, theirs in pairs
    ]


def _note_sum(labels: Labels | None) -> None:
    for label in _names(labels):
        if isinstance(label, _Weighted):
            label.softmax.weighs_values = True
        elif isinstance(label, Softmax):
            label.is_normalised = True


def _whole(label: Any) -> Labels:
    return {(label, 1, math.inf)}


def _names(labels: Labels | None) -> list[Any]:
    return [label for label, *_ in labels or ()]


def _softmaxes(labels: Labels | None) -> list[Softmax]:
    return [label for label in _names(labels) if isinstance(label, Softmax)]


def _layout(tensor: Tensor) -> list[tuple[int, int]]:
    return [(size_hint(tensor.size(dim)), size_hint(tensor.stride(dim))) for dim in range(tensor.ndim)]


def _tensors_in(nested: Any) -> list[Tensor]:
    return [x for x in tensors_in(nested) if has_storage(x)]


def weights_in(model: nn.Module) -> list[Tensor]:
    """Return all parameters and buffers, without running any method that the model overrides."""
    modules, waiting = set(), [model]
    while waiting:
        module = waiting.pop()
        modules.add(module)
        waiting += [child for child in module._modules.values() if child is not None and child not in modules]
    return [x for each in modules for x in (*each._parameters.values(), *each._buffers.values()) if x is not None]
