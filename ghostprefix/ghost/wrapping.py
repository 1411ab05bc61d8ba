"""Attach the ghost to a model, pause it, and take it off."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from .. import compat
from ..errors import InputError, UnsupportedModelError
from . import baked, mark, sinks
from .anatomy import Layer, cache_name_of, find_backbones, parameters_of, transformers_models_in
from .guard import ATTENTION_PATHS, Guard, lost_backbone
from .hooks import ATTRIBUTE, hooks_in, is_hooked, one_forward, paused, remove_hooks
from .record import KEPT, KEY, Record, is_by_loading, is_count, record_in, record_of, start_recording, stop_recording
from .slot import Slot
from .support import check_support

Model = TypeVar("Model", bound=nn.Module)


def wrap(model: Model, *, n: int | None = None, allow_untested: bool = False) -> Model:
    """Make every attention head of `model` compute softmax_n, in place, and return the model.

    `n` is the number of ghosts: by default what the model already has or was saved with, or else 1.
    `allow_untested` accepts a model type or custom code that has not been tested; run `verify` on it first.
    Raises `UnsupportedModelError`, and changes nothing, if the result would not be exact.
    An export has its ghost among its tokens: it gets no second one, and becomes safe to train.
    """
    return _wrap(model, requested_record(model, n, allow_untested), by_loading=False)


def wrap_as_saved(model: nn.Module) -> None:
    """For a model whose config has a record. Programs that open format 1 expect a stock model, and get one."""
    config = transformers_models_in(model)[0].config
    mark.unmark(vars(config))
    if (record := record_in(config)) and record.needs_hooks and vars(config)[KEY]["format"] > 1:
        _wrap(model, record, by_loading=True)


def _wrap(model: Model, record: Record, *, by_loading: bool) -> Model:
    backbones = find_backbones(model)
    has_slots = record.needs_hooks or _has_slots(model)
    check_support(model, backbones, allow_untested=record.allow_untested or not has_slots)
    if _is_damaged(model) or any(hooks.n != record.n for hooks in hooks_in(model)):
        detach(model)
    if has_slots:
        attach(model, record.n, allow_untested=record.allow_untested)
    elif not ghost_count(model):
        sinks.attach(backbones[0], record.n) if record.sinks else baked.attach(backbones[0], record)
    start_recording(model, record, [backbone.module for backbone in backbones], by_loading=by_loading)
    return model


def unwrap(model: Model) -> Model:
    """Make `model` exactly the stock model again, in place, and return it."""
    detach(model)
    stop_recording(model)
    return model


def is_wrapped(model: nn.Module) -> bool:
    """Whether `model` has the ghost. `disabled` does not change the answer."""
    return ghost_count(model) > 0 and not _is_damaged(model)


@contextmanager
def disabled(model: Model) -> Iterator[Model]:
    """Run stock softmax inside the block. It nests, and like `torch.no_grad` it affects this thread alone."""
    if ghost_count(model) and not _has_slots(model):
        raise UnsupportedModelError("an export's ghost is a token or a weight of its own, so it cannot be disabled.")
    with paused(hooks_in(model)):
        yield model


@contextmanager
def ghost_attached(model: nn.Module, n: int) -> Iterator[None]:
    """For the block, hooks supply the ghost, whether the model is wrapped, stock or an export."""
    with ExitStack() as undo:
        if _has_slots(model) and ghost_count(model) != n:  # it was wrapped by loading, and another n is asked for
            undo.callback(_wrap, model, record_of(model) or Record(), by_loading=True)
            unwrap(model)
        if not _has_slots(model):
            if ghost_count(model):
                undo.callback(wrap, model)
                detach(model)
            undo.callback(detach, model)
            undo.enter_context(sinks.sinks_at(model, 0))
            attach(model, n, allow_untested=True)
        yield


@contextmanager
def stock_softmax(model: nn.Module) -> Iterator[None]:
    """`disabled`, for a model that no other thread uses, which may be an export with sinks."""
    with paused(hooks_in(model)), sinks.sinks_at(model, 0):
        yield


def require_count(n: int | None) -> None:
    if n is not None and not is_count(n):
        raise InputError(f"n must be a whole number of ghosts, 1 or more, not {n!r}.")


def requested_record(model: nn.Module, n: int | None, allow_untested: bool = False) -> Record:
    require_count(n)
    current = ghost_count(model)
    if current and n not in (None, current) and not is_by_loading(model):
        raise InputError(f"the model is already wrapped with n={current}. Unwrap it before you ask for n={n}.")
    for inner in transformers_models_in(model):  # which a model's own class may have loaded without us
        mark.unmark(vars(inner.config))
    if (known := record_of(model)) is None:
        baked.require_no_ghost_token(model)
        known = Record()
    if not known.needs_hooks and n not in (None, known.n):
        raise InputError(f"this is an export with n={known.n}, which cannot change.")
    return replace(known, n=n or current or known.n, allow_untested=allow_untested or known.allow_untested)


def ghost_count(model: nn.Module) -> int:
    return next((hooks.n for hooks in hooks_in(model)), 0)


def attach(model: nn.Module, n: int, *, allow_untested: bool) -> None:
    """The hooks alone, without the record. Layers that already have theirs keep them."""
    backbones = find_backbones(model)
    check_support(model, backbones, allow_untested=allow_untested)
    was_wrapped = ghost_count(model)
    try:
        for backbone in backbones:
            for layer in backbone.layers:
                _attach_to_layer(layer, n)
            if not any(isinstance(hooks, Guard) for hooks in hooks_in(backbone.module)):
                Guard(n, backbone).attach(backbone.module)
    except BaseException:
        if not was_wrapped:
            detach(model)
        raise


def detach(model: nn.Module) -> None:
    for module in model.modules() if ghost_count(model) else ():
        if slot := next((hooks for hooks in hooks_in(module, recurse=False) if isinstance(hooks, Slot)), None):
            _resize_causal_buffer(module, -slot.n)
        vars(module).pop(ATTENTION_PATHS, None)
    remove_hooks(model)


def _is_damaged(model: nn.Module) -> bool:
    return any(hooks_in(module, recurse=False) and not is_hooked(module) for module in model.modules())


def _has_slots(model: nn.Module) -> bool:
    return any(isinstance(hooks, Slot) for hooks in hooks_in(model))


def _attach_to_layer(layer: Layer, n: int) -> None:
    for attention in layer.attentions.values():
        if not hooks_in(attention, recurse=False):
            Slot(n, parameters=parameters_of(attention), cache_name=str(cache_name_of(attention))).attach(attention)
            _resize_causal_buffer(attention, n)
    vars(layer.module)[ATTENTION_PATHS] = [path.split(".") for path in layer.attentions]


def _resize_causal_buffer(attention: nn.Module, change: int) -> None:
    """Some attention keeps a causal triangle as large as the context, which the ghost would overflow."""
    for name in compat.unsaved_buffers(attention):
        buffer = compat.buffers(attention)[name]
        if buffer is not None and buffer.dtype == torch.bool and buffer.ndim == 4:
            size = buffer.shape[-1] + change
            compat.buffers(attention)[name] = buffer.new_ones((1, 1, size, size)).tril()


@torch.compiler.assume_constant_result
def _why_stock(model: Any) -> str | None:
    """Why a call would run stock softmax where the ghost is due. A model built from a saved config gets it now."""
    if KEPT in vars(model):
        return lost_backbone(model)
    if KEY in vars(model.config) and not ghost_count(model):
        wrap_as_saved(model)
        if not ghost_count(model) and (record := record_in(model.config)) and record.needs_hooks:
            warnings.warn(
                "This model was saved with the ghost, in format 1, and is running stock softmax. Call "
                "`ghostprefix.wrap` on it, or `ghostprefix.unwrap` if that is what you want.",
                stacklevel=2,
            )
    return None


def _checked_call(model: Any, *args: Any, **kwargs: Any) -> Any:
    if fault := _why_stock(model):
        raise UnsupportedModelError(fault)
    if ATTRIBUTE not in vars(model) or torch.compiler.is_compiling():
        return super(PreTrainedModel, model).__call__(*args, **kwargs)
    with one_forward():
        return super(PreTrainedModel, model).__call__(*args, **kwargs)


PreTrainedModel.__call__ = _checked_call
