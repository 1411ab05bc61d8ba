"""Record torch's low-level operations, so that each can be run again and asked what depends on what.

A tensor is a `View` of a `Memory`, and a `Step` turns memories into new ones. So views, writes in place, `detach` and
`no_grad` need no rule, and neither does any operation: autograd knows its derivative.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...internals import has_storage, name_of_operation, tensors_in, writes
from ..compiler import size_hint


class Origin(IntEnum):
    """What a tensor was made from. Its highest ingredient counts."""

    CONSTANT = 0
    WEIGHT = 1
    INPUT = 2


@dataclass(eq=False, repr=False)
class Memory:
    """A tensor's storage, between two writes."""

    size: int
    dtype: torch.dtype
    device: torch.device
    origin: Origin
    kept: Tensor | None = None
    maker: "Step | None" = None

    @property
    def varies(self) -> bool:
        """Whether it has a derivative that the weights or the inputs can move."""
        return self.origin > Origin.CONSTANT and (self.dtype.is_floating_point or self.dtype.is_complex)

    def values(self) -> Tensor:
        """Return a finite copy in at least float32. Made-up values stand in for those that were not kept."""
        dtype = _widened(self.dtype)
        if self.kept is not None:
            return self.kept.to(dtype).nan_to_num(posinf=1e30, neginf=-1e30)
        return (0.1 + 0.8 * self.noise()).to(dtype)  # a mask is all true, and an index 0

    def noise(self) -> Tensor:
        return torch.rand(self.size, device="cpu", generator=torch.Generator().manual_seed(self.size)).to(self.device)


@dataclass(frozen=True)
class View:
    memory: Memory
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset)

    def flattened(self, tensor: Tensor) -> Tensor:
        """Return a whole memory's values, which are `tensor` in this view and zero elsewhere."""
        flat = tensor.new_zeros(self.memory.size)
        self.of(flat).copy_(tensor)
        return flat


Flats = dict[Memory, Tensor]


@dataclass(eq=False, repr=False)
class Step:
    index: int
    func: Any
    arguments: dict[str, Any]
    views: list[View]  # among the arguments
    outputs: list[View] = field(default_factory=list)
    written: View | None = None  # if it works in place

    @property
    def name(self) -> str:
        return name_of_operation(self.func)

    @property
    def parents(self) -> list[Memory]:
        return list(dict.fromkeys(view.memory for view in self.views if view.memory.varies))

    @property
    def children(self) -> list[Memory]:
        return [view.memory for view in self.outputs if view.memory.varies]

    @property
    def matrices(self) -> list[Memory]:
        """The weights among its arguments, other than biases and gains."""
        weights = (view for view in self.views if view.memory.origin == Origin.WEIGHT)
        return [
            x.memory
            for x in weights
            if sum(min(n - 1, step) > 0 for n, step in zip(x.shape, x.strides, strict=True)) > 1
        ]

    def pull(self, gradients: Sequence[Flats]) -> list[Flats]:
        """Carry each set of gradients back from the step's children to its parents."""
        runs = self._runs()
        return [_sum(_gradients(children, each, parents) for parents, children in runs) for each in gradients]

    def push(self, changes: Sequence[Flats]) -> list[Flats]:
        """Carry each set of small changes on from the step's parents to its children.

        Each result also has an entry for a parent that multiplies a change, which says where it does.
        """
        linear = []
        for parents, children in self._runs():
            probes = {memory: torch.ones_like(x).requires_grad_() for memory, x in children.items()}
            linear.append((_gradients(children, probes, parents, create_graph=True), probes | parents))
        return [_sum(_gradients(pulled, each, sources) for pulled, sources in linear) for each in changes]

    def _runs(self) -> list[tuple[Flats, Flats]]:
        """Run the step again, and return its parents and children. A mask that has no values is tried both ways."""
        flats = {view.memory: view.memory.values() for view in self.views}
        turned = {memory: ~flat for memory, flat in flats.items() if memory.kept is None and flat.dtype == torch.bool}
        return [self._run_again(each) for each in (flats, *([flats | turned] if turned else []))]

    def _run_again(self, flats: Flats) -> tuple[Flats, Flats]:
        if "c10d" in self.func.namespace:
            raise RuntimeError("it passes through another process")
        parents = {memory: flats[memory].requires_grad_() for memory in self.parents}
        if self.written:
            flats[self.outputs[0].memory] = flats[self.written.memory].clone()

        def tensor_of(view: View) -> Tensor:
            return view.of(flats[self.outputs[0].memory if view is self.written else view.memory])

        func = _plain_attention if "scaled_dot_product" in self.name else self.func
        results = tensors_in(func(**tree_map_only(View, tensor_of, self.arguments)))
        if self.written:
            return parents, {self.outputs[0].memory: flats[self.outputs[0].memory]}
        pairs = zip(self.outputs, results, strict=False)
        return parents, {view.memory: view.flattened(x) for view, x in pairs if x.requires_grad}


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Tensor:
    """Compute what a fused attention kernel does. Those have no second derivative, which `push` needs."""
    mask = given.get("attn_mask", given.get("attn_bias"))
    options = {"is_causal": given.get("is_causal", False), "scale": given.get("scale"), "enable_gqa": True}
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, **options)[0]


