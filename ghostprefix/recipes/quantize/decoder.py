"""A model of LLaMA's layout as plain tensors, and its computation, written once for simulation.py and fused.py."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ...ghost import LEARNED, N, by_attention, context_of, layers_of
from ...models.llama_layout import Weights, attentions_of, weights_of
from ...wrapping.sink_export import sink_logit

TYPES = "cwm gemma granite internlm3 iquestcoder llama ministral mistral phi3 qwen2 qwen3 seed_oss smollm3".split()
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")
_LINEARS = {x: f"self_attn.{x}_proj" for x in "qkvo"} | {x: f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_NORMS = {"attention": "input_layernorm", "mlp": "post_attention_layernorm"} | {x: f"self_attn.{x}_norm" for x in "qk"}


@dataclass
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    step: Tensor | None = None  # of each row, once the weights are multiples of it

    def add_bias(self, more: Tensor) -> None:
        self.bias = more if self.bias is None else self.bias + more


@dataclass
class Block:
    index: int
    linears: dict[str, Linear]  # q, k, v, o, gate, up and down
    gains: dict[str, Tensor]  # of the norms: attention, mlp, and perhaps q and k
    has_rotary: bool
    window: int | None
    log_n: Tensor | None  # by head; None for stock softmax
    key_bias: Tensor | None = None  # a refit's, added after the keys' norm, [key heads * head_dim]
    key_shift: Tensor | None = None  # taken off each key after its rotation, [key heads * head_dim]


@dataclass
class Decoder:
    table: Tensor
    blocks: list[Block]
    gain: Tensor
    head: Linear
    head_dim: int
    scaling: float
    eps: float
    activation: str
    frequencies: Tensor
    rotary_gain: float
    table_step: Tensor | None = None
    spreading: Tensor | None = None  # a Hadamard matrix, applied in blocks before `down`
    sink_token: int | None = None  # which the ghost stands for, at position 0
    sink_state: Tensor | None = None  # the head's input there

    @property
    def heads(self) -> tuple[int, int]:
        """The number of query heads, and of key heads."""
        queries, keys = (len(self.blocks[0].linears[name].weight) // self.head_dim for name in "qk")
        return queries, keys


class Ops(Protocol):
    def norm(self, x: Any, gain: Tensor) -> Any: ...
    def linear(self, x: Any, linear: Linear) -> Any: ...
    def attend(self, block: Block, query: Any, key: Any, value: Any) -> Any: ...
    def gated(self, gate: Any, up: Any) -> Any: ...
    def add(self, x: Any, y: Any) -> Any: ...
    def rounded(self, x: Any, name: str) -> Any:
        """Round an activation to 8 bits, if its name is among those that are rounded.

        The name of a linear map's input ends in "in".
        """


def run_block(ops: Ops, block: Block, x: Any) -> Any:
    def through(name: str, states: Any) -> Any:
        states = ops.rounded(ops.linear(states, block.linears[name]), f"{block.index}.{name}.out")
        states = ops.norm(states, block.gains[name]) if name in block.gains else states
        return states if name != "k" or block.key_bias is None else ops.add(states, block.key_bias)

    def entering(name: str, states: Any) -> Any:
        return ops.rounded(states, f"{block.index}.{name}.in")

    states = entering("attention", ops.norm(x, block.gains["attention"]))
    states = entering("o", ops.attend(block, *(through(name, states) for name in "qkv")))
    x = ops.rounded(ops.add(x, through("o", states)), f"{block.index}.attention.sum")
    states = entering("mlp", ops.norm(x, block.gains["mlp"]))
    states = entering("down", ops.gated(through("gate", states), through("up", states)))
    return ops.rounded(ops.add(x, through("down", states)), f"{block.index}.mlp.sum")


READERS = {"attention": ("q", "k", "v"), "o": ("o",), "mlp": ("gate", "up"), "down": ("down",)}  # of each input


def why_not(model: Any) -> str | None:
    """Return why a model cannot take the fused graph, or None. It needs no weights."""
    config, rope = model.config, getattr(model.config, "rope_parameters", None) or {}
    if config.model_type not in TYPES or not type(model).__module__.startswith("transformers."):
        return "its layers are not laid out as LLaMA's"
    if rope.get("rope_type") not in _FIXED_ROTATIONS or rope.get("partial_rotary_factor", 1) != 1:
        return "its positions are not one fixed rotation of each whole head"
    if config.hidden_act not in ACTIVATIONS or model.model.layers[0].self_attn.head_dim % 8:
        return "the fused kernels lack its activation or its heads' width"
    return "it is bidirectional" if getattr(config, "use_bidirectional_attention", False) else None


def windows_of(config: Any) -> list[int | None]:
    """Return each layer's sliding window, or None where every token sees the whole context."""
    window = getattr(config, "sliding_window", None) if config.model_type not in ("llama", "gemma", "granite") else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    is_short = window and window < (context_of(config) or torch.inf)
    return [window if is_short and kind == "sliding_attention" else None for kind in kinds]


def read(model: Any, n: N) -> Decoder:
    """Return a model as plain tensors, with its multipliers folded into the weights."""
    config, base, weights = model.config, model.model, weights_of(model)
    counts = by_attention(layers_of(model), n) if n else {}
    attentions, rotary = attentions_of(model), base.rotary_emb
    blocks = [_block(index, weights, each, config, counts.get(each, 0)) for index, each in enumerate(attentions)]
    table = base.embed_tokens(torch.arange(len(base.embed_tokens.weight))) * getattr(config, "embedding_multiplier", 1)
    head, gain = _linear(weights, "lm_head", 1 / getattr(config, "logits_scaling", 1)), weights["model.norm.weight"]
    shape = attentions[0].head_dim, float(attentions[0].scaling), config.rms_norm_eps, config.hidden_act
    return Decoder(table, blocks, gain, head, *shape, rotary.inv_freq.float(), rotary.attention_scaling)


def _block(index: int, weights: Weights, attention: Any, config: Any, n: float) -> Block:
    prefix, residual = f"model.layers.{index}.", getattr(config, "residual_multiplier", 1)
    own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    linears = {name: _linear(own, path, residual if name in ("o", "down") else 1) for name, path in _LINEARS.items()}
    gains = {name: own[f"{path}.weight"] for name, path in _NORMS.items() if f"{path}.weight" in own}
    log_n = own.get(f"self_attn.{LEARNED}", torch.full([config.num_attention_heads], sink_logit(n))) if n else None
    block = Block(index, linears, gains, bool(getattr(attention, "use_rope", True)), windows_of(config)[index], log_n)
    if (key_bias := own.get("self_attn.k_norm.output_bias")) is not None:
        block.key_bias = key_bias.flatten()
    return block


def _linear(weights: Weights, path: str, multiplier: float = 1) -> Linear:
    weight, bias = weights[f"{path}.weight"], weights.get(f"{path}.bias")
    if multiplier == 1:
        return Linear(weight, bias)
    return Linear(weight * multiplier, None if bias is None else bias * multiplier)
