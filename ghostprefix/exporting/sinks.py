"""Turn a model into a `granite_swa`, which is a LLaMA with an attention sink in each head.

One with norms on its queries and keys becomes Flint, which has those too.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from ..errors import UnsupportedModelError
from ..ghost import LEARNED, by_attention, layers_of, towers_of, windows_in
from ..loading.llama_layout import Weights, attentions_of, weights_of
from ..options import Json
from ..saving.exports import sink_logit
from ..saving.record import Record
from . import layout
from .expected import Expected

_DENSE, _EXPERTS, _NORMED = "granite_swa", "granitemoe_swa", "flint"
_SLIDING_CONTEXT = 2**20  # and no more, because some engines make a table as long as the context
_COPIED = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
hidden_act max_position_embeddings original_max_position_embeddings rms_norm_eps attention_dropout tie_word_embeddings
pad_token_id bos_token_id eos_token_id logits_scaling residual_multiplier num_local_experts num_experts_per_tok
shared_intermediate_size""".split()


def sink_logits(model: Any, record: Record) -> list[Tensor | float]:
    """Return each attention's sink logit: ln n, or what it has learned."""
    counts, names = by_attention(layers_of(model), record.n), (LEARNED, "sinks") if record.learn_n else ()
    return [next((getattr(a, x).detach() for x in names if hasattr(a, x)), sink_logit(n)) for a, n in counts.items()]


def laid_out(model: Any, window: int | None, *, has_own_window: bool) -> tuple[Any, Weights]:
    """Return the config and the weights of a model with sinks, or raise. It also takes a model without weights."""
    if _DENSE not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(f"transformers {transformers.__version__} has no {_DENSE}")
    if towers := towers_of(model.config):
        raise UnsupportedModelError(f"LLaMA's layout has no place for its {towers[0]} tower")
    settings, weights = _settings(model, has_own_window and not window), weights_of(model)
    settings |= _sliding(model.config, window) if window else {}
    if settings.get("hidden_act") == "relu2" and not any("gate_" in name for name in weights):
        settings["hidden_act"] = "relu"  # relu(x)² = relu(x) · x
        weights |= {name.replace("up_proj", "gate_proj"): w.clone() for name, w in weights.items() if "up_proj" in name}
    config = _config(settings, weights)
    if not config.tie_word_embeddings and model.config.tie_word_embeddings:
        weights["lm_head.weight"] = weights["lm_head.weight"].clone()
    return config, layout.completed(config, weights)


def with_sinks(model: Any, record: Record, logits: list[Tensor | float], expected: Expected) -> Any:
    """Return a stock model with sinks that shares `model`'s weights. Raises unless it gives the `expected` logits."""
    config, weights = laid_out(model, expected.window, has_own_window=expected.has_window)
    if config.model_type != _NORMED:
        config.embedding_multiplier = layout.embedding_multiplier(model)
    for candidate in layout.candidates(config, weights, model):
        for layer, logit in zip(candidate.model.layers, logits, strict=True):
            layer.self_attn.sinks.data = torch.zeros_like(layer.self_attn.sinks, dtype=torch.float32).add_(logit)
        if expected.logits_check(candidate, replace(record, token_id=None, sinks=True)).passed:
            if config.model_type == _NORMED:  # so that its sinks are saved under the name that other engines read
                candidate._weight_conversions = None
            return candidate
    raise UnsupportedModelError("its weights fit LLaMA's layout, but its layers compute something else with them")


def caveats(config: Any) -> list[str]:
    """Return what each engine gets wrong of this export, going by its source."""
    if config.model_type == _NORMED:
        return ["vLLM runs it only in bfloat16 with FlashInfer."]
    has_biases = config.attention_bias or getattr(config, "mlp_bias", False)
    has_experts, activation = config.model_type == _EXPERTS, config.hidden_act
    has_own_head_dim = config.head_dim * config.num_attention_heads != config.hidden_size
    faults = {
        "SGLang drops its biases, and runs another model without a word.": has_biases,
        "vLLM has no place for biases beside experts.": has_biases and has_experts,
        f"llama.cpp runs SiLU in place of its {activation}, and vLLM and SGLang refuse it.": activation != "silu",
        "llama.cpp's converter drops its head_dim, so it will not load there.": has_own_head_dim,
    }
    return [fault for fault, applies in faults.items() if applies]


