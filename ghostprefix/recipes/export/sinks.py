"""Lay a model's weights out as Granite with sliding windows, a LLaMA that has a sink in each head.

One with norms on its queries and keys becomes Flint, which has those too.
"""

import math
import re
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...errors import UnsupportedModelError, first_line
from ...ghost import LEARNED, Layer, by_attention, layers_of, towers_of
from ...models.activations import capturing
from ...saved.record import Record
from ...saved.sink_export import sink_logit
from .expected import Expected, logits_in_float64

_DENSE, _EXPERTS, _NORMED = "granite_swa", "granitemoe_swa", "flint"
_RENAMED = {r"mlp\.experts\.": "block_sparse_moe.experts.", r"mlp\.gate\.": "block_sparse_moe.router."}
_COPIED = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
hidden_act max_position_embeddings original_max_position_embeddings rms_norm_eps attention_dropout tie_word_embeddings
pad_token_id bos_token_id eos_token_id logits_scaling residual_multiplier num_local_experts num_experts_per_tok
shared_intermediate_size""".split()
Weights = dict[str, Tensor]


def sink_logits(model: Any, record: Record) -> list[Tensor | float]:
    """For each attention: ln n, or what it has learned."""
    counts, names = by_attention(layers_of(model), record.n), (LEARNED, "sinks") if record.learn_n else ()
    return [next((getattr(a, x).detach() for x in names if hasattr(a, x)), sink_logit(n)) for a, n in counts.items()]


def with_sinks(model: Any, record: Record, logits: list[Tensor | float], expected: Expected) -> Any:
    """A new model that shares `model`'s weights, and gives what is `expected`. Structure suggests; numbers decide."""
    if _DENSE not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(f"transformers {transformers.__version__} has no {_DENSE}")
    if towers := towers_of(model.config):
        raise UnsupportedModelError(f"LLaMA's layout has no place for its {towers[0]} tower")
    layers = layers_of(model)
    attentions = [getattr(layer.module, "self_attn", None) for layer in layers]
    if not all(hasattr(attention, "scaling") and hasattr(attention, "head_dim") for attention in attentions):
        raise UnsupportedModelError("its layers are not laid out as LLaMA's")
    settings, weights = _settings(model, layers, attentions, expected.has_window), _weights(model, attentions[0])
    if settings.get("hidden_act") == "relu2" and not any("gate_" in name for name in weights):
        settings["hidden_act"] = "relu"  # relu(x)² = relu(x) · x
        weights |= {name.replace("up_proj", "gate_proj"): w.clone() for name, w in weights.items() if "up_proj" in name}
    config, weights = _completed(settings, weights)
    for arrange in (dict, lambda weights: _with_rotary_pairs_apart(weights, settings["head_dim"])):
        cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        candidate = cls.from_pretrained(None, config=config, state_dict=arrange(weights), dtype=model.dtype)
        for layer, logit in zip(candidate.to(model.device).model.layers, logits, strict=True):
            layer.self_attn.sinks.data = torch.zeros_like(layer.self_attn.sinks, dtype=torch.float32).add_(logit)
        if expected.logits_check(candidate, replace(record, token_id=None, sinks=True)).passed:
            candidate.generation_config = model.generation_config
            return candidate
    raise UnsupportedModelError("its weights fit LLaMA's layout, but its layers compute something else with them")


@torch.no_grad()
def has_offset_norms(model: Any) -> bool:
    """Whether its norms multiply by 1 + weight, as Gemma's do. Half precision would round that sum."""
    norm = getattr(model.base_model, "norm", None)
    return isinstance(norm, nn.Module) and _offset_of(norm) != 0


def caveats(config: Any) -> list[str]:
    """What the export uses that published Granite models do not, and that an engine may therefore ignore."""
    if config.model_type == _NORMED:
        return []
    unusual = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "biases": config.attention_bias or getattr(config, "mlp_bias", False),
        "a head_dim of its own": config.head_dim * config.num_attention_heads != config.hidden_size,
        "layers without rotary positions": not all(config.layer_rope_theta),
    }
    return [what for what, is_used in unusual.items() if is_used]


def _settings(model: Any, layers: list[Layer], attentions: list[Any], has_window: bool) -> dict[str, Any]:
    config = model.config
    # A short text does not show what depends on far positions, so that is read from the config.
    rope = dict(getattr(config, "rope_parameters", None) or {})
    if "rope_theta" not in rope or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedModelError("its positions are not one rotation of each whole head")
    if rope.get("llama_4_scaling_beta"):
        raise UnsupportedModelError("it scales attention by absolute position")
    window = config.sliding_window if has_window else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"] * len(layers)
    if other := set(kinds) - {"sliding_attention", "full_attention"}:
        raise UnsupportedModelError(f"it has layers of the kind {min(other)}")
    rotates = [getattr(attention, "use_rope", True) for attention in attentions]
    return {name: getattr(config, name) for name in _COPIED if hasattr(config, name)} | {
        "head_dim": attentions[0].head_dim,
        "attention_multiplier": float(attentions[0].scaling),
        "embedding_multiplier": _embedding_multiplier(model, layers[0].module),
        "rope_parameters": rope,
        "layer_rope_theta": getattr(config, "layer_rope_theta", None)
        or [rope["rope_theta"] * bool(r) for r in rotates],
        # llama.cpp insists on one sliding layer. A window as long as the context hides nothing.
        "layer_types": list(kinds) if window else ["sliding_attention"] + ["full_attention"] * (len(layers) - 1),
        "sliding_window": window or math.ceil(config.max_position_embeddings * (rope.get("factor") or 1)),
    }


