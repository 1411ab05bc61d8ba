"""The refit: change a pretrained model so that the ghost does the work of its attention sink, with no training.

A token that runs alone becomes a sink. Let it have the key kₛ and the value vₛ. Softmax ignores a shift of all its
scores, so

    softmax(q [kₛ, K]ᵀ) [vₛ, V]  =  softmax₁(q (K - kₛ)ᵀ) (V - vₛ) + vₛ

On the right, the sink has become the ghost. The refit takes three steps:

1. Three biases in each layer: -kₛ on the keys, -vₛ on the values, and Wₒ vₛ on the output. A key's bias turns with its
   rotary position, and the sink's key would not. So the bias keeps only the channels that turn slowly, which are
   those that a sink relies on (reach.py).
2. A BOS, an end of text or a chat's first token still becomes a sink, through a few neurons. Those are silenced
   (neurons.py).
3. With learned positions, the first position makes the sink. So each position takes the embedding of the next.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..ghost import POSITIONS, Refit, position_path
from ..models.activations import capturing, watching
from ..wrapping.api import disabled
from .anatomy import Attention, Part


class Sink:
    """One token's keys and values when it runs alone through the stock model."""

    def __init__(self, model: Any, attentions: list[Attention], token: int) -> None:
        self.token = token
        self.attentions, self.has_learned_positions = attentions, bool(position_path(model))
        makers = {part.module for each in attentions for part in (each.key_maker, each.value_maker)}
        self.restored: dict[str, Tensor] = {}
        readers = {each.reader.module: each.reader for each in attentions}
        with (
            disabled(model),
            capturing(makers, lambda output: output[0].float()) as self.outputs,
            watching(readers, lambda module, mixed: self._restore(readers[module], mixed), inputs=True),
        ):
            model(input_ids=torch.tensor([[token]], device=model.device), use_cache=False)

    def _restore(self, reader: Part, mixed: Tensor) -> None:
        """Keep what gives vₛ back. A lone token attends only to itself, so its mixed values are vₛ."""
        if reader.is_linear:
            self.restored[reader.output_bias] = reader.product(mixed)[0]
        else:
            self.restored[f"{reader.name}.input_bias"] = mixed[0].float()

    def refit(self, reaches: list[int]) -> Refit:
        """Return steps 1 and 3. Each attention has a reach: about how far back it looks, in tokens."""
        biases: dict[str, Any] = defaultdict(float, self.restored)  # a fused projection gets the sum of two
        for each, reach in zip(self.attentions, reaches, strict=True):
            key = self.outputs[each.key_maker.module][0] * each.is_key
            value = self.outputs[each.value_maker.module][0] * each.is_value
            slowness = 1 / (1 + (each.frequencies * reach) ** 4)  # a half where the reach turns a channel by a radian
            biases[each.key_maker.output_bias] -= key * slowness
            biases[each.value_maker.output_bias] -= value
        shaped = {name: bias.flatten() if name.endswith(".bias") else bias for name, bias in biases.items()}
        return Refit(shaped | ({POSITIONS: torch.tensor(True)} if self.has_learned_positions else {}))
