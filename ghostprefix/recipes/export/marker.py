"""Make a ghost token for a model with biases, which would give a zero embedding a key and a value.

1. The model gets one more group of heads, all empty, and as many channels in its residual stream. Engines expect a
   head's width to be the model's over its heads. The norms are rescaled, so that real tokens give what they gave.
2. The ghost's embedding is large in the first new channel, the marker. Nothing else writes to it.
3. In each layer, the keys and values read the marker with the weights that cancel the rest on the ghost.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ...errors import UnsupportedModelError
from ...models.activations import capturing, watching
from ...models.llama_layout import Weights, attentions_of, offset_of, weights_of
from ...wrapping.record import KEY, REFITTED, Record
from ...wrapping.token_export import key_and_value_maps
from . import layout
from .expected import Expected, logits_in_float64

_MARKER = 2.0**13  # dwarfs what the biases add to the ghost's own stream, and fits in float16
_NOT_COPIED = ("model_type", "architectures", "transformers_version", "_name_or_path", KEY, REFITTED)


@torch.no_grad()
def widened(model: Any, expected: Expected) -> Any:
    """Return step 1: a wider stock model that gives the same logits, of the model's own type if that has the biases."""
    if not hasattr(model.config, "rms_norm_eps"):
        raise UnsupportedModelError("it has biases, and norms that take off a mean, which rules out cancelling them")
    attention, weights = attentions_of(model)[0], weights_of(model)
    own_type, has_experts = model.config.model_type, any(".experts." in name for name in weights)
    config = _wider_config(model, own_type, attention, weights)
    if weights.keys() - layout.places_in(config).keys():
        if model.config.hidden_act != "silu":  # which is all that llama.cpp would run it with
            raise UnsupportedModelError(f"a stock {own_type} has no place for its biases")
        config = _wider_config(model, "granitemoe" if has_experts else "llama", attention, weights)
    weights = _padded(model, config, weights)
    for wider in layout.candidates(config, weights, model):
        if (ratio := layout.embedding_multiplier(model) / layout.embedding_multiplier(wider)) != 1:
            wider.get_input_embeddings().weight.mul_(ratio)
        if expected.gives_its_logits_with_hooks(wider):
            return wider
    raise UnsupportedModelError("its biases need a wider model, in which its layers compute something else")


@torch.no_grad()
def mark_the_ghost(model: Any, record: Record, channel: int) -> Record:
    """Take steps 2 and 3 in a widened model whose ghost token has a zero embedding so far."""
    model.get_input_embeddings().weight[record.token_id, channel] = _MARKER / layout.embedding_multiplier(model)
    for layer in model.base_model.layers:
        layer.input_layernorm.weight[channel] = 1 - offset_of(layer.input_layernorm)
    maps = key_and_value_maps(model)
    columns: dict[Any, Tensor] = {}

    def cancel(linear: Any, output: Tensor) -> Tensor:
        columns[linear] = -output.flatten() / inputs[linear][0].flatten()[channel]
        return 0 * output

    with capturing(maps, inputs=True) as inputs, watching(maps, cancel):
        logits_in_float64(model, record.tokens[:1])
    for linear, column in columns.items():
        linear.weight[:, channel] = column
    return replace(record, marker_channel=channel)


def _wider_config(model: Any, kind: str, attention: Any, weights: Weights) -> Any:
    config = model.config
    heads = config.num_attention_heads + config.num_attention_heads // config.num_key_value_heads
    width = -(-config.hidden_size // config.num_attention_heads) * heads
    known = config.to_dict() if kind == config.model_type else transformers.AutoConfig.for_model(kind).to_dict()
    settings = {name: value for name, value in config.to_dict().items() if name in known and name not in _NOT_COPIED}
    if "attention_bias" in known:
        settings |= {"attention_bias": any(".self_attn." in name and name.endswith(".bias") for name in weights)}
    if kind != config.model_type:
        settings |= {"mlp_bias": True} if any(".mlp." in name and name.endswith(".bias") for name in weights) else {}
        settings |= {"attention_multiplier": float(attention.scaling)} if kind == "granitemoe" else {}
    settings |= {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": config.num_key_value_heads + 1,
        "head_dim": attention.head_dim,
        "rms_norm_eps": config.rms_norm_eps * config.hidden_size / width,
        "tie_word_embeddings": False,
    }
    return layout.config_of(kind, settings)


def _padded(model: Any, config: Any, weights: Weights) -> Weights:
    """Fill the new rows, columns and heads with zeros."""
    places, padded = layout.places_in(config), {}
    offset = offset_of(model.base_model.norm) if config.model_type == model.config.model_type else 0
    for name, weight in weights.items():
        shape = places[name].shape if name in places else weight.shape
        growth = [amount for new, old in zip(shape[::-1], weight.shape[::-1], strict=True) for amount in (0, new - old)]
        padded[name] = F.pad(weight, growth)
        if name.endswith("norm.weight"):
            padded[name] = padded[name] * (len(weight) / shape[0]) ** 0.5 - offset
    return layout.completed(config, padded)
