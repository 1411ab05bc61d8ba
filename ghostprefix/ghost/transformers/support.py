"""Refuse a transformers model on which the ghost would not be exact, and say why."""

import re
from typing import Any

import torch
from torch import nn

from ...errors import UnsupportedModelError
from ..counts import N, by_attention
from . import backends
from .anatomy import Backbone, cache_name_of, is_encoder, parameters_of, transformers_models_in
from .backends import attention_backend
from .projections import projections_of
from .tested import KNOWN_INEXACT, ONE_N_FOR_ALL_HEADS, WHOLE_N_ONLY, tested_types, warn_of_untested_versions
from .weighting import require_dense

_CROSS = "it has cross-attention, and the ghost works in self-attention"
_BIASED = "it adds a position bias to every score, the ghost's too"
# Config settings under which the ghost is not exact, whatever the model type.
_REFUSED_SETTINGS = {
    "is_encoder_decoder": "it is an encoder-decoder, and the ghost does not work in cross-attention",
    "add_cross_attention": _CROSS,
    "alibi": "ALiBi adds a position bias to every score, the ghost's too",
    "index_topk": "its attention keeps only the top-scoring keys, and the ghost is not among them",
    "keep_window_size": "its attention keeps only the top-scoring keys, and the ghost is not among them",
    "attn_temperature_tuning": "its attention temperature counts rows, and would count the ghost's",
}
_RELATIVE = re.compile("relative_(pos|att)|rel_(pos|emb)|distance_emb|attention_bias")


def check_support(model: nn.Module, backbones: list[Backbone], *, allow_untested: bool) -> None:
    models = transformers_models_in(model)
    if not models:
        raise UnsupportedModelError(f"{type(model).__name__} is not a transformers model, and holds none.")
    config = models[0].config
    if reason := _why_inexact(config, backbones):
        raise UnsupportedModelError(f"cannot wrap {config.model_type or type(model).__name__}: {reason}.")
    for backbone in backbones:
        backends.kind_of(attention_backend(backbone.module.config))
    if not allow_untested:
        warn_of_untested_versions()
    if not allow_untested and (untested := _what_is_untested(config, backbones)):
        raise UnsupportedModelError(
            f"{untested} has not been tested with the ghost. Check it with `ghostprefix verify MODEL` or "
            "`ghostprefix.verify(model)`. If that passes, use `allow_untested=True` or `--allow-untested`."
        )


def check_n(backbones: list[Backbone], n: N, *, learn_n: bool) -> None:
    counts = by_attention([layer for backbone in backbones for layer in backbone.layers], n)
    weighted = [attention for attention, x in counts.items() if x and (learn_n or not isinstance(x, int))]
    kind = backbones[0].module.config.model_type
    shares_keys = any(getattr(attention, "is_kv_shared_layer", False) for attention in counts)
    if shares_keys and (weighted or len(set(counts.values())) > 1):
        raise UnsupportedModelError(f"{kind}'s layers share their keys, the ghost's too, so it takes one whole n.")
    for attention in weighted:
        require_dense(attention)
        if kind in WHOLE_N_ONLY or "attention_mask" not in parameters_of(attention):
            raise UnsupportedModelError(f"{kind} has no place for a mask with ln n in it, so n must be whole.")
        if learn_n and kind in ONE_N_FOR_ALL_HEADS:
            raise UnsupportedModelError(f"{kind} takes no mask for each head, so it cannot learn n.")


def _why_inexact(config: Any, backbones: list[Backbone]) -> str | None:
    for setting, objection in _REFUSED_SETTINGS.items():
        if getattr(config.get_text_config(), setting, False) or getattr(config, setting, False):
            return objection
    if config.model_type in KNOWN_INEXACT:
        return KNOWN_INEXACT[config.model_type]
    if not backbones:
        return "it has no layers with softmax attention"
    for backbone in backbones:
        if any(_RELATIVE.search(name) for name, _ in backbone.module.named_parameters()) and is_encoder(config):
            return "it adds a relative position bias to every score, the ghost's too"
        attentions = [item for layer in backbone.layers for item in layer.attentions.items()]
        if any(re.search("cross|encoder_attn", f"{path} {type(a).__name__}".lower()) for path, a in attentions):
            return _CROSS
        for _, attention in attentions:
            if reason := _why_attention_is_inexact(attention, decodes=not is_encoder(backbone.module.config)):
                return reason
    return None


def _why_attention_is_inexact(attention: Any, *, decodes: bool) -> str | None:
    parameters = parameters_of(attention)
    if any("sink" in name for name, _ in attention.named_parameters()):
        return "it already has learned attention sinks"
    if {"alibi", "position_bias", "relative_distance"}.intersection(parameters):
        return _BIASED
    if not cache_name_of(attention):
        if decodes and getattr(attention, "is_causal", True):
            return "its attention takes no key-value cache, which is where the ghost's key and value are zeroed"
        if not projections_of(attention):
            return "its attention has no plain projections, which is where the ghost's key and value are zeroed"
        if getattr(attention, "num_key_value_groups", 1) > 1 and attention.config.num_key_value_heads == 1:
            return "its heads share one key, with which a ghost can meet a fault in torch's CUDA kernel"
    if parameters[0] != "hidden_states":
        return "its attention does not take the hidden states as one input"
    triangles = (b for b in attention.buffers(recurse=False) if b.dtype == torch.bool and b.ndim == 4)
    if any(not triangle.is_meta and not triangle[..., 0].all() for triangle in triangles):
        return "its attention has a fixed window of its own, which would hide the ghost"
    if any(path and cache_name_of(module) for path, module in attention.named_modules()):
        return "its attention selects, compresses or convolves keys, and would treat the ghost as a token"
    return None


def _what_is_untested(config: Any, backbones: list[Backbone]) -> str | None:
    for backbone in backbones:
        for layer in backbone.layers:
            for module in (layer.module, *layer.attentions.values()):
                # FSDP makes subclasses, so ask where `forward` is defined and not where the class is.
                owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
                if not type(module).forward.__module__.startswith("transformers.models."):
                    return f"custom code ({owner.__module__}.{owner.__name__})"
    # A vision-language type may hold any decoder, and was tested with its own.
    parts = (backbone.module.config for backbone in backbones)
    configs = [config, *(part for part in parts if type(part) not in config.sub_configs.values())]
    untested = (each.model_type for each in configs if each.model_type not in tested_types())
    return next((f"model type {kind!r}" for kind in untested if kind.removesuffix("_text") not in tested_types()), None)
