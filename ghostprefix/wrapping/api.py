"""`wrap` and `unwrap`: give a model the ghost together with its record, pause it, and take both off."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from ..compat import run_while_tracing
from ..errors import InputError, UnsupportedModelError
from ..ghost.attaching import attach, detach, ghost_count, guard_heads, has_zero_tokens, is_damaged, learns_n
from ..ghost.counts import LEARNED, Asked, N, add_learned, checked_n, learned_in
from ..ghost.custom.attaching import is_own, unreached_attention
from ..ghost.custom.borrowing import Inputs
from ..ghost.hooks import Hooks, hooks_in, paused, remove_hooks
from ..ghost.learned import remove_learned
from ..ghost.transformers.anatomy import find_backbones, layers_of, towers_of, transformers_models_in
from ..ghost.transformers.support import check_n, check_support
from . import adapter_ghosts, mark, sink_export, token_export
from .own_models import forget_own_record, wrap_own
from .record import KEY, Record, record_in
from .state import adapter_ghosts_of, holders_in, is_by_loading, record_of, start_recording, stop_recording

log = logging.getLogger(__name__)
Model = TypeVar("Model", bound=nn.Module)


def wrap(
    model: Model,
    *,
    n: Asked = None,
    learn_n: bool | None = None,
    allow_untested: bool = False,
    inputs: Inputs | None = None,
) -> Model:
    """Make every attention head of a model compute softmax_n, in place.

    The weights stay as they are, so a pretrained model gets worse until it is trained; `refit` avoids that. Wrapping
    twice gives one ghost, and an export gets no second one.

    Args:
        model: A transformers model, with or without an adapter. Or any model of your own that attends.
        n: Any positive number, or a list with one for each layer, where 0 leaves a layer stock. The default is what the
            model has or was saved with, or else 1.
        learn_n: Give each head a parameter, ln n, to train from `n`. The default is what the model has or was saved
            with.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        inputs: Example arguments for a model of your own, as a tuple or a dict. With them, it is checked now and not at
            its first call, and printing it shows which modules have the ghost. Attention that is written by hand needs
            them, as do `learn_n` and a list for `n`.

    Returns:
        The same model.

    Raises:
        UnsupportedModelError: The result would not be exact. Nothing is changed.
        ValueError: `n` is not valid, or conflicts with the ghost that the model has.

    Example:
        >>> ghostprefix.wrap(model)
        >>> ghostprefix.wrap(my_gpt, learn_n=True, inputs=(ids,))
    """
    if is_own(model):
        wrap_own(model, n, learn_n, inputs)
        return model
    record, is_new = requested_record(model, n, allow_untested, learn_n), not ghost_count(model)
    if learned_in(model) and learn_n is None and record.n != (record_of(model) or record).n:
        warnings.warn(f"The n that this model learned is discarded, and starts again from {record.n}.", stacklevel=2)
    known, is_same = adapter_ghosts_of(model), _setting_of(model) == (record.n, record.learn_n)
    _wrap(model, record, by_loading=False)
    adapter_ghosts.forget(model)
    if known and is_same:  # each keeps the n that it learned
        known.records = dict.fromkeys(known.records, record)
        known.keep_on(model)
    elif record.learn_n and hasattr(model, "peft_config"):
        adapter_ghosts.AdapterGhosts.of(model).keep_on(model)
    if is_new and (towers := towers_of(transformers_models_in(model)[0].config)):
        log.warning("The language decoder has the ghost. The %s tower keeps stock softmax.", " and ".join(towers))
    if is_new and (others := unreached_attention(model)):
        log.warning("The transformers model has the ghost. %s keeps stock softmax unless you wrap it too.", others[0])
    return model


def note_as_saved(model: nn.Module, *, base: Record | None) -> None:
    """Undo what `wrap` says of weights other than the active ones: `load` has only honoured their record."""
    for holder in holders_in(model):
        holder.is_as_saved = True
    if hasattr(model, "peft_config") and has_zero_tokens(model):
        known = adapter_ghosts.AdapterGhosts.of(model)
        known.records[adapter_ghosts.BASE] = base
        known.keep_on(model)


def wrap_as_saved(model: nn.Module) -> None:
    """Give a model the ghost that its config records. If that is refused, so is every call until the cause is mended.

    Programs that open format 1 expect a stock model, and get one, which warns when it is called.
    """
    with suppress(UnsupportedModelError):  # the caller may yet choose another back end, or `allow_untested`
        _wrap_as_saved(model)
    record = record_in((outermost := transformers_models_in(model)[0]).config)
    if record and record.needs_hooks and not hooks_in(outermost, recurse=False):
        for module in (outermost, *(each.module for each in find_backbones(model))):  # `forward` may be called directly
            if not hooks_in(module, recurse=False):
                WrapOnFirstCall(0).attach(module)


def _wrap_as_saved(model: nn.Module) -> None:
    config = transformers_models_in(model)[0].config
    mark.unmark(vars(config))
    if (record := record_in(config)) and record.needs_hooks and vars(config)[KEY]["format"] > 1:
        _wrap(model, record, by_loading=True)


class WrapOnFirstCall(Hooks):
    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        _wrap_or_complain(module)


@run_while_tracing
def _wrap_or_complain(model: nn.Module) -> None:
    _wrap_as_saved(model)
    if not ghost_count(model) and record_of(model):
        warnings.warn(
            "This model was saved with the ghost, in format 1, and is running stock softmax. Call "
            "`ghostprefix.wrap` on it, or `ghostprefix.unwrap` if that is what you want.",
            stacklevel=2,
        )


def _check(model: nn.Module, record: Record, *, by_hooks: bool) -> None:
    if not record.sinks:
        check_support(model, find_backbones(model), allow_untested=record.allow_untested or not by_hooks)
    if by_hooks:
        check_n(find_backbones(model), record.n, learn_n=record.learn_n)


def _wrap(model: Model, record: Record, *, by_loading: bool) -> Model:
    backbones, by_hooks = find_backbones(model), record.needs_hooks or has_zero_tokens(model)
    _check(model, record, by_hooks=by_hooks)
    known = record_of(model) or record
    if (known.n, known.learn_n) != (record.n, record.learn_n):
        remove_learned(model)
    remove_hooks(model, WrapOnFirstCall)
    if is_damaged(model) or _setting_of(model) != (record.n, record.learn_n and by_hooks):
        detach(model)
    if by_hooks:
        attach(model, record.n, learn_n=record.learn_n, allow_untested=record.allow_untested)
    elif not ghost_count(model):
        (sink_export if record.sinks else token_export).attach(backbones[0], record)
    guard_heads(model, record.n)
    start_recording(model, record, [backbone.module for backbone in backbones], by_loading=by_loading)
    if kept := adapter_ghosts_of(model):
        kept.keep_on(model)
    return model


def unwrap(model: Model) -> Model:
    """Take the ghost off a model, in place, so that it runs stock softmax again.

    A learned n is lost. What a refit changed in the weights stays.

    Args:
        model: Any model, wrapped or not.

    Returns:
        The same model.

    Raises:
        ValueError: `model` is not an `nn.Module`.

    Example:
        >>> ghostprefix.unwrap(model).save_pretrained("stock")
    """
    detach(model)
    adapter_ghosts.forget(model)
    remove_learned(model)
    stop_recording(model)
    forget_own_record(model)
    return model


def is_wrapped(model: nn.Module) -> bool:
    """Return whether a model has the ghost.

    Args:
        model: Any model.

    Returns:
        True if it has the ghost with all its hooks. `disabled` does not change the answer.

    Raises:
        ValueError: `model` is not an `nn.Module`.

    Example:
        >>> assert ghostprefix.is_wrapped(ghostprefix.wrap(model))
    """
    return bool(ghost_count(model)) and not is_damaged(model)


@contextmanager
def disabled(model: Model) -> Iterator[Model]:
    """Run stock softmax inside a `with` block.

    It nests, and like `torch.no_grad` it affects the current thread alone.

    Args:
        model: Any model, wrapped or not.

    Yields:
        The same model.

    Raises:
        UnsupportedModelError: The model is an export, whose ghost is a token or a weight.

    Example:
        >>> with ghostprefix.disabled(model):
        ...     stock_logits = model(ids).logits
    """
    if ghost_count(model) and not has_zero_tokens(model):
        raise UnsupportedModelError("an export's ghost is a token or a weight of its own, so it cannot be disabled.")
    with paused(hooks_in(model)):
        yield model


@contextmanager
def ghost_attached(model: nn.Module, record: Record) -> Iterator[None]:
    """Let hooks supply the ghost for the block, whether the model is wrapped, stock or an export."""
    with ExitStack() as undo:
        if record.sinks and record.learn_n:
            raise UnsupportedModelError("this export's sinks were learned, so no ghost equals them. Use its source.")
        if (known := adapter_ghosts_of(model)) and known.formula_of(known.active()) != record.formula:
            adapter_ghosts.forget(model)
            undo.callback(known.keep_on, model)
        if has_zero_tokens(model) and _setting_of(model) != (record.n, record.learn_n):
            undo.callback(_wrap, model, record_of(model) or Record(), by_loading=is_by_loading(model))
            for name, log_n in learned_in(model).items():
                undo.callback(model.get_submodule(name.rpartition(".")[0]).register_parameter, LEARNED, log_n)
            unwrap(model)
        if not has_zero_tokens(model):
            if hooks_in(model):
                undo.callback(wrap if ghost_count(model) else wrap_as_saved, model)
                detach(model)
            if not learned_in(model):
                undo.callback(remove_learned, model)
            undo.callback(detach, model)
            undo.enter_context(sink_export.sinks_at(model, 0))
            _check(model, replace(record, allow_untested=True), by_hooks=True)
            attach(model, record.n, learn_n=record.learn_n, allow_untested=True)
        yield


@contextmanager
def stock_softmax(model: nn.Module) -> Iterator[None]:
    """Run stock softmax inside the block, also in an export with sinks. No other thread may use the model meanwhile."""
    with paused(hooks_in(model)), sink_export.sinks_at(model, 0):
        yield


def requested_record(
    model: nn.Module, n: Asked = None, allow_untested: bool = False, learn_n: bool | None = None
) -> Record:
    """Return the record that `wrap` would give the model, or raise if the request conflicts with what it has."""
    asked, (current, learns) = None if n is None else checked_n(n), _setting_of(model)
    if current and not is_by_loading(model):
        if asked not in (None, current):
            raise InputError(f"the model is already wrapped with n={current}. Unwrap it before you ask for n={asked}.")
        if learns and learn_n is False:
            raise InputError("the model has a learned n, which this would lose. Unwrap it first.")
    for inner in transformers_models_in(model):  # which a model's own class may have loaded without us
        mark.unmark(vars(inner.config))
    if (known := record_of(model)) is None:
        token_export.require_no_ghost_token(model)
        known = Record(learn_n=learns)
    elif known.learn_n and known.needs_hooks and learn_n is None and not learned_in(model):
        raise InputError("this model's learned n was dropped as it loaded. Import ghostprefix before you load it.")
    if not known.needs_hooks and (asked not in (None, known.n) or learn_n not in (None, known.learn_n)):
        raise InputError(f"this is an export with n={known.n}, which cannot change.")
    learn_n = known.learn_n if learn_n is None else learn_n
    untested = allow_untested or known.allow_untested
    return replace(known, n=asked or current or known.n, learn_n=learn_n, allow_untested=untested)


def make_room_for_learned_n(model: Any) -> None:
    """Add the parameters of a learned n to a saved model as it is built, so that its loader finds them."""
    if (record := record_in(model.config)) and record.learn_n and record.needs_hooks:
        add_learned(layers_of(model), record.n)


def require_whole(model: nn.Module) -> None:
    """Raise unless the whole model has one and the same ghost.

    A saved model has one record, and gets the ghost wherever `wrap` would put it.
    """
    if not has_zero_tokens(model) or is_own(model):
        return
    due = {attention for layer in layers_of(model) for attention in layer.attentions.values()}
    hooked = {module for module in model.modules() if has_zero_tokens(module, recurse=False)}
    is_one = len({holder.record.formula for holder in holders_in(model)}) <= 1
    if not (is_one and hooked <= due and all(hooks_in(attention, recurse=False) for attention in due)):
        raise UnsupportedModelError(
            f"only a part of this {type(model).__name__} has the ghost, or its parts differ, and it would not reload "
            "so. Save each part on its own, or unwrap it and wrap the whole."
        )


def _setting_of(model: nn.Module) -> tuple[N, bool]:
    return ghost_count(model), learns_n(model)
