"""Load a model ready to train, in full or with LoRA."""

from typing import Any

import torch
from torch import nn
from transformers import set_seed

from ..errors import InputError, first_line
from ..ghost import find_backbones, towers_of
from ..models.loading import LoadOptions
from ..models.merging import merged
from ..models.source import Source
from ..saved.wrapping import unwrap
from .arguments import has_bfloat16, lora_config
from .options import TrainOptions


def training_dtype(loading: LoadOptions, options: TrainOptions) -> torch.dtype:
    """Updates are lost to rounding in half precision, so weights that train are float32."""
    return loading.dtype_or(torch.bfloat16 if options.lora and has_bfloat16(loading.target) else torch.float32)


def trainable_model(source: Source, loading: LoadOptions, options: TrainOptions) -> Any:
    """An adapter that came with the model goes on training under LoRA, and is merged otherwise."""
    lora, n = lora_config(options), loading.ghosts(source)
    if not n and (source.is_export or (lora and source.record)):
        raise InputError(f"{source.name} needs the ghost, so this cannot be a --no-ghost control.")
    set_seed(options.seed)
    model = loading.model(source, n=n, default_dtype=training_dtype(loading, options))
    if source.adapter is not None and lora:
        model.set_requires_grad(model.active_adapter)
    elif source.adapter is not None:
        model = merged(model).requires_grad_()
        if source.is_export:  # which freezes its sinks again
            model = source.wrap(unwrap(model), by_hooks=True)
    elif lora:
        if (unreached := _beside_the_decoder(model)) and lora.exclude_modules is None:
            lora.exclude_modules = [name for name, module in unreached.items() if isinstance(module, nn.Linear)]
        return _with_lora(model, source, lora)
    for module in _beside_the_decoder(model).values():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
    return model


def _beside_the_decoder(model: Any) -> dict[str, nn.Module]:
    """Towers and their projectors, which text does not reach."""
    if not towers_of(model.config):
        return {}
    parts = [backbone.module for backbone in find_backbones(model)] + [model.get_output_embeddings()]
    reached = {module for part in parts if part is not None for module in part.modules()}
    return {name: module for name, module in model.named_modules() if module not in reached}


def _with_lora(model: Any, source: Source, lora: Any) -> Any:
    from peft import get_peft_model

    try:
        model = get_peft_model(model, lora, revision=source.options.get("revision"))
    except ValueError as error:
        raise InputError(f"cannot add LoRA: {first_line(error)}") from error
    model.peft_config["default"].base_model_name_or_path = source.location
    return model
