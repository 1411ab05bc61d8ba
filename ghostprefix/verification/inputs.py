"""Make the input for `verify`'s checks, and refuse a model that cannot run them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, UnsupportedModelError
from ..ghost import context_of, find_backbones, layers_of
from ..internals import Tensors
from ..loading.loader import require_memory

TEXT = (
    "The lighthouse keeper climbed 112 steps each evening, trimmed the wick, and wrote one line in the log: "
    '"Wind west, sea calm, nothing to report."'
)
MIN_TOKENS = 6
DEFAULT_TOKENS = 24
MAX_TOKENS = 512
PLAIN_WEIGHTS: tuple[type, ...] = (nn.Parameter,)
_IMAGE_SIZE = 224


def require_plain_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InputError(f"{name} is on the meta device. Verify a model whose weights are loaded.")
        if type(parameter) not in PLAIN_WEIGHTS or not parameter.is_floating_point():
            raise UnsupportedModelError(
                f"{name} is quantized or sharded, so it cannot run in float64. Verify the plain model."
            )


def inputs_for(model: Any, tokenizer: Any, text: str | None) -> Tensors:
    """Return the input to check on: one row of tokens, or one image."""
    if model.main_input_name != "pixel_values":
        return {"input_ids": input_ids(model, tokenizer, text)[None].clone()}
    if text is not None:
        raise InputError("this model reads images, and not --text.")
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", _IMAGE_SIZE)
    shape = (1, getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size))
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return {"pixel_values": pixels.to(model.device, model.dtype)}


def token_count(model: Any, inputs: Tensors) -> int:
    if "input_ids" in inputs:
        return inputs["input_ids"].shape[1]
    patch = getattr(getattr(model.config, "vision_config", model.config), "patch_size", 16)
    return inputs["pixel_values"][0, 0].numel() // (patch**2 if isinstance(patch, int) else math.prod(patch))


def input_ids(model: Any, tokenizer: Any, text: str | None) -> Tensor:
    embeddings = model.get_input_embeddings().weight
    limit = min(context_of(model.config) or MAX_TOKENS, MAX_TOKENS)
    if tokenizer is None:
        if text is not None:
            raise InputError("`text` needs a `tokenizer`.")
        seeded = torch.Generator().manual_seed(0)
        ids = torch.randint(len(embeddings), (min(DEFAULT_TOKENS, limit),), generator=seeded)
    elif text is None:
        ids = torch.tensor(tokenizer(TEXT)["input_ids"][:limit])
    else:
        ids = torch.tensor(tokenizer(text)["input_ids"])
    if not MIN_TOKENS <= len(ids) <= limit:
        raise InputError(f"the checks need a text of {MIN_TOKENS} to {limit} tokens, and this has {len(ids)}.")
    if ids.max() >= len(embeddings):
        raise InputError(f"the tokenizer gave id {int(ids.max())}, and the model has {len(embeddings)} tokens.")
    return ids.to(embeddings.device)


def require_room(model: nn.Module, tokens: int, device: torch.device) -> None:
    require_memory(_working_memory(model, tokens), device, advice="Verify on a shorter text, or on another device.")


def _working_memory(model: nn.Module, tokens: int) -> int:
    """Estimate the bytes that the checks need beside the weights: float64 activations, kept for backward."""
    config = find_backbones(model)[0].module.config.get_text_config()
    sizes = (getattr(config, name, 0) for name in ("hidden_size", "num_attention_heads"))
    width, heads = (torch.tensor(size).max().item() for size in sizes)
    per_layer = 32 * width + 8 * heads * tokens
    activations = tokens * (len(layers_of(model)) * per_layer + 8 * getattr(config, "vocab_size", 0))
    # Linear layers and embeddings are widened a block at a time, and stacked experts one at a time.
    others = (module for module in model.modules() if not isinstance(module, nn.Linear | nn.Embedding))
    whole = (p.shape[-2:].numel() for module in others for p in module.parameters(recurse=False))
    return 8 * int(activations + 3 * max(whole, default=0))