def _sum(every: Iterable[Flats]) -> Flats:
    total: Flats = {}
    for flats in every:
        total |= {memory: flat + total.get(memory, 0) for memory, flat in flats.items()}
    return total


def _gradients(outputs: Flats, seeds: Flats, inputs: Flats, *, create_graph: bool = False) -> Flats:
    seeded = [memory for memory in outputs if memory in seeds and outputs[memory].requires_grad]
    if not seeded:
        return {}
    found = torch.autograd.grad(
        [outputs[memory] for memory in seeded],
        list(inputs.values()),
        [seeds[memory].to(outputs[memory].dtype) for memory in seeded],
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    return {memory: x for memory, x in zip(inputs, found, strict=True) if x is not None}


class Tape:
    """The steps of a run. Without `keeps_values` it holds only shapes, indices and masks, and so little memory."""

    def __init__(self, *, keeps_values: bool) -> None:
        self.keeps_values = keeps_values
        self.steps: list[Step] = []
        self._memories: WeakKeyDictionary[Any, dict[torch.dtype, Memory]] = WeakKeyDictionary()

    def declare(self, tensors: Iterable[Tensor], origin: Origin) -> None:
        """Say what tensors are that no step makes. Any other such tensor counts as an input."""
        for tensor in tensors:
            if not nn.parameter.is_lazy(tensor):
                self.view_of(tensor, origin)

    def view_of(self, tensor: Tensor, origin: Origin = Origin.INPUT) -> View:
        if not has_storage(tensor):  # nothing can be asked of it, and running its step again fails
            return View(Memory(0, tensor.dtype, tensor.device, origin), (1,), (1,), 0)
        known = self._memories.setdefault(tensor.untyped_storage(), {})
        if tensor.dtype not in known:
            origin = Origin.WEIGHT if isinstance(tensor, nn.Parameter) else origin
            known[tensor.dtype] = self._new_memory(tensor, origin)
        shape, strides = (tuple(map(size_hint, each)) for each in (tensor.shape, tensor.stride()))
        return View(known[tensor.dtype], shape, strides, size_hint(tensor.storage_offset()))

    def record(self, func: Any, given: dict[str, Any], run: Any) -> tuple[Any, Step]:
        """Run one operation, and return its result and its step."""
        arguments = tree_map(_plain, tree_map_only(Tensor, self.view_of, given))
        views = [each for each in tree_leaves(arguments) if isinstance(each, View)]
        step = Step(len(self.steps), func, arguments, views)
        if writes(func) and views:
            step.written = arguments.get("out", views[0])
            old = step.written.memory
            old.kept = None if old.kept is None else old.kept.clone()
        result = run()
        takes_only_a_shape = step.name.startswith("new_") or step.name.endswith("_like")
        origin = max([Origin.CONSTANT, *(view.memory.origin for view in views if not takes_only_a_shape)])
        for tensor in tensors_in(result):
            if step.written and has_storage(tensor):
                self._memories.pop(tensor.untyped_storage(), None)
            step.outputs.append(self.view_of(tensor, origin))
        is_a_view = all(output.memory in (view.memory for view in views) for output in step.outputs)
        if origin > Origin.CONSTANT and not is_a_view:
            self.steps.append(step)
            for output in step.outputs:
                output.memory.maker = step
        return result, step

    def steps_after(self, memories: Iterable[Memory]) -> list[Step]:
        return self.steps[min((memory.maker.index + 1 if memory.maker else 0 for memory in memories), default=0) :]

    def _new_memory(self, tensor: Tensor, origin: Origin) -> Memory:
        ends = ((size_hint(n) - 1) * size_hint(step) for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        stored = size_hint(tensor.untyped_storage().nbytes()) // tensor.element_size()
        size = max(stored, size_hint(tensor.storage_offset()) + sum(ends) + 1 if size_hint(tensor.numel()) else 0)
        memory = Memory(size, tensor.dtype, _plain(tensor.device), origin)
        if has_values(tensor) and size == stored and (self.keeps_values or not tensor.is_floating_point()):
            memory.kept = tensor.detach().as_strided((size,), (1,), 0)
        return memory


def has_values(tensor: Tensor) -> bool:
    """Return whether a tensor holds its own numbers. One that is traced, sharded or on the meta device does not."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def _plain(argument: Any) -> Any:
    """Return an argument as it is when its step runs again: on real numbers, in at least float32."""
    if isinstance(argument, torch.dtype):
        return _widened(argument)
    if isinstance(argument, torch.device) and argument.type == "meta":
        return torch.device("cpu")
    return size_hint(argument) if isinstance(argument, torch.SymInt) else argument


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype
