"""What `quantize` refuses, as early as it can tell."""

import re
from typing import Any

import torch
import transformers

from ...compat import version_of
from ...errors import InputError, UnsupportedModelError, require_extra
from ...ghost import cache_name_of, layers_of, towers_of
from ...models import engine
from ...models.source import Source


def require_libraries() -> None:
    for package in ("onnx", "onnx_ir", "onnxscript"):
        require_extra(package, "int8", "quantize")
    engine.runtime()
    if version_of(transformers) < (5,) or version_of(torch) < (2, 9):
        raise InputError("quantize needs transformers 5 and torch 2.9, whose exports take a cache of any length.")


def require_support(source: Source) -> None:
    source.require_decoder("quantize")
    if source.is_int8:
        raise InputError(f"{source.name} is an int8 model already. To score it, use `ghostprefix outliers`.")
    if source.is_export or towers_of(source.config) or hasattr(source.config, "quantization_config"):
        raise UnsupportedModelError(
            f"{source.name} is an export, has a vision tower or is quantized. quantize takes a plain text model."
        )
    if reason := why_not(source.skeleton()):
        raise UnsupportedModelError(f"cannot quantize {source.config.model_type}: {reason}.")


def why_not(model: Any) -> str | None:
    layers = layers_of(model)
    if any("dynamic" in str(getattr(module, "rope_type", "")) for module in model.modules()):
        return "its rotary scaling is dynamic, so its rotations change as a text grows, and a graph's are fixed"
    if any(re.search(r"expert|moe\.router|mlp\.router", path) for path, _ in model.named_parameters()):
        return "it routes tokens to experts, and a static graph would run them all"
    for layer in layers:
        others = (part for path, part in layer.module.named_modules() if path and path not in layer.attentions)
        if not layer.attentions or any(map(cache_name_of, others)):
            return "it has recurrent or convolutional layers, and the graph's cache holds only keys and values"
    return None if layers else "it has no layers with softmax attention"


def require_finite_weights(name: str, model: Any) -> None:
    if broken := [path for path, weight in model.named_parameters() if not weight.isfinite().all()]:
        raise InputError(f"{name} is broken: {len(broken)} of its weights hold NaN or infinity, such as {broken[0]}.")
