"""Run a model over a corpus, and gather the statistics."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ...data.corpus import Batch, Corpus
from ...data.ids import Ids
from ...errors import InputError, UnsupportedModelError
from ...ghost import (
    Backbone,
    Inputs,
    call,
    copy_of,
    find_backbones,
    hooks_in,
    is_encoder,
    is_own,
    transformers_models_in,
)
from ...models.blocks import Named, blocks_of
from ...models.evaluation import evaluating, logits_for, perplexity
from ...models.merging import merging
from ...models.observing import ghost_columns, observing, rows_in
from ...output.files import json_ready
from ...output.progress import progress as shown_progress
from . import attention, quantization
from .activations import BLOCK, FINAL, Activations, kurtosis
from .masking import masked
from .tokens import Vocabulary

Text = Corpus | Ids
_TOKENS_A_BATCH = 2048  # of the quantized passes, which round the weights again for each batch


@torch.no_grad()
def measure(
    model: nn.Module,
    tokenizer: Any,
    corpus: Text,
    *,
    other: Text | None = None,
    blocks: Named = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Measure a model in memory on a corpus. An adapter counts as merged, which is how it would be quantized.

    `other` is more text, to calibrate on. With it come the figures that take four more passes.
    """
    with merging(model) as plain:
        return _measure(plain, tokenizer, corpus, other, _activations(plain, blocks), progress)


@torch.no_grad()
def measure_on_inputs(model: nn.Module, inputs: Inputs, blocks: Named) -> dict[str, Any]:
    """Measure any model on one call. There is no perplexity, and a token is known by its position."""
    activations, example = _activations(model, blocks), partial(call, model, copy_of(inputs, model))
    heads = attention.Attention(ghost_columns(model), may_have_virtual_tokens=False)
    heads.rows, heads.has_ghost_rows = rows_in(model, inputs), not is_own(model)
    with evaluating(model), observing(model, heads, example), activations.watching():
        call(model, copy_of(inputs, model))
    return {"perplexity": None, **_gather(model, activations, heads, Vocabulary(None))}


def _activations(model: nn.Module, blocks: Named) -> Activations:
    return Activations(model, blocks_of(model, blocks), finds_the_stream=blocks is None and is_own(model))


def _measure(
    model: nn.Module, tokenizer: Any, corpus: Text, other: Text | None, activations: Activations, progress: bool
) -> dict[str, Any]:
    config: Any = None if is_own(model) else only_backbone(model).module.config
    blocks = activations.layers
    for text in filter(None, (corpus, other)) if config else ():
        text.require_vocabulary(config.vocab_size)
    slots = ghost_columns(model)
    is_masked = config is not None and is_encoder(config)
    if is_masked and getattr(tokenizer, "mask_token_id", None) is None:
        raise InputError("an encoder is scored on masked tokens, which takes a tokenizer that has a mask token.")
    matrices = quantization.matrices_in(blocks)
    layers = blocks if other else []
    calibration, elsewhere = (quantization.Calibration(matrices, set(slots.values()), layers) for _ in range(2))
    heads = attention.Attention(slots, may_have_virtual_tokens=hasattr(model, "peft_config"))
    total = 3 * len(corpus) + (3 * len(corpus) + len(other) if other else 0)

    def batches(text: Text, size: int) -> Iterator[Batch]:
        for batch in text.batches(size):
            batch = masked(batch, tokenizer) if is_masked else batch
            activations.ids = batch["input_ids"][0]
            heads.length = calibration.length = elsewhere.length = len(activations.ids)
            yield batch
            advance(len(batch["input_ids"]))

    def quantized(mode: Any) -> float:
        with mode if matrices else nullcontext():
            return perplexity(model, batches(corpus, math.ceil(_TOKENS_A_BATCH * len(corpus) / corpus.tokens)))

    with shown_progress("measuring", total, "sequences", shown=progress) as advance, evaluating(model):
        example = partial(logits_for, model, next(corpus.batches(1)))
        with observing(model, heads, example), activations.watching(), calibration:
            scores = {"perplexity": perplexity(model, batches(corpus, 1))}
        scores["perplexity_w8a8"] = quantized(quantization.W8A8(matrices, calibration))
        scores["perplexity_w4"] = quantized(quantization.W4(matrices))
        if other:
            with elsewhere:
                perplexity(model, batches(other, 1))
            scores["perplexity_w8a8_unseen"] = quantized(quantization.W8A8(matrices, elsewhere))
            scores["perplexity_all8"] = quantized(quantization.W8A8(matrices, calibration, layers))
            scores["perplexity_all8_unseen"] = quantized(quantization.W8A8(matrices, elsewhere, layers))
    decoder = [p for layer in blocks for p in layer.module.parameters() if p.ndim > 1]
    scores["quantized_share"] = sum(m.numel() for m in matrices) / sum(p.numel() for p in decoder)
    found = _gather(model, activations, heads, Vocabulary(tokenizer))
    return {"name": found["name"], "n": found["n"], "tokens": corpus.tokens, **scores, **found}


