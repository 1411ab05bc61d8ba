"""Run a decoder in torch, in float or with its activations rounded as the graph will round them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ..ghost import attend_with_ghost
from .decoder import Block, Decoder, Linear

Value = Any  # a tensor, or in fused.py a value of the graph
Rounding = Callable[[Tensor, str], Tensor]


class Simulation:
    """The int8 graph's computation in torch, with `rounding` applied wherever the graph quantizes.

    Rows are padded on the right, and do not start with the sink token.
    fused.py overrides the operations that `run_block` calls, so that the graph is the same computation.
    """

    def __init__(self, decoder: Decoder, rounding: Rounding = lambda x, name: x) -> None:
        self.decoder, self.rounding = decoder, rounding
        self.first_position = int(decoder.sink_token is not None)

    def states(self, ids: Tensor) -> Tensor:
        """Return the head's input."""
        x = self.rounded(self.decoder.table[ids], "embeddings")
        for block in self.decoder.blocks:
            x = self.run_block(block, x)
        return self.rounded(self.norm(self.stretched(x), self.decoder.gain), "head.in")

    def run_block(self, block: Block, x: Value) -> Value:
        def through(name: str, states: Value) -> Value:
            linear, prefix = block.linears[name], f"{block.index}.{name}"
            states = self.rounded(self.linear(self.rounded(states, f"{prefix}.in"), linear), f"{prefix}.out")
            states = states if linear.float_scale is None else self.multiply(states, linear.float_scale)
            return states if linear.float_bias is None else self.add(states, linear.float_bias)

        def normed(name: str, states: Value) -> Value:
            states = self.norm(states, block.gains[name]) if name in block.gains else states
            return self.add(states, block.norm_biases[name]) if name in block.norm_biases else states

        queries, keys = (heads * self.decoder.head_dim for heads in self.decoder.heads)
        states = self.by_row(through("qkv", normed("attention", self.stretched(x))))
        query, key, value = self.split(states, [queries, keys, keys])
        query, key = normed("q", query), normed("k", key)
        x = self.rounded(
            self.add(x, through("o", self.attend(block, query, key, value))), f"{block.index}.attention.sum"
        )
        states = through("gate_up", normed("mlp", self.stretched(x)))
        states = self.gated(*self.split(states, [block.linears["down"].weight.shape[1]] * 2))
        return self.rounded(self.add(x, through("down", states)), f"{block.index}.mlp.sum")

    def logits(self, ids: Tensor) -> Tensor:
        return self.linear(self.states(ids), self.decoder.head)

    def rounded(self, x: Value, name: str) -> Value:
        """Round an activation to 8 bits, if its name is among those that are. A linear map's input ends in "in"."""
        return self.rounding(x, name)

    def stretched(self, x: Value) -> Value:
        pair = self.decoder.stretching
        return x if pair is None else x + x @ pair[0] @ pair[1]

    def norm(self, x: Value, gain: Tensor) -> Value:
        return F.rms_norm(x.unflatten(-1, (-1, len(gain))), gain.shape, gain, self.decoder.eps).flatten(-2)

    def linear(self, x: Value, linear: Linear) -> Value:
        return F.linear(x, linear.weight, linear.bias)

    def add(self, x: Value, y: Value) -> Value:
        return x + y

    def multiply(self, x: Value, y: Value) -> Value:
        return x * y

    def by_row(self, x: Value) -> Value:
        return x

    def split(self, x: Value, widths: list[int]) -> Sequence[Value]:
        return x.split(widths, -1)

    def gated(self, gate: Value, up: Value) -> Value:
        x, spreading = ACT2FN[self.decoder.activation](gate) * up, self.decoder.spreading
        return x if spreading is None else (x.unflatten(-1, (-1, len(spreading))) @ spreading).flatten(-2)

    def attend(self, block: Block, query: Value, key: Value, value: Value) -> Value:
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
