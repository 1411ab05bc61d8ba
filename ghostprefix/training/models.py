"""Load a model ready to train, in full or with LoRA."""

from typing import Any

import torch
from torch import nn
from transformers import set_seed

from ..errors import InputError, blaming
from ..ghost import find_backbones, towers_of
from ..loading.loader import Loader, require_memory
from ..loading.merging import merged
from ..loading.source import Source
from ..options import Training
from ..saving.exports import UNTRAINABLE
from ..saving.installing import remove_ghost
from .arguments import has_bfloat16

_OUTSIDE_THE_ADAPTER = ("lora.modules_to_save", "lora.bias", "lora.trainable_token_indices")


def _trains_own_weights(options: Training) -> bool:
    """Return whether any of the model's own weights train.

    PEFT keeps an adapter's matrices in float32, and any other weight as it was loaded.
    """
    overrides = options.overrides or {}
    return not options.lora or any(overrides.get(key) not in (None, "none") for key in _OUTSIDE_THE_ADAPTER)


def training_dtype(loading: Loader, options: Training) -> torch.dtype:
    may_be_half = has_bfloat16(loading.target) and not _trains_own_weights(options)
    return loading.dtype_or(torch.bfloat16 if may_be_half else torch.float32)


def require_full_precision(loading: Loader, options: Training, arguments: Any) -> None:
    """Raise if weights would train in half precision.

    A bfloat16 weight has 8 bits, and ignores an update of under 0.2% of it. Most updates are far smaller.
    """
    dtype = str(training_dtype(loading, options)).removeprefix("torch.")
    compensates = arguments.optim == "stable_adamw" and dtype == "bfloat16"  # by Kahan summation
    if dtype in ("bfloat16", "float16") and _trains_own_weights(options) and not compensates:
        raise InputError(
            f"weights that train in {dtype} lose most of their updates to rounding. Leave --dtype out: a GPU then "
            "computes in half precision and keeps float32 weights. To save memory, use plain --lora or --load-in-4bit."
        )


def _require_room(source: Source, loading: Loader, options: Training, tokens: int) -> None:
    """Raise unless memory can hold the weights, gradients, Adam's moments, and the activations that backward needs."""
    config, size = source.config.get_text_config(), training_dtype(loading, options).itemsize
    count, layers = source.skeleton().num_parameters(), config.num_hidden_layers
    optimizer = str((options.overrides or {}).get("optim", "adam"))
    copies = 0 if options.lora else 3 if "adam" in optimizer and "8bit" not in optimizer else 1  # gradients and moments
    weights = loading.weight_bytes(source, size) + copies * count * size
    kept_layers = layers / 16 + 1 if options.gradient_checkpointing else layers  # a layer keeps about 16 of its inputs
    activations = tokens * (size * 16 * kept_layers * config.hidden_size + 8 * config.vocab_size)
    remedies = {
        "--lora": not options.lora,
        "--load-in-4bit": options.lora and not loading.load_in_4bit,
        "--gradient-checkpointing": not options.gradient_checkpointing,
        "a smaller --batch-size or --seq-len": True,
    }
    advice = f"Try {', or '.join(remedy for remedy, applies in remedies.items() if applies)}."
    require_memory(int(weights + activations), loading.target, advice=advice)


def trainable_model(source: Source, loading: Loader, options: Training, lora: Any, step_tokens: int) -> Any:
    """Load the model to train, if there is room for it and for steps of `step_tokens`.

    An adapter that came with the model goes on training under LoRA, and is merged otherwise.
    """
    n = loading.ghosts(source)
    if not n and (source.is_export or (lora and source.record)):
        raise InputError(f"{source.name} needs the ghost, so this cannot be a --no-ghost control.")
    if source.record and source.record.marker_channel is not None:
        raise InputError(f"cannot train {source.name}: {UNTRAINABLE}")
    if step_tokens and not hasattr(source.config, "quantization_config"):
        _require_room(source, loading, options, step_tokens)
    set_seed(options.seed)
    model = loading.model(source, n=n, default_dtype=training_dtype(loading, options))
    if source.adapter is not None and lora:
        model.set_requires_grad(model.active_adapter)
    elif source.adapter is not None:
        model = merged(model).requires_grad_()
        if source.is_export:  # which freezes its sinks again
            remove_ghost(model)
            source.wrap(model, by_hooks=True)
    elif lora:
        unreached = _beside_the_decoder(model)
        if unreached and lora.exclude_modules is None:
            lora.exclude_modules = [name for name, module in unreached.items() if isinstance(module, nn.Linear)]
        return _with_lora(model, source, lora)
    for module in _beside_the_decoder(model).values():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
    return model


def _beside_the_decoder(model: Any) -> dict[str, nn.Module]:
    """Return the towers and their projectors, which text does not reach."""
    if not towers_of(model.config):
        return {}
    parts = [backbone.module for backbone in find_backbones(model)] + [model.get_output_embeddings()]
    reached = {module for part in parts if part is not None for module in part.modules()}
    return {name: module for name, module in model.named_modules() if module not in reached}


def _with_lora(model: Any, source: Source, lora: Any) -> Any:
    from peft import get_peft_model

    with blaming("cannot add LoRA", ValueError):
        model = get_peft_model(model, lora, revision=source.options.get("revision"))
    model.peft_config["default"].base_model_name_or_path = source.location
    return model
