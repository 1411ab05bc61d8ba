"""`wrap` and `unwrap`: give a model the ghost together with its record, pause it, and take both off."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from ..errors import InputError, UnsupportedModelError
from ..ghost import LEARNED, learned_in, run_while_tracing, set_window
from ..ghost.attaching import attach, detach, ghost_count, guard_heads, has_zero_tokens, is_damaged, learns_n
from ..ghost.counts import N, add_learned, checked_n
from ..ghost.custom.attaching import is_own
from ..ghost.hooks import BASE, Hooks, hooks_in, paused, remove_hooks
from ..ghost.learned import remove_learned
from ..ghost.refit import Refit
from ..ghost.transformers.anatomy import find_backbones, layers_of, towers_of, transformers_models_in
from ..ghost.transformers.guard import Guard
from ..ghost.transformers.support import check_n, check_support
from ..options import Asked
from .exports import attach_sink_check, attach_token_check, require_no_ghost_token, sinks_at
from .folding import has_folded_refit, stock_softmax_refusal
from .own_models import forget_own_record
from .record import KEY, Record, unmark
from .state import Ghost, Origin, State, drop_records, forget, record_of, snapshot, state_of, states_in
from .stored import ghost_in_config

log = logging.getLogger(__name__)


def wrap_transformers_model(
    model: nn.Module, n: Asked = None, learn_n: bool | None = None, allow_untested: bool = False
) -> None:
    """Give a transformers model the ghost, as `wrap` was asked to."""
    record, is_new = requested_record(model, n, allow_untested, learn_n), not ghost_count(model)
    if learned_in(model) and learn_n is None and record.n != (record_of(model) or record).n:
        warnings.warn(f"The n that this model learned is discarded, and starts again from {record.n}.", stacklevel=3)
    install(model, _for_all_weights(model, record))
    if is_new and (towers := towers_of(transformers_models_in(model)[0].config)):
        log.warning("The language decoder has the ghost. The %s tower keeps stock softmax.", " and ".join(towers))


def _for_all_weights(model: nn.Module, record: Record) -> State:
    """Return a state in which the base and all adapters have this record. A stock adapter gets the base's refit."""
    state = snapshot(model) or State.new(model, record, ghost_in_config(transformers_models_in(model)[0].config))
    base = state.ghosts[BASE] or Ghost(record)
    for name, ghost in state.ghosts.items():
        kept = ghost or base
        state.ghosts[name] = Ghost(record, kept.refit, kept.log_n if kept.record.formula == record.formula else ())
    if record.learn_n and state.layer and state.record.formula != record.formula:
        state.owner = next(iter(state.layer.active_adapters), BASE)
    return replace(state, record=record, origin=Origin.WRAP)


def give_refit(model: nn.Module, refit: Refit | None) -> None:
    """Give a wrapped model's base and adapters this refit, in place of any that they have."""
    state = snapshot(model)
    assert state is not None
    state.ghosts = {name: ghost and replace(ghost, refit=refit) for name, ghost in state.ghosts.items()}
    state.keep_on(model)


def give_window(model: nn.Module, window: int) -> None:
    """Give a model in a user's hands a window, unless its ghost would slide out of that."""
    if (record_of(model) or Record()).tokens:
        raise UnsupportedModelError(
            "this export's ghost is a token, which would slide out of a window. Use its source."
        )
    set_window(model, window)


@contextmanager
def trying(model: nn.Module, refit: Refit) -> Iterator[None]:
    """Give a wrapped model that has no refit this one, for the block."""
    try:
        give_refit(model, refit)
        yield
    finally:
        give_refit(model, None)


