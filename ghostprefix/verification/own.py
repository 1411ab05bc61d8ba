"""Verify a model of one's own on its example inputs. The reference finds the attention by itself."""

import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..api import wrap
from ..errors import InputError, UnsupportedModelError, first_line
from ..ghost import LEARNED, Inputs, borrowed, call, copy_of, detach_own, ghost_count, is_own, own_hooks, unpaused
from ..internals import Tensors, tensors_in, without_function_modes
from ..options import Verify
from ..running import evaluating, float64_device, where_float64_is
from ..saving.own_models import own_records
from ..saving.record import Record
from .account import Account, Entry, account_of, swap_in
from .behaviour import behaviour
from .checks import CONTROL_MARGIN, TOLERANCE, compare, compare_gradients, control
from .float64 import in_float64
from .inputs import require_plain_weights
from .reference.swap import Change, Site
from .report import Check, Report, Softmax, place, within
from .runs import Outputs
from .setup import setup_of

Counts = dict[nn.Module, float | Tensor]
# For each dtype: what follows a check's name, its limit, and how many limits away stock softmax must be.
_PRECISIONS = {torch.float64: ("", TOLERANCE, CONTROL_MARGIN), torch.float32: (" in float32", 1e-4, 10)}


def verify_own(model: nn.Module, inputs: Inputs, options: Verify) -> Report:
    """Check the user's own modules. A transformers model among them runs with its ghost throughout."""
    n, learn_n = options.n, options.learn_n
    require_plain_weights(model)
    with where_float64_is(model), borrowed(model), unpaused():
        inputs = copy_of(inputs, model, lambda x: x.to(float64_device(x.device)))
        if not own_records(model) or n is not None or learn_n is not None:  # or else it is checked as the user left it
            n = n if n is not None or own_records(model) else ghost_count(model) or 1
            wrap(model, n=n, learn_n=learn_n, inputs=inputs)
        with evaluating(model):
            account = _account_in_this_thread(model, inputs)
            record = next(iter(own_records(model).values()), Record(ghost_count(model)))
            counts = _n_by_module(model, record, account)
            dtype, checks = _in_the_widest_dtype(partial(_checks, model, inputs, account, counts))
        softmaxes = tuple(_described(model, site, entry, counts) for site, entry in account.items())
    return Report(type(model).__name__, record.n, checks, record.learn_n, setup_of(model, inputs, dtype), softmaxes)


def _account_in_this_thread(model: nn.Module, inputs: Inputs) -> Account:
    def require_this_thread(thread: int, module: nn.Module, args: Any) -> None:
        if threading.get_ident() != thread:
            raise UnsupportedModelError(f"`verify` cannot follow {type(module).__name__} into another thread.")

    with borrowed(model):
        for module in (each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)):
            module.register_forward_pre_hook(partial(require_this_thread, threading.get_ident()))
        return account_of(model, inputs)


def _described(model: nn.Module, site: Site, entry: Entry, counts: Counts) -> Softmax:
    if entry.word is not None:
        reason = "as you said"
    elif entry.is_attention and not _is_due(model, site, entry, counts):
        reason = "its n is 0"
    else:
        reason = "" if entry.has_ghost and entry.is_attention else entry.opinion.value
    return Softmax(place(model, site), entry.has_ghost, reason)


def _is_due(model: nn.Module, site: Site, entry: Entry, counts: Counts) -> bool:
    """Return whether a site should have the ghost."""
    n = counts.get(model.get_submodule(site[0]), 0)
    return entry.is_attention and (isinstance(n, Tensor) or n > 0)


