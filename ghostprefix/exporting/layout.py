"""Build a stock model of another type from weights that have LLaMA's names."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..errors import UnsupportedModelError, first_line
from ..ghost import layers_of
from ..loading.llama_layout import Weights
from ..options import Json
from ..running import capturing
from .expected import logits_in_float64


@torch.no_grad()
def embedding_multiplier(model: Any) -> float:
    """Return the factor between a token's row in the table and its input to the first layer."""
    table, first_layer = model.get_input_embeddings().weight, layers_of(model)[0].module
    token = table.abs().amax(1).argmax()
    with capturing([first_layer], inputs=True) as seen:
        logits_in_float64(model, [int(token)])
    return round((seen[first_layer][0].norm() / table[token].double().norm()).item(), 12)


def config_of(kind: str, settings: Json) -> Any:
    try:
        config = transformers.AutoConfig.for_model(kind, **settings)
        places_in(config)
    except Exception as error:  # configs validate themselves with exception types of their own
        raise UnsupportedModelError(f"its config does not carry over: {first_line(error)}") from error
    return config


def places_in(config: Any) -> Weights:
    """Return the weights of a model with this config, on the meta device."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).state_dict()


def completed(config: Any, weights: Weights) -> Weights:
    """Return the weights with zeros for the biases and sinks that they lack, or raise if they do not fit the config."""
    places = places_in(config)
    if homeless := [name for name in weights if name not in places or places[name].shape != weights[name].shape]:
        raise UnsupportedModelError(f"LLaMA's layout has no place for its {homeless[0]}")
    lacking = [name for name in places if name not in weights]
    if needed := [name for name in lacking if not name.endswith((".bias", ".sinks"))]:
        raise UnsupportedModelError(f"it has nothing to put in LLaMA's {needed[0]}")
    like = next(iter(weights.values()))
    return weights | {name: like.new_zeros(places[name].shape) for name in lacking}


def candidates(config: Any, weights: Weights, source: Any) -> Iterator[Any]:
    """Yield a stock model with the weights, for each order in which the source may pair its rotary channels."""
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    for arrange in (dict, lambda weights: _with_rotary_pairs_apart(weights, config.head_dim)):
        arranged = arrange(weights)
        model = cls.from_pretrained(None, config=config, state_dict=arranged, dtype=source.dtype)
        model.load_state_dict(arranged, assign=True)  # it had copies on the CPU, and the device would get them again
        model.tie_weights()
        model.generation_config = source.generation_config
        yield model.to(source.device)


def _with_rotary_pairs_apart(weights: Weights, head_dim: int) -> Weights:
    """Reorder the channels of a model that rotates 2i and 2i + 1 together. LLaMA rotates i and i + head_dim / 2."""
    rotated = {name: w for name, w in weights.items() if re.search(r"\.[qk]_proj\.", name)}
    pairs = (-1, head_dim // 2, 2)
    return weights | {name: w.unflatten(0, pairs).transpose(1, 2).flatten(0, 2) for name, w in rotated.items()}
