"""Honour the record in an own model's `state_dict` where a loader would pass over it."""

import warnings
from typing import Any

from torch import nn

from ...ghost import hooks_in
from ..own_models import STATE_KEY, as_arguments, decoded, require_same_softmax
from . import Method


def load_state_dict(original: Method, model: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Warn if a load that is not strict, as in a class's own `from_pretrained`, leaves the ghost behind."""
    result = original(model, state_dict, *args, **kwargs)
    for key in getattr(result, "unexpected_keys", ()):
        if key.endswith(STATE_KEY) and not hooks_in(model):
            saved = decoded(state_dict[key])
            warnings.warn(
                f"These weights were trained with the ghost, and this {type(model).__name__} runs stock softmax. Call "
                f"`ghostprefix.wrap(model, {as_arguments(saved)}, inputs=...)`"
                f"{', and load them again for their learned n' * saved.learn_n}.",
                stacklevel=3,
            )
    return result


def set_tensor(original: Method, model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Check the record where accelerate's loader would store it."""
    if name.endswith(STATE_KEY) and (entry := kwargs.get("value")) is not None:
        owner = model.get_submodule(name.rpartition(".")[0])
        require_same_softmax(owner, entry, name)
        kwargs["value"] = vars(owner)[STATE_KEY]
    return original(model, name, *args, **kwargs)
