"""A model of LLaMA's layout as plain tensors, and its computation, written once for simulation.py and fused.py."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ...ghost import LEARNED, N, by_attention, context_of, layers_of
from ...saved.sink_export import sink_logit

TYPES = "cwm gemma granite internlm3 iquestcoder llama ministral mistral phi3 qwen2 qwen3 seed_oss smollm3".split()
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")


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
        """Of queries, and of keys."""
        queries, keys = (len(self.blocks[0].linears[name].weight) // self.head_dim for name in "qk")
        return queries, keys


class Ops(Protocol):
    def norm(self, x: Any, gain: Tensor) -> Any: ...
    def linear(self, x: Any, linear: Linear) -> Any: ...
    def attend(self, block: Block, query: Any, key: Any, value: Any) -> Any: ...
    def gated(self, gate: Any, up: Any) -> Any: ...
    def add(self, x: Any, y: Any) -> Any: ...
    def rounded(self, x: Any, name: str) -> Any:
        """A place where an activation may be in 8 bits. The name of a linear map's input ends in "in"."""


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
    """Needs no weights."""
    config, rope = model.config, getattr(model.config, "rope_parameters", None) or {}
    if config.model_type not in TYPES or not type(model).__module__.startswith("transformers."):
        return "its layers are not laid out as LLaMA's"
    if rope.get("rope_type") not in _FIXED_ROTATIONS or rope.get("partial_rotary_factor", 1) != 1:
        return "its positions are not one fixed rotation of each whole head"
    if config.hidden_act not in ACTIVATIONS or model.model.layers[0].self_attn.head_dim % 8:
        return "the fused kernels lack its activation or its heads' width"
    return "it is bidirectional" if getattr(config, "use_bidirectional_attention", False) else None


def windows_of(config: Any) -> list[int | None]:
    """By layer. None where every token sees the whole context."""
    window = getattr(config, "sliding_window", None) if config.model_type not in ("llama", "gemma", "granite") else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    is_short = window and window < (context_of(config) or torch.inf)
    return [window if is_short and kind == "sliding_attention" else None for kind in kinds]


def read(model: Any, n: N) -> Decoder:
    """The model's multipliers are folded into the weights."""
    config, base = model.config, model.model
    counts = by_attention(layers_of(model), n) if n else {}
    blocks = [_block(index, layer, config, counts.get(layer.self_attn, 0)) for index, layer in enumerate(base.layers)]
    table = base.embed_tokens(torch.arange(len(base.embed_tokens.weight))) * getattr(config, "embedding_multiplier", 1)
    head = _linear(model.lm_head, 1 / getattr(config, "logits_scaling", 1))
    attention, rotary = base.layers[0].self_attn, base.rotary_emb
    shape = attention.head_dim, float(attention.scaling), config.rms_norm_eps, config.hidden_act
    return Decoder(table, blocks, _gain(base.norm), head, *shape, rotary.inv_freq.float(), rotary.attention_scaling)


def _block(index: int, layer: Any, config: Any, n: float) -> Block:
    attention, residual = layer.self_attn, getattr(config, "residual_multiplier", 1)
    parts = {name.removesuffix("_proj"): x for name, x in (*attention.named_children(), *layer.mlp.named_children())}
    linears = {name: _linear(parts[name], residual) for name in ("o", "down")}
    linears |= {name: _linear(parts[name]) for name in ("q", "k", "v", "gate", "up") if name in parts}
    if "qkv" in parts:
        keys = config.num_key_value_heads * attention.head_dim
        linears |= zip("qkv", _split(parts["qkv"], [len(parts["qkv"].weight) - 2 * keys, keys, keys]), strict=True)
        linears |= zip(("gate", "up"), _split(parts["gate_up"], [len(parts["gate_up"].weight) // 2] * 2), strict=True)
    gains = {"attention": _gain(layer.input_layernorm), "mlp": _gain(layer.post_attention_layernorm)}
    gains |= {name: _gain(parts[f"{name}_norm"]) for name in "qk" if f"{name}_norm" in parts}
    log_n = getattr(attention, LEARNED, torch.full([config.num_attention_heads], sink_logit(n))).detach() if n else None
    block = Block(index, linears, gains, bool(getattr(attention, "use_rope", True)), windows_of(config)[index], log_n)
    if (key_bias := getattr(parts.get("k_norm"), "output_bias", None)) is not None:
        block.key_bias = key_bias.detach().flatten()
    return block


def _split(fused: Any, sizes: list[int]) -> list[Linear]:
    biases = [None] * len(sizes) if fused.bias is None else fused.bias.split(sizes)
    return [Linear(*parts) for parts in zip(fused.weight.split(sizes), biases, strict=True)]


def _linear(module: Any, multiplier: float = 1) -> Linear:
    weight, bias = (x if x is None or multiplier == 1 else x * multiplier for x in (module.weight, module.bias))
    return Linear(weight.detach(), None if bias is None else bias.detach())


def _gain(norm: Any) -> Tensor:
    """Some norms, as Gemma's, add 1 to their weight."""
    return norm.forward(torch.full_like(norm.weight, 2.0**20))
