"""Load a model ready to train, in full or with LoRA."""

from typing import Any

import torch
from transformers import set_seed

from ..checkpoint import Source
from ..errors import InputError, first_line
from ..ghost.wrapping import is_wrapped, wrap
from ..loader import Loader
from .settings import Settings


def trainable_model(loader: Loader, source: Source, settings: Settings, *, n: int, allow_untested: bool) -> Any:
    """An adapter that came with the model goes on training under LoRA, and is merged otherwise."""
    lora = settings.lora_config()
    if not n and (source.is_export or (lora and source.record)):
        raise InputError(f"{source.name} needs the ghost, so this cannot be a --no-ghost control.")
    set_seed(settings.seed)
    # Updates are lost to rounding in half precision, so weights that train are float32.
    frozen_in_half = lora and loader.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if frozen_in_half else torch.float32
    model = loader.model(source, n=n, allow_untested=allow_untested, default_dtype=dtype)
    if source.adapter is not None and lora:
        model.set_adapter(model.active_adapter, inference_mode=False)
    elif source.adapter is not None:
        model = source.merged(model).requires_grad_()
    elif lora:
        model = _with_lora(model, source, lora)
    return wrap(model) if is_wrapped(model) else model  # so that the new outer model saves the record


def _with_lora(model: Any, source: Source, lora: Any) -> Any:
    from peft import get_peft_model

    try:
        model = get_peft_model(model, lora, revision=source.options.get("revision"))
    except ValueError as error:
        raise InputError(f"cannot add LoRA: {first_line(error)}") from error
    model.peft_config["default"].base_model_name_or_path = source.location
    return model