def name_of(model: nn.Module) -> str:
    names = (inner.config.name_or_path for inner in transformers_models_in(model))
    return next(names, None) or type(model).__name__


def only_backbone(model: nn.Module) -> Backbone:
    backbones = find_backbones(model)
    if len(backbones) != 1 or transformers_models_in(model)[0].get_output_embeddings() is None:
        raise UnsupportedModelError(
            f"{type(model).__name__} is not a language model with one stack of attention layers and a head."
        )
    return backbones[0]


def _mean(values: Iterable[float]) -> float:
    return torch.tensor(list(values), dtype=torch.float64).mean().item()


def _mean_of(field: str, tensors: Iterable[dict[str, float]]) -> float:
    """Return a figure's mean over the tensors that have it. A constant one has no kurtosis, and NaN stays NaN."""
    return _mean(each[field] for each in tensors if not math.isnan(each[field]) or not math.isfinite(each["inf_norm"]))


def _overall(tensors: list[dict[str, float]]) -> dict[str, float]:
    summary = {}
    for suffix in ("", "_without_first"):
        summary[f"max_inf_norm{suffix}"] = torch.tensor([t[f"inf_norm{suffix}"] for t in tensors]).max().item()
        summary[f"mean_kurtosis{suffix}"] = _mean_of(f"kurtosis{suffix}", tensors)
    return summary


def _gather(
    model: nn.Module, activations: Activations, heads: attention.Attention, vocabulary: Vocabulary
) -> dict[str, Any]:
    on_first, on_token = zip(*(activations.outliers(layer.name) for layer in activations.layers), strict=True)
    rows: list[dict[str, Any]] = []
    weights: list[float] = []
    for layer in activations.layers:
        tensors = activations.means(layer.name)
        own = (p for name, p in layer.module.named_parameters() if "lora_" not in name)
        plain = (p for p in own if p.ndim > 1 and quantization.is_plain(p))
        excess = [kurtosis(p.float()).item() - 3 for p in plain if p.min() != p.max()]
        weights += excess
        carriers = vocabulary.describe(*activations.outliers(layer.name))
        row = {"name": layer.name, **_overall(list(tensors.values())), "weight_excess_kurtosis": _mean(excess)}
        rows.append({**row, "outliers": carriers, "heads": heads.by_head(layer.name), "tensors": tensors})
    final = activations.means(FINAL)
    blocks = _overall([row["tensors"][BLOCK] for row in rows])
    return {
        "name": name_of(model),
        "n": json_ready(next((hooks.n for hooks in hooks_in(model) if not hooks.is_paused()), 0)),
        **_overall([*(tensor for row in rows for tensor in row["tensors"].values()), *final.values()]),
        "block_inf_norm": blocks["max_inf_norm"],
        "block_kurtosis": blocks["mean_kurtosis"],
        "first_token_norm_ratio": _mean_of("first_token_norm_ratio", (row["tensors"][BLOCK] for row in rows)),
        "weight_excess_kurtosis": _mean(weights),
        **{field: _mean(head for row in rows for head in row["heads"][field]) for field in attention.FIELDS},
        "outliers": vocabulary.describe(sum(on_first), sum(on_token, Counter())),
        "final_norm": next(iter(final.values()), None),
        "layers": rows,
    }