@torch.no_grad()
def _embedding_multiplier(model: Any, first_layer: nn.Module) -> float:
    table = model.get_input_embeddings().weight
    token = table.abs().amax(1).argmax()
    with capturing([first_layer], inputs=True) as seen:
        logits_in_float64(model, [int(token)])
    return round((seen[first_layer][0].norm() / table[token].double().norm()).item(), 12)


def _offset_of(norm: Any) -> int:
    """What the norm adds to its weight."""
    if [name for name, _ in norm.named_parameters()] != ["weight"]:
        return 0
    zero = torch.zeros(norm.weight.shape)
    return round(torch.func.functional_call(norm, {"weight": zero}, zero + 1e3).mean().item())


@torch.no_grad()
def _weights(model: Any, attention: Any) -> Weights:
    weights: Weights = {}
    queries = model.config.num_attention_heads * attention.head_dim
    for name, weight in model.state_dict().items():
        if name.endswith("norm.weight") and (offset := _offset_of(model.get_submodule(name.removesuffix(".weight")))):
            weight = weight + offset
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if ".qkv_proj." in name:
            parts = weight.split([queries, *[(len(weight) - queries) // 2] * 2])
            weights |= {name.replace("qkv_", f"{kind}_"): part.clone() for kind, part in zip("qkv", parts, strict=True)}
        elif ".mlp.gate_up_proj." in name:
            halves = zip(("gate_", "up_"), weight.chunk(2), strict=True)
            weights |= {name.replace("gate_up_", kind): half.clone() for kind, half in halves}
        else:
            weights[name] = weight
    return weights


def _completed(settings: dict[str, Any], weights: Weights) -> tuple[Any, Weights]:
    """The config, and the weights with zeros for the biases that the source lacks."""
    biased = {name.split(".")[-3] for name in weights if name.endswith("_proj.bias")}
    has_experts = any(".experts." in name for name in weights)
    settings = settings | {"attention_bias": "self_attn" in biased}
    settings |= {} if has_experts else {"mlp_bias": "mlp" in biased}
    kind = _EXPERTS if has_experts else _DENSE
    if not has_experts and any(".q_norm." in name for name in weights) and _NORMED in transformers.CONFIG_MAPPING:
        kind, settings = _NORMED, _as_flint(settings)
    try:
        config = transformers.AutoConfig.for_model(kind, **settings)
        with torch.device("meta"):
            places = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    except Exception as error:  # configs validate themselves with exception types of their own
        raise UnsupportedModelError(f"its config does not carry over: {first_line(error)}") from error
    if homeless := [name for name in weights if name not in places or places[name].shape != weights[name].shape]:
        raise UnsupportedModelError(f"LLaMA's layout has no place for its {homeless[0]}")
    lacking = [name for name in places if name not in weights]
    if needed := [name for name in lacking if not name.endswith((".bias", ".sinks"))]:
        raise UnsupportedModelError(f"it has nothing to put in LLaMA's {needed[0]}")
    like = next(iter(weights.values()))
    return config, weights | {name: like.new_zeros(places[name].shape) for name in lacking}


def _as_flint(settings: dict[str, Any]) -> dict[str, Any]:
    """Only its sliding layers have rotary positions, so all must slide, and alike."""
    kinds, rope = settings["layer_types"], settings["rope_parameters"]
    is_short = settings["sliding_window"] < settings["max_position_embeddings"] * (rope.get("factor") or 1)
    if is_short and "full_attention" in kinds:
        raise UnsupportedModelError("it has norms on its queries and keys, and a window in only some layers")
    granites = ("attention_multiplier", "embedding_multiplier", "layer_rope_theta", "mlp_bias")
    dense = {"layer_types": ["sliding_attention"] * len(kinds), "mlp_only_layers": [*range(len(kinds))]}
    return {name: value for name, value in settings.items() if name not in granites} | dense


def _with_rotary_pairs_apart(weights: Weights, head_dim: int) -> Weights:
    """Some models rotate dimensions 2i and 2i + 1 of a head together, where LLaMA rotates i and i + head_dim / 2."""
    rotated = {name: w for name, w in weights.items() if re.search(r"\.[qk]_proj\.", name)}
    pairs = (-1, head_dim // 2, 2)
    return weights | {name: w.unflatten(0, pairs).transpose(1, 2).flatten(0, 2) for name, w in rotated.items()}
