"""Fit an encoder's biases, so that with its sink neurons silenced each attention gives what the stock model's gave.

An encoder's sinks are tokens of its input, such as [SEP], full stops and patches of background. So the teacher is the
stock model on the same input, and the ghost starts as the mean of those tokens.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..api import disabled
from ..ghost import Refit, parameters_of
from ..internals import Function, Tensors
from ..running import capturing, last_states
from .anatomy import Attention
from .closed_form import shifts
from .fitting import Call, calling, fitted_biases, run_with, states_of
from .neurons import silencing

_STEPS = 25
_PENALTY = 3e-4  # times the squared change
_FIRST_TOKEN = 0.01  # of a row's weight. It counts even if it is a sink, because classifiers read it


def fit(
    model: Any,
    attentions: list[Attention],
    silenced: Tensors,
    inputs: Tensors,
    is_sink: Tensor,
    advance: Callable[[], None],
) -> Refit:
    """Return a refit that has the `silenced` neurons, and biases with which the ghost makes up for the sinks."""
    is_real = inputs.get("attention_mask", torch.ones_like(is_sink)).to(is_sink.device).bool()
    is_sink = is_sink & is_real if (is_sink & is_real).any() else is_sink
    makers = {part.module for each in attentions for part in (each.key_maker, each.value_maker)}
    with (
        disabled(model),
        capturing(makers, lambda output: output[is_sink.to(output.device)].float().mean(0, keepdim=True)) as of_sinks,
        capturing([each.module for each in attentions], states_of) as expected,
    ):
        last_states(model, inputs)
    changes = silenced | shifts(attentions, {maker: each[0] for maker, each in of_sinks.items()})
    weights = _weights_of_tokens(is_real & ~is_sink)

    def learn(attention: Attention, forward: Function, *args: Any, **kwargs: Any) -> Any:
        """Fit an attention on the refitted model's own hidden states, and go on with what it then gives."""
        arguments = dict(zip(parameters_of(attention.module), args, strict=False)) | kwargs
        output, target = forward(**arguments), expected.pop(attention.module)[0]
        call = Call(arguments, target, weights.to(target.device))
        changes[attention.reader.restoring_bias] = attention.written_by(of_sinks[attention.value_maker.module][0])
        with calling(attention.module, forward):
            changes.update(fitted_biases(attention, changes, [call], _STEPS, _PENALTY, frees_values=True))
            states = run_with(attention, call, {name: changes[name] for name in attention.places if name in changes})
        advance()
        return states.to(output.dtype) if isinstance(output, Tensor) else (states.to(output[0].dtype), *output[1:])

    with ExitStack() as undo, disabled(model), silencing(model, silenced):
        for each in attentions:
            undo.enter_context(calling(each.module, partial(learn, each, each.module.forward)))
        last_states(model, inputs)
    return Refit(changes)


def _weights_of_tokens(counts: Tensor) -> Tensor:
    """Return the weight of each token's error. A short row has few tokens, so each of them weighs more."""
    weights = counts / counts.sum(1, keepdim=True).clamp(min=1).sqrt()
    weights[:, 0] = _FIRST_TOKEN * weights.sum(1)
    return weights / weights.sum()
