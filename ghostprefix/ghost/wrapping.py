"""Attach the ghost to a model, pause it, and take it off."""

import logging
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
from .anatomy import Layer, cache_name_of, find_backbones, layers_of, parameters_of, towers_of, transformers_models_in
from .counts import LEARNED, Asked, N, add_learned, by_attention, checked_n, learned_in, remove_learned
from .guard import ATTENTION_PATHS, Guard, lost_backbone
from .hooks import ATTRIBUTE, Hooks, hooks_in, is_hooked, one_forward, paused, remove_hooks
from .projections import SlotWithoutCache
from .record import KEPT, KEY, Record, is_by_loading, record_in, record_of, start_recording, stop_recording
from .slot import Slot
from .support import check_n, check_support

log = logging.getLogger(__name__)
Model = TypeVar("Model", bound=nn.Module)


def wrap(model: Model, *, n: Asked = None, learn_n: bool | None = None, allow_untested: bool = False) -> Model:
    """Make every attention head of `model` compute softmax_n, in place, and return the model.

    `n` is any positive number, or a list with one for each layer, where 0 leaves a layer stock. `learn_n` gives each
    head a parameter, ln n, to train from there. Both default to what the model has or was saved with, or else to 1.
    `allow_untested` accepts a model type or custom code that has not been tested; run `verify` on it first.
    Raises `UnsupportedModelError`, and changes nothing, if the result would not be exact.
    An export has its ghost among its tokens: it gets no second one, and becomes safe to train.
    """
    record, is_new = requested_record(model, n, allow_untested, learn_n), not ghost_count(model)
    _wrap(model, record, by_loading=False)
    if is_new and (towers := towers_of(transformers_models_in(model)[0].config)):
        log.warning("The language decoder has the ghost. The %s tower keeps stock softmax.", " and ".join(towers))
    return model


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
    if has_slots:
        check_n(backbones, record.n, learn_n=record.learn_n)
    known = record_of(model) or record
    if (known.n, known.learn_n) != (record.n, record.learn_n):
        remove_learned(model)
    if _is_damaged(model) or _setting_of(model) != (record.n, record.learn_n and has_slots):
        detach(model)
    if has_slots:
        attach(model, record)
    elif not ghost_count(model):
        sinks.attach(backbones[0], record) if record.sinks else baked.attach(backbones[0], record)
    start_recording(model, record, [backbone.module for backbone in backbones], by_loading=by_loading)
    return model


def unwrap(model: Model) -> Model:
    """Make `model` exactly the stock model again, in place, and return it. A learned n is lost."""
    detach(model)
    remove_learned(model)
    stop_recording(model)
    return model


def is_wrapped(model: nn.Module) -> bool:
    """Whether `model` has the ghost. `disabled` does not change the answer."""
    return bool(ghost_count(model)) and not _is_damaged(model)


@contextmanager
def disabled(model: Model) -> Iterator[Model]:
    """Run stock softmax inside the block. It nests, and like `torch.no_grad` it affects this thread alone."""
    if ghost_count(model) and not _has_slots(model):
        raise UnsupportedModelError("an export's ghost is a token or a weight of its own, so it cannot be disabled.")
    with paused(hooks_in(model)):
        yield model


@contextmanager
def ghost_attached(model: nn.Module, record: Record) -> Iterator[None]:
    """For the block, hooks supply the ghost, whether the model is wrapped, stock or an export."""
    with ExitStack() as undo:
        if record.sinks and record.learn_n:
            raise UnsupportedModelError("this export's sinks were learned, so no ghost equals them. Use its source.")
        if _has_slots(model) and _setting_of(model) != (record.n, record.learn_n):
            undo.callback(_wrap, model, record_of(model) or Record(), by_loading=is_by_loading(model))
            for name, log_n in learned_in(model).items():
                undo.callback(model.get_submodule(name.rpartition(".")[0]).register_parameter, LEARNED, log_n)
            unwrap(model)
        if not _has_slots(model):
            if ghost_count(model):
                undo.callback(wrap, model)
                detach(model)
            if not learned_in(model):
                undo.callback(remove_learned, model)
            undo.callback(detach, model)
            undo.enter_context(sinks.sinks_at(model, 0))
            attach(model, replace(record, allow_untested=True))
        yield