def install(model: nn.Module, state: State) -> None:
    """Give a model the ghost that a `State` describes. If the model is refused, nothing is changed."""
    record, backbones = state.record, find_backbones(model)
    by_hooks = record.needs_hooks or has_zero_tokens(model)
    _check(model, record, by_hooks=by_hooks)
    _require_ghost_in_refitted_layers(state)
    _remove_other_learned_n(model, record)
    remove_hooks(model, WrapOnFirstCall)
    if is_damaged(model) or _setting_of(model) != (record.n, record.learn_n and by_hooks):
        detach(model)
    if by_hooks:
        attach(model, record.n, learn_n=record.learn_n, allow_untested=record.allow_untested)
    elif not ghost_count(model):
        (attach_sink_check if record.sinks else attach_token_check)(backbones[0], record)
    guard_heads(model, record.n)
    state.keep_on(model)


def install_or_defer(model: nn.Module, state: State) -> None:
    """Give a loaded model its saved ghost. If the model is refused, each call raises until the cause is mended."""
    try:
        install(model, state)
    except UnsupportedModelError:  # the caller may yet choose another back end, or `allow_untested`
        detach(model)
        _remove_other_learned_n(model, state.record)
        make_room_for_learned_n(model, state.record)
        state.keep_on(model)
        # A model's `forward` may be called directly, so its backbones get the hook too.
        for module in {transformers_models_in(model)[0], *(backbone.module for backbone in find_backbones(model))}:
            WrapOnFirstCall(0).attach(module)


def wrap_as_saved(model: nn.Module, **hub: Any) -> None:
    """Give a model that has just been built or loaded the ghost that its config records."""
    config = transformers_models_in(model)[0].config
    unmark(vars(config))
    if ghost := ghost_in_config(config, **hub):
        install_or_defer(model, State.new(model, ghost.record, ghost))


class WrapOnFirstCall(Hooks):
    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        _install_deferred(module)


@run_while_tracing
def _install_deferred(model: nn.Module) -> None:
    if state := snapshot(model):
        install(model, state)


def _check(model: nn.Module, record: Record, *, by_hooks: bool) -> None:
    if not record.sinks:
        check_support(model, find_backbones(model), allow_untested=record.allow_untested or not by_hooks)
    if by_hooks:
        check_n(find_backbones(model), record.n, learn_n=record.learn_n)


def _require_ghost_in_refitted_layers(state: State) -> None:
    refits = [ghost.refit for ghost in state.ghosts.values() if ghost and ghost.refit]
    for index, n in enumerate(state.record.n if isinstance(state.record.n, tuple) else ()):
        if not n and any(re.match(rf"{index}\..*bias", name) for refit in refits for name in refit.changes):
            raise InputError(f"layer {index} is refitted, so its n cannot be 0. Unwrap, and refit with this n.")


def _remove_other_learned_n(model: nn.Module, record: Record) -> None:
    if (record_of(model) or record).formula != record.formula:
        remove_learned(model)


def remove_ghost(model: nn.Module) -> None:
    """Take everything of the ghost off a model, even if its weights are wrong without it."""
    detach(model)
    remove_learned(model)
    forget(model)
    drop_records(model)
    forget_own_record(model)


@contextmanager
def stock_softmax(model: nn.Module) -> Iterator[None]:
    """Run stock softmax inside the block. Unlike `disabled` it takes an export, whose sinks go off in all threads."""
    if has_folded_refit(model):
        raise stock_softmax_refusal()
    with paused(hooks_in(model)), sinks_at(model, 0):
        yield


@contextmanager
def without_zero_tokens(model: nn.Module) -> Iterator[None]:
    """Leave the zero tokens out inside the block, but keep the refit, as a reference with explicit softmax_n needs."""
    with paused([hooks for hooks in hooks_in(model) if not isinstance(hooks, Guard)]):
        yield


@contextmanager
def restoring(model: nn.Module) -> Iterator[ExitStack]:
    """Restore a model's present ghost after the block. To keep a change, call `pop_all` on what this yields."""
    state, learned = snapshot(model), learned_in(model)
    configs = [(inner.config, vars(inner.config).get(KEY)) for inner in transformers_models_in(model)]

    def restore() -> None:
        remove_ghost(model)
        for name, log_n in learned.items():
            model.get_submodule(name.rpartition(".")[0]).register_parameter(LEARNED, log_n)
        for config, fields in configs:
            if fields is not None:
                setattr(config, KEY, fields)
        if state:
            install_or_defer(model, state)

    with ExitStack() as undo:
        undo.callback(restore)
        yield undo