def _settings(model: Any, has_window: bool) -> Json:
    config, attentions = model.config, attentions_of(model)
    count = len(attentions)
    # A short text does not show what depends on far positions, so that is read from the config.
    rope = dict(getattr(config, "rope_parameters", None) or {})
    if "rope_theta" not in rope or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedModelError("its positions are not one rotation of each whole head")
    if rope.get("llama_4_scaling_beta"):
        raise UnsupportedModelError("it scales attention by absolute position")
    window = config.sliding_window if has_window else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"] * count
    if other := set(kinds) - {"sliding_attention", "full_attention"}:
        raise UnsupportedModelError(f"it has layers of the kind {min(other)}")
    rotates = [getattr(attention, "use_rope", True) for attention in attentions]
    return {name: getattr(config, name) for name in _COPIED if hasattr(config, name)} | {
        "head_dim": attentions[0].head_dim,
        "attention_multiplier": float(attentions[0].scaling),
        "rope_parameters": rope,
        "layer_rope_theta": getattr(config, "layer_rope_theta", None)
        or [rope["rope_theta"] * bool(r) for r in rotates],
        # llama.cpp insists on a sliding layer, and vLLM's cache has fewest groups if they alternate. A window as long
        # as the context hides nothing.
        "layer_types": list(kinds) if window else (["sliding_attention", "full_attention"] * count)[:count],
        "sliding_window": window or math.ceil(config.max_position_embeddings * (rope.get("factor") or 1)),
    }


def _sliding(config: Any, window: int) -> Json:
    """Return the settings that make every layer slide, and that let an engine go on past the source's context."""
    sizes = windows_in(config, window)
    if len(set(sizes)) > 1:
        raise UnsupportedModelError(f"it has a window of {min(sizes)} in some layers, so --window can be no longer")
    return {
        "layer_types": ["sliding_attention"] * len(sizes),
        "sliding_window": sizes[0],
        "max_position_embeddings": max(_SLIDING_CONTEXT, config.max_position_embeddings),
    }


def _config(settings: Json, weights: Weights) -> Any:
    if not all(settings["layer_rope_theta"]):  # which llama.cpp's converter reads under this name
        settings = settings | {"no_rope_layers": [int(bool(theta)) for theta in settings["layer_rope_theta"]]}
    biased = {name.split(".")[-3] for name in weights if name.endswith("_proj.bias")}
    has_experts = any(".experts." in name for name in weights)
    settings = settings | {"attention_bias": "self_attn" in biased}
    settings |= {} if has_experts else {"mlp_bias": "mlp" in biased}
    if not has_experts and any(".q_norm." in name for name in weights) and _NORMED in transformers.CONFIG_MAPPING:
        return layout.config_of(_NORMED, _as_flint(settings))
    return layout.config_of(_EXPERTS if has_experts else _DENSE, settings)


def _as_flint(settings: Json) -> Json:
    """Return the settings for a Flint model.

    Only its sliding layers have rotary positions, so all must slide, and alike.
    """
    kinds, rope = settings["layer_types"], settings["rope_parameters"]
    is_short = settings["sliding_window"] < settings["max_position_embeddings"] * (rope.get("factor") or 1)
    if is_short and "full_attention" in kinds:
        raise UnsupportedModelError("it has norms on its queries and keys, and a window in only some layers")
    granites = ("attention_multiplier", "layer_rope_theta", "mlp_bias")
    dense = {"layer_types": ["sliding_attention"] * len(kinds), "mlp_only_layers": [*range(len(kinds))]}
    # transformers needs none of these, but the other engines' loaders do. They also want a head of its own.
    for_engines = {"no_rope_layer_indices": [], "router_score_function": "sigmoid", "tie_word_embeddings": False}
    return {name: value for name, value in settings.items() if name not in granites} | dense | for_engines
