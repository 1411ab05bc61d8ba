"""What the ghost refuses, and why."""

from typing import Any

import torch
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..compat import attention_backend
from ..errors import UnsupportedModelError
from . import backends
from .anatomy import Backbone, cache_name_of, parameters_of, transformers_models_in
from .record import record_of
from .tested import tested_types, warn_of_untested_versions

# Config settings under which the ghost is not exact, whatever the model type.
_REFUSED_SETTINGS = {
    "is_encoder_decoder": "it is an encoder-decoder, and the ghost works in decoder-only models",
    "add_cross_attention": "it has cross-attention, and the ghost works in decoder-only models",
    "alibi": "ALiBi adds a position bias to every score, the ghost's too",
    "index_topk": "its attention keeps only the top-scoring keys, and the ghost is not among them",
    "keep_window_size": "its attention keeps only the top-scoring keys, and the ghost is not among them",
    "attn_temperature_tuning": "its attention temperature counts rows, and would count the ghost's",
}


def check_support(model: nn.Module, backbones: list[Backbone], *, allow_untested: bool) -> None:
    models = transformers_models_in(model)
    if not models:
        raise UnsupportedModelError(f"{type(model).__name__} is not a transformers model, and holds none.")
    config = models[0].config
    if (record := record_of(model)) and record.sinks:
        return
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


def _why_inexact(config: Any, backbones: list[Backbone]) -> str | None:
    for setting, objection in _REFUSED_SETTINGS.items():
        if getattr(config.get_text_config(), setting, False) or getattr(config, setting, False):
            return objection
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        return "it is an encoder-only model, and the ghost works in decoder-only models"
    if not backbones:
        return "it has no layers with softmax attention"
    for backbone in backbones:
        for layer in backbone.layers:
            for attention in layer.attentions.values():
                if reason := _why_attention_is_inexact(attention):
                    return reason
    return None


def _why_attention_is_inexact(attention: nn.Module) -> str | None:
    parameters = parameters_of(attention)
    if any("sink" in name for name, _ in attention.named_parameters()):
        return "it already has learned attention sinks"
    if {"alibi", "position_bias", "relative_distance"}.intersection(parameters):
        return "it adds a position bias to every score, the ghost's too"
    if not cache_name_of(attention):
        return "its attention takes no key-value cache, which is where the ghost's key and value are zeroed"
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
    return None if config.model_type in tested_types() else f"model type {config.model_type!r}"