def _in_the_widest_dtype(checks: Callable[[torch.dtype], tuple[Check, ...]]) -> tuple[torch.dtype, tuple[Check, ...]]:
    for dtype in _PRECISIONS:
        try:
            return dtype, checks(dtype)
        except (UnsupportedModelError, InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model may insist on its dtype in any words
            cause = error
    raise UnsupportedModelError(
        f"the reference runs this model in neither float64 nor float32: {first_line(cause)}"
    ) from cause


def _checks(
    model: nn.Module, inputs: Inputs, account: Account, counts: Counts, dtype: torch.dtype
) -> tuple[Check, ...]:
    suffix, limit, margin = _PRECISIONS[dtype]
    due = [site for site, entry in account.items() if _is_due(model, site, entry, counts)]
    wrong = [site for site, entry in account.items() if entry.has_ghost != (site in due)]
    fault = f"{'no' if wrong[0] in due else 'a'} ghost in {place(model, wrong[0])}" if wrong else ""
    accounted = within("softmaxes", len(wrong), fault=fault)
    if not due and not is_own(model):  # all its attention is in its transformers model
        return (accounted,)

    def explicit(n: Counts, change: Change | None = None) -> Outputs:
        reference = swap_in(model, n, by_hand=due, stock=account.keys() - due, change=change)
        return _run(model, inputs, dtype, {path for path, _ in due}, reference)

    stock, expected, actual = (
        explicit({}),
        explicit(counts),
        _run(model, inputs, dtype, {path for path, _ in due}, None),
    )
    return (
        compare(f"outputs{suffix}", actual, expected, limit),
        compare_gradients(actual, expected, limit),
        control(stock, expected, margin * limit),
        accounted,
        *behaviour(model, inputs, due, lambda change: explicit(counts, change).output),
    )


def _n_by_module(model: nn.Module, default: Record, account: Account) -> Counts:
    """Return each attention's n, from what was asked for and what the reference saw attend, and not from the hooks."""
    counts: Counts = {}
    records, paths = own_records(model), {module: path for path, module in model.named_modules()}
    attending = {path for (path, _), entry in account.items() if entry.is_attention}
    attending |= {paths[module] for module, hooks in own_hooks(model).items() if hooks.heads and not hooks.n}
    # Attention outside all wrapped parts is due the ghost too, so that it fails. Inner records come later, and win.
    for path, record in ({"": default} | records).items():
        modules = [module for module in model.get_submodule(path).modules() if paths[module] in attending]
        if isinstance(record.n, tuple) and len(record.n) != len(modules) and path in records:
            raise InputError(f"n has {len(record.n)} entries, and {len(modules)} modules attend on these inputs.")
        each = record.n if isinstance(record.n, tuple) else [record.n] * len(modules)
        counts |= dict.fromkeys(modules, 1) | {x: getattr(x, LEARNED, n) for x, n in zip(modules, each, strict=False)}
    return counts


def _run(model: nn.Module, inputs: Inputs, dtype: torch.dtype, attending: Collection[str], reference: Any) -> Outputs:
    """Run a model with its ghost, or else unwrapped within `reference`. Keep the outputs of the modules that attend."""
    layers: Tensors = {}

    def widened(tensor: Tensor) -> Tensor:  # as a cache that is written in place has to be
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def keep(path: str, module: nn.Module, args: Any, output: Any) -> None:
        layers.setdefault(path, _joined(output).detach().cpu())

    given = copy_of(inputs, model, widened)
    with borrowed(model, widened), torch.enable_grad(), ExitStack() as modes:
        sketches = modes.enter_context(in_float64(model, in_blocks=False, dtype=dtype))
        with without_function_modes():
            for path in filter(None, attending):
                model.get_submodule(path).register_forward_hook(partial(keep, path))
            if reference:
                detach_own(model)
        if reference:
            modes.enter_context(reference)
        output = _joined(call(model, given))
        if not output.requires_grad:
            raise UnsupportedModelError(f"{type(model).__name__} returns no tensor that has a gradient.")
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        loss = (output * direction).sum()
        # From an edge, and not a tensor, so that a checkpoint's second run is within the modes too.
        torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in sketches.items()}
    return Outputs(output.detach().cpu(), layers, gradients)


def _joined(output: Any) -> Tensor:
    """Return the numbers in an output as one vector, without the huge ones that stand for a mask."""
    parts = [x.masked_fill(x < -1e30, 0).flatten() for x in tensors_in(output) if x.is_floating_point()]
    return torch.cat([*parts, torch.zeros(1, device=parts[0].device if parts else None)])
