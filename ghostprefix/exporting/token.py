"""Give a model a token that acts as the ghost, by having an embedding of zero.

Biases would give that token a key and a value, so a model that has any takes three more steps:

1. It gets one more group of heads, all empty, and as many channels in its residual stream, since engines expect a
   head's width to be the model's over its heads. The norms are rescaled, so that real tokens give what they gave.
2. The ghost's embedding is large in the first new channel, the marker. Nothing else writes to it.
3. In each layer, the keys and values read the marker with the weights that cancel the rest on the ghost.
"""

import math
import re
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from ..errors import UnsupportedModelError
from ..ghost import has_position_table, layers_of, towers_of
from ..loading.llama_layout import Weights, attentions_of, offset_of, weights_of
from ..running import capturing, watching
from ..saving.exports import key_and_value_maps
from ..saving.record import KEY, REFITTED, Record
from . import layout
from .expected import Expected, logits_in_float64
from .tokenizer import SIZE_WITHOUT_BOS

# These change where a row looks or which expert it gets, and leave a zero row zero.
_HARMLESS_BIAS = re.compile(r"(q_proj|router|gate)\.")

# What no setting shows. An export of these types would be written, and then fail its check.
_NEVER_ZERO = "apertus apertus1p5_text falcon_h1 hrm_text hunyuan_v1_dense hunyuan_v1_moe minimax".split()
_NEVER_WIDER = ("glm", "hyperclovax")
_MARKER = 2.0**13  # dwarfs what the biases add to the ghost's own stream, and fits in float16
_COMPUTES_ANOTHER = "its biases need a wider model, in which its layers compute something else"
_NOT_COPIED = ("model_type", "architectures", "transformers_version", "_name_or_path", KEY, REFITTED)


def with_ghost_token(model: Any, record: Record, expected: Expected) -> tuple[Any, Record]:
    """Return the model to save and its record, or raise with the reason why no token can be its ghost."""
    if reason := _why_not(model):
        raise UnsupportedModelError(reason)
    if record.marker_channel is not None:  # it is such an export already
        return model, record
    if not _has_filling_bias(model):
        return _with_zero_token(model, record), record
    wider = _with_zero_token(widened(model, expected), record)
    return wider, mark_the_ghost(wider, record, channel=model.config.hidden_size)


def _why_not(model: Any) -> str | None:
    config = model.config.get_text_config()
    if towers := towers_of(model.config):
        return f"it has a {towers[0]} tower, and a ghost token has been checked on text alone"
    if config.model_type in _NEVER_ZERO:
        return "in its layers a zero token does not stay zero, or changes what the others compute"
    if has_position_table(model):
        return "it adds learned or fixed positions to the embeddings, the ghost's too"
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
        return "its attention depends on absolute positions, which the ghost would shift"
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and window < getattr(config, "max_position_embeddings", torch.inf):
        return f"its sliding window of {window} tokens is shorter than its context, and would leave the ghost behind"
    return None


def _has_filling_bias(model: Any) -> bool:
    weights = (item for layer in layers_of(model) for item in layer.module.named_parameters())
    biases = (bias for name, bias in weights if name.endswith("bias") and not _HARMLESS_BIAS.search(name))
    return any(bias.is_meta or bias.any() for bias in biases)


@torch.no_grad()
def _with_zero_token(model: Any, record: Record) -> Any:
    """Give the model a token with a zero embedding, at the first id that its tokenizer does not use."""
    assert record.token_id is not None
    _set_zero_row(model, record.token_id)
    if record.ghost_is_bos:
        model.config.bos_token_id = model.generation_config.bos_token_id = record.token_id
        if model.config.vocab_size == SIZE_WITHOUT_BOS:
            _set_zero_row(model, SIZE_WITHOUT_BOS)
    return model


def _set_zero_row(model: Any, token_id: int) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    # A tied zero row would score 0, above every real token whenever they all score below it. The mean row
    # scores their mean, so it is never the likeliest, and its probability is at most 1 / vocabulary.
    for name, parameter in list(head.named_parameters()):
        setattr(head, name, _with_row(parameter, token_id, parameter.mean(0, dtype=torch.float32)))
    embeddings.weight = _with_row(embeddings.weight, token_id, 0.0)
    model.config.vocab_size = embeddings.num_embeddings = head.out_features = len(embeddings.weight)
    model.config.tie_word_embeddings = False
    generation = model.generation_config
    generation.suppress_tokens = sorted({*(generation.suppress_tokens or ()), token_id})


def _with_row(table: Tensor, index: int, row: Tensor | float) -> nn.Parameter:
    table = torch.cat([table, table[:1]]) if index == len(table) else table.clone()
    table[index] = row
    return nn.Parameter(table)


def require_whole_n(record: Record) -> None:
    if not isinstance(record.fixed_n, int):
        raise UnsupportedModelError(f"tokens cannot make {record.formula}")


def require_layout(model: Any) -> None:
    """Raise if a model, which needs no weights, can have no ghost token."""
    if reason := _why_not(model):
        raise UnsupportedModelError(reason)
    if _has_filling_bias(model):
        _wider_layout(model)


def _wider_layout(model: Any) -> tuple[Any, Weights]:
    """Return the config and the weights of a model with one more group of heads. It keeps its type if it can."""
    if not hasattr(model.config, "rms_norm_eps"):
        raise UnsupportedModelError("it has biases, and norms that take off a mean, which rules out cancelling them")
    if model.config.model_type in _NEVER_WIDER:
        raise UnsupportedModelError(_COMPUTES_ANOTHER)
    attention, weights = attentions_of(model)[0], weights_of(model)
    own_type, has_experts = model.config.model_type, any(".experts." in name for name in weights)
    config = _wider_config(model, own_type, attention, weights)
    if weights.keys() - layout.places_in(config).keys():
        if model.config.hidden_act != "silu":  # which is all that llama.cpp would run it with
            raise UnsupportedModelError(f"a stock {own_type} has no place for its biases")
        config = _wider_config(model, "granitemoe" if has_experts else "llama", attention, weights)
    return config, _padded(model, config, weights)


@torch.no_grad()
def widened(model: Any, expected: Expected) -> Any:
    """Return a stock model with one more group of heads that gives the same logits."""
    config, weights = _wider_layout(model)
    for wider in layout.candidates(config, weights, model):
        ratio = layout.embedding_multiplier(model) / layout.embedding_multiplier(wider)
        if ratio != 1:
            wider.get_input_embeddings().weight.mul_(ratio)
        if expected.gives_its_logits_with_hooks(wider):
            return wider
    raise UnsupportedModelError(_COMPUTES_ANOTHER)


@torch.no_grad()
def mark_the_ghost(model: Any, record: Record, channel: int) -> Record:
    """Set the ghost's marker channel in a widened model, and the weights that cancel each layer's biases on it."""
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
    width = math.ceil(config.hidden_size / config.num_attention_heads) * heads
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
    """Pad the weights with zeros, to the shapes that a wider `config` needs."""
    places, padded = layout.places_in(config), {}
    offset = offset_of(model.base_model.norm) if config.model_type == model.config.model_type else 0
    for name, weight in weights.items():
        shape = places[name].shape if name in places else weight.shape
        growth = [amount for new, old in zip(shape[::-1], weight.shape[::-1], strict=True) for amount in (0, new - old)]
        padded[name] = F.pad(weight, growth)
        if name.endswith("norm.weight"):
            padded[name] = padded[name] * (len(weight) / shape[0]) ** 0.5 - offset
    return layout.completed(config, padded)