@contextmanager
def ghost_attached(model: nn.Module, record: Record) -> Iterator[None]:
    """Let hooks supply the ghost for the block, whether the model is wrapped, stock or an export."""
    if record.sinks and record.learn_n:
        raise UnsupportedModelError("this export's sinks were learned, so no ghost equals them. Use its source.")
    state = state_of(model)
    is_on = state is None or state.formulas[state.active_name()] == record.formula
    with ExitStack() as undo:
        if not (is_on and has_zero_tokens(model) and _setting_of(model) == (record.n, record.learn_n)):
            undo.enter_context(restoring(model))
            if record.needs_hooks:
                install(model, _for_all_weights(model, replace(record, allow_untested=True)))
            else:
                detach(model)
                undo.enter_context(sinks_at(model, 0))
                _check(model, replace(record, allow_untested=True), by_hooks=True)
                attach(model, record.n, allow_untested=True)
        yield


def requested_record(
    model: nn.Module, n: Asked = None, allow_untested: bool = False, learn_n: bool | None = None
) -> Record:
    """Return the record that `wrap` would give the model, or raise if the request conflicts with what it has."""
    asked, (current, learns) = None if n is None else checked_n(n), _setting_of(model)
    if current and {state.origin for state in states_in(model)} != {Origin.LOADER}:
        if asked not in (None, current):
            raise InputError(f"the model is already wrapped with n={current}. Unwrap it before you ask for n={asked}.")
        if learns and learn_n is False:
            raise InputError("the model has a learned n, which this would lose. Unwrap it first.")
    for inner in transformers_models_in(model):  # which a model's own class may have loaded without us
        unmark(vars(inner.config))
    known = record_of(model)
    if known is None:
        require_no_ghost_token(model)
        known = Record(learn_n=learns)
    elif known.learn_n and known.needs_hooks and learn_n is None and not learned_in(model):
        raise InputError("this model's learned n was dropped as it loaded. Import ghostprefix before you load it.")
    if not known.needs_hooks and (asked not in (None, known.n) or learn_n not in (None, known.learn_n)):
        raise InputError(f"this is an export with n={known.n}, which cannot change.")
    learn_n = known.learn_n if learn_n is None else learn_n
    untested = allow_untested or known.allow_untested
    return replace(known, n=asked or current or known.n, learn_n=learn_n, allow_untested=untested, refit_digest=None)


def make_room_for_learned_n(model: nn.Module, record: Record | None) -> None:
    """Add the parameters of a learned n to a model that has no hooks yet, so that its loader finds them."""
    if record and record.learn_n and record.needs_hooks:
        add_learned(layers_of(model), record.n)


def require_whole(model: nn.Module) -> None:
    """Raise unless the whole model has one and the same ghost.

    A saved model has one record, and gets the ghost wherever `wrap` would put it.
    """
    if not has_zero_tokens(model) or is_own(model):
        return
    due = {attention for layer in layers_of(model) for attention in layer.attentions.values()}
    hooked = {module for module in model.modules() if has_zero_tokens(module, recurse=False)}
    is_one = len({state.record.formula for state in states_in(model)}) <= 1
    if not (is_one and hooked <= due and all(hooks_in(attention, recurse=False) for attention in due)):
        raise UnsupportedModelError(
            f"only a part of this {type(model).__name__} has the ghost, or its parts differ, and it would not reload "
            "so. Save each part on its own, or unwrap it and wrap the whole."
        )


def _setting_of(model: nn.Module) -> tuple[N, bool]:
    return ghost_count(model), learns_n(model)
