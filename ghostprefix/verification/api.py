"""`verify`: prepare a model and its input for the checks, and leave the model as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..errors import InputError, UnsupportedModelError
from ..ghost.anatomy import find_backbones, transformers_models_in
from ..ghost.hooks import unpaused
from ..ghost.support import check_support
from ..ghost.wrapping import attach, detach, is_wrapped, requested_record
from ..memory import require_memory
from .checks import Checker
from .report import Report

TEXT = (
    "The lighthouse keeper climbed 112 steps each evening, trimmed the wick, and wrote one line in the log: "
    '"Wind west, sea calm, nothing to report."'
)
MIN_TOKENS = 6
DEFAULT_TOKENS = 24
MAX_TOKENS = 512


def verify(
    model: nn.Module,
    *,
    tokenizer: Any = None,
    text: str | None = None,
    n: int | None = None,
    progress: bool = False,
) -> Report:
    """Compare `model` under the ghost with explicit softmax_n, in float64, and report whether it `.passed`.

    The model need not be wrapped, may be of an untested type, and is left as it was. With a `tokenizer` the
    input is `text` or a built-in sentence; without one it is seeded random tokens. `n` is as in `wrap`.
    """
    check_support(model, find_backbones(model), allow_untested=True)
    _require_plain_weights(model)
    count = requested_record(model, n).n
    outermost = transformers_models_in(model)[0]
    ids = _input_ids(outermost, tokenizer, text)
    advice = "Verify on a shorter text, or on another device."
    require_memory(_working_memory(model, len(ids)), ids.device, advice=advice)
    with (
        tqdm(
            total=Checker.PASSES, desc="verify", unit="pass", leave=False, disable=None if progress else True
        ) as bar,
        _borrowed(model, count),
    ):
        checks = Checker(_token_level(model), ids.clone(), count, bar.update).all_checks()
    return Report(outermost.config.name_or_path or outermost.config.model_type, count, tuple(checks))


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


def _token_level(model: nn.Module) -> nn.Module:
    """A head that pools tokens has no output per token to compare, so its backbone stands in for it."""
    outermost = transformers_models_in(model)[0]
    return model if outermost.get_output_embeddings() is not None else outermost.base_model


def _require_plain_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InputError(f"{name} is on the meta device. Verify a model whose weights are loaded.")
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
            raise UnsupportedModelError(
                f"{name} is quantized or sharded, so it cannot run in float64. Verify the plain model."
            )


def _input_ids(model: Any, tokenizer: Any, text: str | None) -> Tensor:
    embeddings = model.get_input_embeddings().weight
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS
    limit = min(context, MAX_TOKENS) if context > 0 else MAX_TOKENS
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
        raise InputError(
            f"the checks need a text of {MIN_TOKENS} to {limit} tokens, and this has {len(ids)}."
        )
    if ids.max() >= len(embeddings):
        raise InputError(
            f"the tokenizer gave id {int(ids.max())}, and the model has {len(embeddings)} tokens."
        )
    return ids.to(embeddings.device)


@contextmanager
def _borrowed(model: nn.Module, n: int) -> Iterator[None]:
    """Wrapped and in eval mode for the block. Weights are never written, so an interrupt cannot harm them."""
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.autocast(next(model.parameters()).device.type, enabled=False))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(unpaused())
        if not is_wrapped(model):
            undo.callback(detach, model)
            attach(model, n, allow_untested=True)
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            undo.callback(module._buffers.update, dict(module._buffers))  # dynamic RoPE replaces its buffer
            module.training = False
        yield
