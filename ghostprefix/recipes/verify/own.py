"""Verify a model of one's own on its example inputs. The checks run on copies that share its parameters."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ...compat import buffers, tensors_in, tree_map_only
from ...errors import InputError, UnsupportedModelError
from ...ghost import LEARNED, Asked, Inputs, call, inner_model, scratch_copy, unpaused
from ...models.evaluation import evaluating
from ...models.precision import in_double, where_float64_is
from ...reference.swap import Counts, explicit_attention
from ...wrapping.api import unwrap, wrap
from ...wrapping.own_models import own_record
from ...wrapping.record import Record
from .checks import compare, compare_gradients, control
from .float64 import in_float64
from .inputs import require_plain_weights
from .report import Report
from .runs import Run


def verify_own(model: nn.Module, inputs: Inputs | None, n: Asked, learn_n: bool | None) -> Report:
    if inputs is None:
        raise InputError(f"{type(model).__name__} is no transformers model, so `verify` needs `inputs=(x,)` for it.")
    require_plain_weights(model := inner_model(model))
    wrapped = wrap(scratch_copy(model), n=n, learn_n=learn_n, inputs=inputs)
    record = own_record(wrapped)
    assert record is not None
    inputs = tree_map_only(Tensor, lambda x: _wide(x.detach()), inputs)
    with where_float64_is(wrapped), evaluating(wrapped), unpaused():
        stock, attending = _run(wrapped, inputs, 0)
        expected, _ = _run(wrapped, inputs, _n_by_path(wrapped, attending, record))
        actual, _ = _run(wrapped, inputs, None)
    checks = compare("outputs", actual, expected), compare_gradients(actual, expected), control(stock, expected)
    return Report(type(model).__name__, record.n, checks, record.learn_n)


def _n_by_path(model: nn.Module, attending: set[str], record: Record) -> dict[str, float | Tensor]:
    """Return each attention's n, from what was asked for and what the reference saw attend, and not from the hooks."""
    modules = {path: module for path, module in model.named_modules() if path in attending}
    each = record.n if isinstance(record.n, tuple) else [record.n] * len(modules)
    if len(each) != len(modules):
        raise InputError(f"n has {len(each)} entries, and {len(modules)} modules attend on these inputs.")
    return {path: getattr(module, LEARNED, n) for (path, module), n in zip(modules.items(), each, strict=True)}


def _run(wrapped: nn.Module, inputs: Inputs, explicit: dict[str, Any] | int | None) -> tuple[Run, set[str]]:
    """Run with the ghost, or unwrapped with `explicit` as the reference's n. Also return the modules that attended."""
    model = _wide_copy(wrapped)
    attending: set[str] = set()
    reference: Any = nullcontext()
    if explicit is not None:
        counts: Counts = (
            explicit if isinstance(explicit, int) else {model.get_submodule(p): n for p, n in explicit.items()}
        )
        reference = explicit_attention(unwrap(model), counts, lambda name, *_: attending.add(name))
    torch.manual_seed(0)
    with torch.enable_grad(), in_float64(wrapped, in_blocks=False) as sketches, reference:
        outputs = [x for x in tensors_in(call(model, inputs)) if x.is_floating_point()]
        if not any(x.requires_grad for x in outputs):
            raise UnsupportedModelError(f"{type(model).__name__} returns no tensor that has a gradient.")
        output = torch.cat([x.masked_fill(x.isneginf(), 0).flatten() for x in outputs])
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        loss = (output * direction).sum()
        # From an edge, and not a tensor, so that a checkpoint's second run is within the modes too.
        torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in sketches.items()}
    return Run(output.detach().cpu(), {}, gradients), attending


def _wide_copy(model: nn.Module) -> nn.Module:
    """Return a copy whose buffers are float64, as a cache that is written in place has to be."""
    model = scratch_copy(model)
    for module in model.modules():
        for holder in (buffers(module), vars(module)):
            holder.update({name: _wide(x) for name, x in holder.items() if type(x) is Tensor})
    return model


def _wide(tensor: Tensor) -> Tensor:
    return in_double(tensor) if tensor.is_floating_point() else tensor
