"""Run a model without changing it."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import buffers, tensors_in
from ..data.corpus import IGNORED, Batch, Corpus
from ..defaults import FINETUNE
from ..ghost import find_backbones, is_encoder, is_own, transformers_models_in
from ..randomness import keeping_random_state
from .activations import watching


def keep_4_bit_weights_trainable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights as they are scored.

    It does on a CPU with AVX512-BF16, and later gradients are wrong.
    """
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode for the block, free of the caller's autocast and compilation."""
    keep_4_bit_weights_trainable(model)
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(keeping_random_state())
        undo.enter_context(torch.autocast(next(model.parameters()).device.type, enabled=False))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            undo.callback(buffers(module).update, dict(buffers(module)))  # dynamic RoPE replaces its buffer
            module.training = False
        yield


@contextmanager
def largest_activations(model: nn.Module) -> Iterator[list[float]]:
    """Yield a list that fills with the largest magnitude in each output of each layer. Padding is left out."""
    peaks: list[float] = []
    masks: list[Tensor | None] = [None]

    def see_mask(module: nn.Module, args: Any, kwargs: Any) -> None:
        mask = kwargs.get("attention_mask")
        if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):  # an inner model may get it prepared
            masks[0] = mask

    def see(layer: nn.Module, states: Tensor) -> None:
        real = states if masks[0] is None else states[:, -masks[0].shape[1] :][masks[0].to(states.device).bool()]
        peaks.append(real.abs().max().nan_to_num(math.inf, math.inf).item())

    with ExitStack() as hooks:
        for inner in transformers_models_in(model):
            hooks.enter_context(inner.register_forward_pre_hook(see_mask, with_kwargs=True))
        hooks.enter_context(watching([layer.module for layer in find_backbones(model)[0].layers], see))
        yield peaks


def logits_for(model: Any, batch: Batch) -> Tensor:
    device = next(model.parameters()).device
    inputs: dict[str, Any] = {name: tensor.to(device) for name, tensor in batch.items() if name != "labels"}
    if is_own(model):
        return _own_logits(model, inputs["input_ids"])
    inputs |= {} if is_encoder(transformers_models_in(model)[0].config) else {"use_cache": False}
    return model(**inputs).logits[:, -batch["input_ids"].shape[1] :]  # prompt tuning adds rows


def _own_logits(model: nn.Module, ids: Tensor) -> Tensor:
    """Return the logits of a model of one's own, or NaN if it gives none for each token.

    Models in the style of nanoGPT do so only if they are given targets.
    """
    output = model(ids, **{"targets": ids} if "targets" in inspect.signature(model.forward).parameters else {})
    found = (x for x in tensors_in(output) if x.ndim == 3 and x.shape[:2] == ids.shape and x.shape[2] > ids.max())
    return next(found, torch.full((), math.nan).expand(*ids.shape, int(ids.max()) + 1))


@torch.no_grad()
def perplexity(model: Any, batches: Iterable[Batch]) -> float:
    """Return the perplexity of a model, which should be in eval mode."""
    return perplexity_of(partial(logits_for, model), batches)


@dataclass(frozen=True)
class Scores:
    perplexity: float
    largest_activation: float

    @classmethod
    def of(cls, model: nn.Module, batches: Iterable[Batch]) -> "Scores":
        """Score a model, which should be in eval mode."""
        with largest_activations(model) as peaks:
            return cls(perplexity(model, batches), max(peaks))


def perplexity_of(run: Callable[[Batch], Tensor], batches: Iterable[Batch]) -> float:
    total, count = 0.0, 0
    for batch in batches:
        for logits, labels in zip(run(batch), batch["labels"], strict=True):
            total += F.cross_entropy(logits[:-1].float(), labels[1:].to(logits.device), reduction="sum").item()
            count += int((labels[1:] != IGNORED).sum())
    return torch.tensor(total / count, dtype=torch.float64).exp().item()  # overflows to inf, and does not raise


def scores_of(model: nn.Module, corpus: Corpus) -> Scores:
    with evaluating(model):
        return Scores.of(model, corpus.batches_to_score(FINETUNE.batch_size))
