"""Shift a stock model's keys and values so that its sink becomes the ghost, exactly.

Let one token stand in front of every text, with key k and value v. Softmax ignores a shift of all its scores, so

    softmax over [k, K] applied to [v, V]  =  softmax_1(q (K - k)ᵀ) (V - v) + v

That token has become the zero token. No real token is first any more, so none gets a sink's massive activations.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ghost import layers_of
from ..refitting.texts import last_token
from ..running import capturing
from .decoder import Block, Decoder
from .simulation import Simulation

_MASSIVE = 8  # times the median norm


def candidates(tokenizer: Any, first_of_all_texts: list[int], first_of_chats: list[int]) -> list[int]:
    """Return the tokens that could serve as the sink.

    A model that always starts with one token has made that its sink.
    """
    plain = [last_token(tokenizer, word) for word in ("\n", " the", ".")]
    return first_of_all_texts[:1] or [*dict.fromkeys([*first_of_chats[:1], *plain])]


def without_leading(token: int | None, ids: Tensor) -> Tensor:
    """Strip leading sink tokens, which the graph treats as the ghost."""
    return ids if token is None else ids[(ids != token).cumsum(0) > 0]


def is_massive(states: Tensor) -> Tensor:
    """Return which tokens of a block's output have massive activations."""
    norms = states.norm(dim=-1)
    return norms > _MASSIVE * norms.median()


def behind(token: int | None, ids: Tensor) -> Tensor:
    """Return a row as a batch of one, behind the sink token if there is one."""
    return (ids if token is None else F.pad(ids, (1, 0), value=token))[None]


def with_sinks_found(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return a model's output for a batch of one row, and which of its tokens get massive activations."""
    with capturing((layer.module for layer in layers_of(model)), is_massive) as found:
        output = model(input_ids=ids, use_cache=False)[0]
    return output[0], torch.cat([calls[0] for calls in found.values()]).any(0)


def choose(model: Any, tokens: list[int], rows: list[Tensor]) -> int:
    """Return the token behind which the rows are likeliest. A further sink counts as a token that was not predicted."""

    def cost(token: int) -> float:
        total = 0.0
        for row in rows:
            ids = without_leading(token, row)
            if len(ids) > 1:
                logits, are_sinks = with_sinks_found(model, behind(token, ids))
                scored = min(len(ids), len(row) - 1) - 1  # the same tokens for each candidate
                total += F.cross_entropy(logits[1:-1], ids[1:], reduction="none")[len(ids) - 1 - scored :].sum().item()
                total += are_sinks[1:].sum().item() * math.log(logits.shape[1])
        return total

    return tokens[0] if len(tokens) == 1 else min(tokens, key=cost)


class _Recording(Simulation):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.found: list[tuple[Tensor, Tensor]] = []

    def mixed(self, block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.found.append((key, value))
        return super().mixed(block, query, key, value)


def keys_and_values(decoder: Decoder, token: int) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """Return a lone token's key and value by layer, each [1, key heads, 1, head_dim], and the head's input."""
    recording = _Recording(decoder)
    state = recording.states(torch.tensor([[token]]))
    return recording.found, state.flatten()


def shift_to_ghost(decoder: Decoder, token: int) -> None:
    (found, decoder.sink_state), (heads, key_heads) = keys_and_values(decoder, token), decoder.heads
    for block, (key, value) in zip(decoder.blocks, found, strict=True):
        block.key_shift, block.log_n = key.flatten(), torch.zeros(heads)
        qkv, output = block.linears["qkv"], block.linears["o"]
        qkv.float_bias = _plus(qkv.float_bias, F.pad(-value.flatten(), (len(qkv.weight) - value.numel(), 0)))
        output.bias = _plus(output.bias, output.weight @ value.repeat_interleave(heads // key_heads, 1).flatten())
    decoder.sink_token = token


def _plus(bias: Tensor | None, more: Tensor) -> Tensor:
    return more if bias is None else bias + more
