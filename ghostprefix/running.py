"""Run and score a model without changing it, and look at or replace the hidden states inside it."""

import gc
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .data.corpus import IGNORED, Batch, Corpus
from .ghost import find_backbones, is_decoder, is_encoder, is_own, transformers_models_in
from .internals import Tensors, tensors_in
from .options import Json
from .randomness import keeping_random_state

WITHOUT_FLOAT64 = ("mps",)
is_evaluating = ContextVar("is_evaluating", default=False)  # the passes are then ours, and not the user's


@contextmanager
def watching(
    modules: Iterable[nn.Module], see: Callable[[Any, Tensor], Any], *, inputs: bool = False, first: bool = False
) -> Iterator[None]:
    """Call `see(module, states)` with each output, or each input. A tensor that it returns takes their place.

    With `first` it runs before the module's other hooks, and so an attention's input has no ghost yet.
    """

    def see_input(module: nn.Module, args: Any, kwargs: Any) -> Any:
        new = see(module, args[0] if args else kwargs["hidden_states"])
        if new is None:
            return None
        return ((new, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": new})

    def see_output(module: nn.Module, args: Any, output: Any) -> Any:
        states = first_states(output)
        if states is None:
            return None
        new = see(module, states)
        return new if new is None or isinstance(output, Tensor) else (new, *output[1:])

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_pre_hook(see_input, with_kwargs=True, prepend=first)
                if inputs
                else module.register_forward_hook(see_output, prepend=first)
            )
        yield


@contextmanager
def capturing(
    modules: Iterable[nn.Module], keep: Callable[[Tensor], Tensor] = lambda states: states, **where: bool
) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Yield a dictionary that fills with `keep(states)` for each call, by module, in order of running."""
    kept: dict[nn.Module, list[Tensor]] = {}
    with watching(modules, lambda module, states: kept.setdefault(module, []).append(keep(states)), **where):
        yield kept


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
        undo.callback(is_evaluating.reset, is_evaluating.set(True))
        undo.enter_context(torch.autocast(next(model.parameters()).device.type, enabled=False))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            undo.callback(module._buffers.update, dict(module._buffers))  # dynamic RoPE replaces its buffer
            module.training = False
        yield


@contextmanager
def largest_activations(model: nn.Module) -> Iterator[list[float]]:
    """Yield a list that fills with the largest magnitude in each output of each layer. Padding is left out.

    BERT normalises its stream inside each layer, so in an encoder the inputs of the norms count too.
    """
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
        layers = [layer.module for layer in find_backbones(model)[0].layers]
        norms = (
            [] if is_decoder(model) else [x for layer in layers for x in layer.modules() if isinstance(x, nn.LayerNorm)]
        )
        hooks.enter_context(watching(layers, see))
        hooks.enter_context(watching(norms, see, inputs=True))
        yield peaks


def last_states(model: Any, inputs: Tensors) -> Tensor:
    """Run a transformers model without its head and without a cache, and return its last hidden states."""
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return model.base_model(**inputs, **{"use_cache": False} if is_decoder(model) else {})[0]


def logits_for(model: Any, batch: Batch) -> Tensor:
    device = next(model.parameters()).device
    inputs: Json = {name: tensor.to(device) for name, tensor in batch.items() if name != "labels"}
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
        return Scores.of(model, corpus.batches_to_score(4))


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


@contextmanager
def where_float64_is(model: nn.Module) -> Iterator[None]:
    """Move a model to the CPU for the block if its device has no float64, as Apple's MPS has none."""
    own = next(model.parameters()).device

    def move_to(device: torch.device) -> None:
        gc.collect()  # a trial's tape may still hold views of the weights, and then torch may refuse to swap them
        model.to(device)

    with ExitStack() as undo:
        if float64_device(own) != own:
            undo.callback(move_to, own)
            move_to(float64_device(own))
        yield


def first_states(nested: Any) -> Tensor | None:
    """Return the hidden states among a module's arguments or outputs."""
    items = nested.values() if isinstance(nested, Mapping) else nested if isinstance(nested, tuple | list) else [nested]
    for item in items:
        found = first_states(item) if isinstance(item, tuple | list | Mapping) else item
        if isinstance(found, Tensor) and found.is_floating_point() and found.ndim > 1:
            return found
    return None


def linears_in(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, nn.Linear | Conv1D)]
