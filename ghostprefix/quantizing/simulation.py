"""Run a decoder in torch, in float or with its activations rounded as the graph will round them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ..ghost import attend_with_ghost
from .decoder import Block, Decoder, Linear, run_block

Rounding = Callable[[Tensor, str], Tensor]


class Simulation:
    """Runs a decoder on rows that are padded on the right, and do not start with the sink token."""

    def __init__(self, decoder: Decoder, rounding: Rounding = lambda x, name: x) -> None:
        self.decoder, self.rounding = decoder, rounding
        self.first_position = int(decoder.sink_token is not None)

    def states(self, ids: Tensor) -> Tensor:
        """Return the head's input."""
        x = self.rounded(self.decoder.table[ids], "embeddings")
        for block in self.decoder.blocks:
            x = run_block(self, block, x)
        return self.rounded(self.norm(self.stretched(x), self.decoder.gain), "head.in")

    def logits(self, ids: Tensor) -> Tensor:
        return self.linear(self.states(ids), self.decoder.head)

    def rounded(self, x: Tensor, name: str) -> Tensor:
        return self.rounding(x, name)

    def stretched(self, x: Tensor) -> Tensor:
        return x if (pair := self.decoder.stretching) is None else x + x @ pair[0] @ pair[1]

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x.unflatten(-1, (-1, len(gain))), gain.shape, gain, self.decoder.eps).flatten(-2)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return F.linear(x, linear.weight, linear.bias)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def by_row(self, x: Tensor) -> Tensor:
        return x

    def split(self, x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        return x.split(widths, -1)

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        x, spreading = ACT2FN[self.decoder.activation](gate) * up, self.decoder.spreading
        return x if spreading is None else (x.unflatten(-1, (-1, len(spreading))) @ spreading).flatten(-2)

    def attend(self, block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.unflatten(-1, (-1, self.decoder.head_dim)).transpose(1, 2) for x in (query, key, value))
        if block.has_rotary:
            query, key = self._rotated(query), self._rotated(key)
        if block.key_shift is not None:
            key = key - block.key_shift.view(-1, 1, self.decoder.head_dim)
        return self.mixed(block, query, key, value).transpose(1, 2).flatten(2)

    def mixed(self, block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length = query.shape[2]
        mask = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - block.window) if block.window else None
        call = query, key, value, mask, 0.0, mask is None
        if block.log_n is None:
            return F.scaled_dot_product_attention(*call, scale=self.decoder.scaling, enable_gqa=True)
        log_n = block.log_n if block.log_n.any() else None
        return attend_with_ghost(1, log_n, *call, scale=self.decoder.scaling, enable_gqa=True)

    def _rotated(self, x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[2]) + self.first_position
        angles = positions[:, None] * self.decoder.frequencies
        cos, sin = angles.cos() * self.decoder.rotary_gain, angles.sin() * self.decoder.rotary_gain
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
