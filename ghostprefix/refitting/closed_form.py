"""The refit's start: biases with which the ghost does the work of a pretrained model's attention sink.

A token that runs alone becomes a sink. Let it have the key kₛ and the value vₛ. Softmax ignores a shift of all its
scores, so

    softmax(q [kₛ, K]ᵀ) [vₛ, V]  =  softmax₁(q (K - kₛ)ᵀ) (V - vₛ) + vₛ

On the right, the sink has become the ghost. That takes three biases in each layer: -kₛ on the keys, -vₛ on the values,
and Wₒ vₛ on the output. A key's bias turns with its rotary position, and the sink's key would not. So the bias keeps
only the channels that turn slowly, which are those that a sink relies on, and fitting.py makes up for the rest.

With learned positions, the first position makes the sink. So each position takes the embedding of the next.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..api import disabled
from ..ghost import POSITIONS, position_path
from ..internals import Tensors
from ..running import capturing, watching
from .anatomy import Attention


def closed_form(model: Any, attentions: list[Attention], token: int) -> Tensors:
    """Return the changes of a refit that makes `token` the ghost."""
    changes = {POSITIONS: torch.tensor(True)} if position_path(model) else {}
    makers = {part.module for each in attentions for part in (each.key_maker, each.value_maker)}
    readers = {each.reader.module: each.reader for each in attentions}

    def restore(module: Any, mixed: Tensor) -> None:
        """Store the bias that adds vₛ back. A lone token attends only to itself, so its mixed values are vₛ."""
        reader = readers[module]
        changes[reader.restoring_bias] = reader.as_bias(
            (reader.product(mixed) if reader.is_linear else mixed.float())[0]
        )

    with (
        disabled(model),
        capturing(makers, lambda output: output[0].float()) as outputs,
        watching(readers, restore, inputs=True),
    ):
        model.base_model(input_ids=torch.tensor([[token]], device=model.device), use_cache=False)
    return changes | shifts(attentions, {maker: each[0] for maker, each in outputs.items()})


def shifts(attentions: list[Attention], sink: dict[nn.Module, Tensor]) -> Tensors:
    """Return the biases that make the sink's key and value zero, given what the modules that make those give it."""
    changes: Tensors = {}
    for each in attentions:
        key = sink[each.key_maker.module] * each.is_key * slowness(each.turning[1], each.span)
        value = sink[each.value_maker.module] * each.is_value
        for part, shift in ((each.key_maker, key), (each.value_maker, value)):  # a fused projection gets both
            changes[part.output_bias] = changes.get(part.output_bias, 0) - part.as_bias(shift)
    return changes


def slowness(frequencies: Tensor, reach: int) -> Tensor:
    """Return 1 for a channel that hardly turns within `reach` tokens, 1/2 if it turns by a radian, and 0 beyond."""
    return 1 / (1 + (frequencies * reach) ** 4)
