"""What the checks need: plain weights, token ids, and enough memory."""

from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError, UnsupportedModelError
from ...ghost import context_of, transformers_models_in
from ...models.memory import require_memory

TEXT = (
    "The lighthouse keeper climbed 112 steps each evening, trimmed the wick, and wrote one line in the log: "
    '"Wind west, sea calm, nothing to report."'
)
MIN_TOKENS = 6
DEFAULT_TOKENS = 24
MAX_TOKENS = 512


def require_plain_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InputError(f"{name} is on the meta device. Verify a model whose weights are loaded.")
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
            raise UnsupportedModelError(
                f"{name} is quantized or sharded, so it cannot run in float64. Verify the plain model."
            )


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
    """An estimate of what the checks need beside the weights: float64 activations, kept for backward."""
    config = transformers_models_in(model)[0].config.get_text_config()
    per_layer = 32 * config.hidden_size + 8 * config.num_attention_heads * tokens
    activations = tokens * (config.num_hidden_layers * per_layer + 8 * config.vocab_size)
    # Linear layers and embeddings are widened a block at a time, and stacked experts one at a time.
    whole = (
        p.shape[-2:].numel()
        for module in model.modules()
        if not isinstance(module, nn.Linear | nn.Embedding)
        for p in module.parameters(recurse=False)
    )
    return 8 * (activations + 3 * max(whole, default=0))