@contextmanager
def stock_softmax(model: nn.Module) -> Iterator[None]:
    """`disabled`, for a model that no other thread uses, which may be an export with sinks."""
    with paused(hooks_in(model)), sinks.sinks_at(model, 0):
        yield


def requested_record(
    model: nn.Module, n: Asked = None, allow_untested: bool = False, learn_n: bool | None = None
) -> Record:
    asked, (current, learns) = None if n is None else checked_n(n), _setting_of(model)
    if current and not is_by_loading(model):
        if asked not in (None, current):
            raise InputError(f"the model is already wrapped with n={current}. Unwrap it before you ask for n={asked}.")
        if learns and learn_n is False:
            raise InputError("the model has a learned n, which this would lose. Unwrap it first.")
    for inner in transformers_models_in(model):  # which a model's own class may have loaded without us
        mark.unmark(vars(inner.config))
    if (known := record_of(model)) is None:
        baked.require_no_ghost_token(model)
        known = Record(learn_n=learns)
    elif known.learn_n and known.needs_hooks and learn_n is None and not learned_in(model):
        raise InputError("this model's learned n was dropped as it loaded. Import ghostprefix before you load it.")
    if not known.needs_hooks and (asked not in (None, known.n) or learn_n not in (None, known.learn_n)):
        raise InputError(f"this is an export with n={known.n}, which cannot change.")
    learn_n = known.learn_n if learn_n is None else learn_n
    untested = allow_untested or known.allow_untested
    return replace(known, n=asked or current or known.n, learn_n=learn_n, allow_untested=untested)


def ghost_count(model: nn.Module) -> N:
    """The model's n, or 0."""
    return next((hooks.n for hooks in hooks_in(model)), 0)


def zero_tokens_in(attention: nn.Module) -> int:
    """As it would run now."""
    slots = (hooks for hooks in hooks_in(attention, recurse=False) if isinstance(hooks, Slot))
    return sum(slot.n for slot in slots if not slot.is_paused())


def make_room_for_learned_n(model: Any) -> None:
    """As a saved model is built, so that its loader finds a place for those weights."""
    if (record := record_in(model.config)) and record.learn_n and record.needs_hooks:
        add_learned(layers_of(model), record.n)


def attach(model: nn.Module, record: Record) -> None:
    """The hooks alone, without the record. Layers that already have theirs keep them."""
    backbones, layers = find_backbones(model), layers_of(model)
    check_support(model, backbones, allow_untested=record.allow_untested)
    check_n(backbones, record.n, learn_n=record.learn_n)
    was_wrapped, counts = ghost_count(model), by_attention(layers, record.n)
    try:
        if record.learn_n:
            add_learned(layers, record.n)
        for layer in layers:
            _attach_to_layer(layer, counts, learns=record.learn_n)
        for backbone in backbones:
            if not any(isinstance(hooks, Guard) for hooks in hooks_in(backbone.module)):
                Guard(record.n, backbone).attach(backbone.module)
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


def _setting_of(model: nn.Module) -> tuple[N, bool]:
    return ghost_count(model), any(isinstance(hooks, Slot) and hooks.learns for hooks in hooks_in(model))


def _has_slots(model: nn.Module) -> bool:
    return any(isinstance(hooks, Slot) for hooks in hooks_in(model))


def _attach_to_layer(layer: Layer, counts: dict[nn.Module, float], *, learns: bool) -> None:
    for attention in layer.attentions.values():
        if hooks_in(attention, recurse=False):
            continue
        if not counts[attention]:
            Hooks(0).attach(attention)  # which tells the guard that it is stock on purpose
            continue
        cache_name = cache_name_of(attention) or ""
        kind = Slot if cache_name else SlotWithoutCache
        slot = kind(counts[attention], learns=learns, parameters=parameters_of(attention), cache_name=cache_name)
        slot.attach(attention)
        if isinstance(slot, SlotWithoutCache):
            slot.strip(attention)
        _resize_causal_buffer(attention, slot.n)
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
    if ATTRIBUTE not in vars(model) or torch.compiler.is_dynamo_compiling():
        return super(PreTrainedModel, model).__call__(*args, **kwargs)
    with one_forward():
        return super(PreTrainedModel, model).__call__(*args, **kwargs)


PreTrainedModel.__call__ = _checked_call
