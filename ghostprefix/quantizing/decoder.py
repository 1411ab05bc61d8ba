"""A model of LLaMA's layout as plain tensors, which simulation.py runs and fused.py writes as a graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ghost import LEARNED, N, by_attention, context_of, layers_of
from ..internals import Tensors
from ..loading.llama_layout import Weights, attentions_of, weights_of
from ..saving.exports import sink_logit

TYPES = "cwm gemma granite internlm3 iquestcoder llama ministral mistral phi3 qwen2 qwen3 seed_oss smollm3".split()
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")
_LINEARS = {  # those that read one input are one product
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
READERS, WRITERS = ("qkv", "gate_up"), ("o", "down")  # of the residual stream
_NORMS = {"attention": "input_layernorm", "mlp": "post_attention_layernorm"} | {x: f"self_attn.{x}_norm" for x in "qk"}


@dataclass
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # added in integers, before the output is rounded
    step: Tensor | None = None  # of each row, once the weights are multiples of it
    float_scale: Tensor | None = None  # of each output, after it is rounded
    float_bias: Tensor | None = None  # added last


@dataclass
class Block:
    index: int
    linears: dict[str, Linear]  # qkv, o, gate_up and down
    gains: Tensors  # of the norms: attention, mlp, and perhaps q and k
    has_rotary: bool
    window: int | None
    log_n: Tensor | None  # by head; None for stock softmax
    norm_biases: Tensors  # a refit's, added after the norms q and k, [heads * head_dim]
    key_shift: Tensor | None = None  # taken off each key after its rotation, [key heads * head_dim]


@dataclass
class Decoder:
    table: Tensor
    blocks: list[Block]
    gain: Tensor
    head: Linear
    heads: tuple[int, int]  # of queries, and of keys
    head_dim: int
    scaling: float
    eps: float
    activation: str
    frequencies: Tensor
    rotary_gain: float
    table_step: Tensor | None = None
    spreading: Tensor | None = None  # a Hadamard matrix, applied in blocks before `down`
    stretching: tuple[Tensor, Tensor] | None = None  # A and B: the residual stream is x + x A B, where x is stored
    sink_token: int | None = None  # which the ghost stands for, at position 0
    sink_state: Tensor | None = None  # the head's input there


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
    head, gain = _linear(weights, ("lm_head",), 1 / getattr(config, "logits_scaling", 1)), weights["model.norm.weight"]
    heads = config.num_attention_heads, config.num_key_value_heads
    shape = heads, attentions[0].head_dim, float(attentions[0].scaling), config.rms_norm_eps, config.hidden_act
    return Decoder(table, blocks, gain, head, *shape, rotary.inv_freq.float(), rotary.attention_scaling)


def _block(index: int, weights: Weights, attention: Any, config: Any, n: float) -> Block:
    prefix, residual = f"model.layers.{index}.", getattr(config, "residual_multiplier", 1)
    own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    linears = {name: _linear(own, paths, residual if name in WRITERS else 1) for name, paths in _LINEARS.items()}
    for linear in map(linears.__getitem__, READERS):  # a key's bias may be hundreds of times what is added to it
        linear.bias, linear.float_bias = None, linear.bias
    gains = {name: own[f"{path}.weight"] for name, path in _NORMS.items() if f"{path}.weight" in own}
    log_n = own.get(f"self_attn.{LEARNED}", torch.full([config.num_attention_heads], sink_logit(n))) if n else None
    biases = {
        name: own[f"{path}.output_bias"].flatten() for name, path in _NORMS.items() if f"{path}.output_bias" in own
    }
    has_rotary = bool(getattr(attention, "use_rope", True))
    return Block(index, linears, gains, has_rotary, windows_of(config)[index], log_n, biases)


def _linear(weights: Weights, paths: tuple[str, ...], multiplier: float) -> Linear:
    """Return one linear map with the outputs of all these, side by side."""
    parts = [weights[f"{path}.weight"] for path in paths]
    biases = [weights.get(f"{path}.bias", torch.zeros(len(part))) for path, part in zip(paths, parts, strict=True)]
    bias = torch.cat(biases) * multiplier
    return Linear(torch.cat(parts).mul_(multiplier), bias if bias.any() else None)
