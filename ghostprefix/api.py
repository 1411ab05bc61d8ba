"""Give a model the ghost, switch it off for a while, or take it off again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from .errors import InputError, UnsupportedModelError
from .ghost import Inputs, ghost_count, hooks_in, is_own, set_window
from .ghost.attaching import has_zero_tokens, is_damaged
from .ghost.custom.attaching import keeping_parts_stock
from .options import Asked
from .saving.folding import has_folded_refit, stock_softmax_refusal
from .saving.installing import remove_ghost, requested_record, stock_softmax, wrap_transformers_model
from .saving.own_models import wrap_own, wrapping_own_parts
from .saving.record import Record
from .saving.state import record_of

Model = TypeVar("Model", bound=nn.Module)


def wrap(
    model: Model,
    *,
    n: Asked = None,
    learn_n: bool | None = None,
    allow_untested: bool = False,
    inputs: Inputs | None = None,
    is_attention: Mapping[str, bool] | None = None,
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
        is_attention: Settles a softmax in a model of your own, as a refusal suggests: `{"Pool:42": False}` leaves the
            one in line 42 of that class stock, and True gives it the ghost. A key is a class name or a module's path,
            with wildcards if you like. Without a line, it stands for all of the module's softmaxes. It needs `inputs`.

    Returns:
        The same model.

    Raises:
        UnsupportedModelError: The result would not be exact. Nothing is changed.
        ValueError: `n` is not valid, or conflicts with the ghost that the model has.

    Example:
        >>> ghostprefix.wrap(model)
        >>> ghostprefix.wrap(my_gpt, learn_n=True, inputs=(ids,))
    """
    if is_attention and inputs is None:
        raise InputError("`is_attention` needs example inputs that run those softmaxes: pass `inputs=(x,)`.")
    if is_own(model):
        wrap_own(model, n, learn_n, inputs, is_attention or {})
    else:
        with wrapping_own_parts(model, requested_record(model, n, allow_untested, learn_n), inputs, is_attention or {}):
            wrap_transformers_model(model, n, learn_n, allow_untested)
    return model


def unwrap(model: Model) -> Model:
    """Take the ghost off a model, in place, so that it runs stock softmax again.

    A refit, a learned n and a window go with it, so a model that has not been trained is the published one again. A
    part of a wrapped model of your own stays stock when its parent calls it.

    Args:
        model: Any model, wrapped or not.

    Returns:
        The same model.

    Raises:
        UnsupportedModelError: The model has a refit in its weights, as folders from before ghostprefix 0.2 do.
        ValueError: `model` is not an `nn.Module`.

    Example:
        >>> ghostprefix.unwrap(model).save_pretrained("stock")
    """
    if hooks_in(model) and has_folded_refit(model) and (record_of(model) or Record()).needs_hooks:
        raise stock_softmax_refusal()
    with keeping_parts_stock(model):
        remove_ghost(model)
    set_window(model, None)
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
    """Run stock softmax inside a `with` block, without the ghost and without its refit.

    It nests, and like `torch.no_grad` it affects the current thread alone.

    Args:
        model: Any model, wrapped or not.

    Yields:
        The same model.

    Raises:
        UnsupportedModelError: The model is an export, or has a refit in its weights from before ghostprefix 0.2.

    Example:
        >>> with ghostprefix.disabled(model):
        ...     stock_logits = model(ids).logits
    """
    if ghost_count(model) and not has_zero_tokens(model):
        raise UnsupportedModelError("an export's ghost is a token or a weight of its own, so it cannot be disabled.")
    with stock_softmax(model):
        yield model
