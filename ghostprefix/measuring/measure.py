"""Run a model over a corpus or on given inputs, and work out the figures that `outliers` reports."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..data.corpus import Batch, Corpus
from ..data.masking import masked, with_separator
from ..errors import InputError, UnsupportedModelError
from ..ghost import (
    Backbone,
    Inputs,
    Layer,
    find_backbones,
    hooks_in,
    is_encoder,
    is_own,
    transformers_models_in,
    zero_tokens_by_name,
)
from ..internals import unobserved
from ..loading.merging import merging
from ..options import Json
from ..output.files import json_ready
from ..output.progress import progress
from ..running import evaluating, last_states, perplexity, watching
from . import rounding, sinks
from .blocks import HANDED_ON, NO_STATES, OWN, Named, blocks_of, streams_of
from .gatherer import STATES, Gatherer
from .heads import observe, observing
from .sequences import Sequences, by_sequence
from .sinks import Sinks
from .tokens import Vocabulary

BLOCK = "block"
DEVIATIONS = 6
SINK_TOKENS, SINK_THRESHOLD = 64, 0.3
_FIELDS = ("inf_norm", "kurtosis", "inf_norm_without_first", "kurtosis_without_first", "first_token_norm_ratio")
_HEAD_FIELDS = ("first_token_attention", "ghost_attention", "sink_rate")
_HEADS = -1  # in place of a block's number, for the figures of an attention
_TOKENS_A_BATCH = 2048  # of the quantized passes, which round the weights again for each batch


@torch.no_grad()
def measure(
    model: nn.Module,
    tokenizer: Any,
    corpus: Corpus,
    *,
    other: Corpus | None = None,
    blocks: Named = None,
    shows_progress: bool = False,
) -> Json:
    """Measure a model in memory on a corpus. An adapter counts as merged, which is how it would be quantized.

    `other` is more text, to calibrate on. With it come the figures that take four more passes.
    """
    config: Any = None if is_own(model) else only_backbone(model).module.config
    for text in filter(None, (corpus, other)) if config else ():
        text.require_vocabulary(config.vocab_size)
    is_masked = config is not None and is_encoder(config)
    predicts = config is None or transformers_models_in(model)[0].get_output_embeddings() is not None
    if is_masked and predicts and getattr(tokenizer, "mask_token_id", None) is None:
        raise InputError("an encoder is scored on masked tokens, which takes a tokenizer that has a mask token.")

    def score(text: Corpus, size: int = 1) -> float | None:
        if predicts:
            return perplexity(plain, batches(text, size))
        for batch in batches(text, size):
            last_states(transformers_models_in(plain)[0], {"input_ids": batch["input_ids"]})
        return None

    def batches(text: Corpus, size: int) -> Iterator[Batch]:
        for batch in text.batches(size):
            if is_masked:
                batch = (masked if predicts else with_separator)(batch, tokenizer)
            gatherer.ids = batch["input_ids"][0]
            ranges.length = other_ranges.length = len(gatherer.ids)
            yield batch
            advance(len(batch["input_ids"]))

    total = len(corpus) if not predicts else 6 * len(corpus) + len(other) if other else 3 * len(corpus)
    with (
        merging(model) as plain,
        evaluating(plain),
        progress("measuring", total, "sequences", shown=shows_progress) as advance,
    ):
        gatherer = DetailedGatherer(plain, blocks)
        matrices, layers = rounding.matrices_in(gatherer.blocks), gatherer.blocks if other else []
        ghost_rows = {1} if is_own(plain) else set(zero_tokens_by_name(plain).values())
        ranges, other_ranges = (rounding.Calibration(matrices, ghost_rows, layers) for _ in range(2))
        example = next(corpus.batches(1))["input_ids"].to(next(plain.parameters()).device)
        with observing(plain, gatherer.see_heads, example), gatherer.watching(), ranges:
            scores: Json = {"tokens": corpus.tokens, "perplexity": score(corpus)}
        if not predicts:
            return scores | _summary(gatherer, Vocabulary(tokenizer))
        modes = {"w8a8": rounding.W8A8(matrices, ranges), "w4": rounding.W4(matrices)}
        if other:
            with other_ranges:
                score(other)
            modes["w8a8_unseen"] = rounding.W8A8(matrices, other_ranges)
            modes["all8"] = rounding.W8A8(matrices, ranges, layers)
            modes["all8_unseen"] = rounding.W8A8(matrices, other_ranges, layers)
        for name, mode in modes.items():
            with mode if matrices else nullcontext():
                scores[f"perplexity_{name}"] = score(corpus, math.ceil(_TOKENS_A_BATCH * len(corpus) / corpus.tokens))
        weights = [p for layer in gatherer.blocks for p in layer.module.parameters() if p.ndim > 1]
        scores["quantized_share"] = sum(map(Tensor.numel, matrices)) / sum(map(Tensor.numel, weights))
        return scores | _summary(gatherer, Vocabulary(tokenizer))


@torch.no_grad()
def measure_on_inputs(model: nn.Module, inputs: Inputs, blocks: Named) -> Json:
    """Measure any model on one call. There is no perplexity, and a token is known by its position."""
    gatherer = DetailedGatherer(model, blocks)
    observe(model, inputs, gatherer.see_heads, during=gatherer.watching())
    result: Json = {"perplexity": None, **_summary(gatherer, Vocabulary(None))}
    for layer, row in zip(gatherer.blocks, result["layers"], strict=True):
        for each in _within(layer, gatherer.sinks)[:1]:
            if grid := sinks.grid_of(model, inputs, len(each.in_the_first)):
                row["attention_by_patch"] = sinks.as_a_grid(each.in_the_first, grid).tolist()
    return result


class DetailedGatherer(Gatherer):
    """Also gathers the figures of each block's parts and heads, and which tokens have outliers.

    It takes rows without padding. Set `ids` before each row of text.
    """

    def __init__(self, model: nn.Module, blocks: Named) -> None:
        super().__init__(model, blocks_of(model, blocks), finds_the_stream=blocks is None and is_own(model))
        self.ids: Any = None
        self.sinks: dict[str, Sinks] = defaultdict(Sinks)  # by attention
        # Outlying values by token, or else by position. None is the first position.
        self.outliers: dict[tuple[int, str], Counter[int | None]] = defaultdict(Counter)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Listen to the blocks, and to the tensors that Qualcomm's "Quantizable Transformers" code watches."""
        decoder = self.model.get_submodule(".".join(self.blocks[0].name.split(".")[:-2]))
        final_norm = [item for item in decoder.named_children() if "Norm" in type(item[1]).__name__][-1:]
        groups = [*map(_parts_to_watch, self.blocks), dict(final_norm)]
        places = {module: (index, name) for index, parts in enumerate(groups) for name, module in parts.items()}
        with watching(places, lambda module, states: self.see(*places[module], states)), self.tapping():
            yield

    @unobserved()  # or the simulated rounding would take these sums for the layer's
    def see(self, block: int, kind: str, states: Tensor) -> None:
        if self.ids is not None:
            states = states.flatten(0, -2)[None, -len(self.ids) :]  # virtual tokens come first
        states = (states[None] if states.ndim == 2 else states.flatten(1, -2)).float()
        is_lone = states.shape[1] == 1
        for rows, suffix in ((states, ""), (states if is_lone else states[:, 1:], "_without_first")):
            found = by_sequence(rows, Sequences.of_whole_rows(rows))
            if is_lone:
                del found["norm_spread"]
            self.add(block, kind, {name + suffix: values[: len(rows)] for name, values in found.items()})
        tokens = [None, *(range(1, states.shape[1]) if self.ids is None else self.ids[1:].tolist())]
        for row in states if kind in (OWN, HANDED_ON) else ():
            counts = ((row - row.mean()).abs() > DEVIATIONS * row.std(correction=0)).sum(-1)
            for token, count in zip(tokens, counts.tolist(), strict=True):
                self.outliers[block, kind][token] += count

    def see_heads(self, name: str, on_ghost: Tensor, on_tokens: Tensor) -> None:
        start = 0 if self.ids is None or not self.is_transformers else -len(self.ids)  # after any virtual tokens
        are_ids = self.ids is not None and on_tokens[..., start:].shape[::3] == (1, len(self.ids))
        self.sinks[name].see(on_tokens[..., start:, start:], self.ids if are_ids else None)
        on_ghost, on_first = on_ghost[..., start:], on_tokens[..., start:, start]
        is_sink = on_first[..., :SINK_TOKENS].mean(-1) > SINK_THRESHOLD
        by_head = on_first.mean(-1).T, on_ghost.mean(-1).T, is_sink.float().T
        self.add(_HEADS, name, dict(zip(_HEAD_FIELDS, by_head, strict=True)))


def _parts_to_watch(layer: Layer) -> dict[str, nn.Module]:
    parts = {
        name: module
        for name, module in layer.module.named_modules()
        if name in ("fc2", "output.dense")  # the MLP's output in OPT and in BERT
        or (name.isidentifier() and re.search("Norm|MLP|Mo[eE]|FeedForward|FFN", type(module).__name__))
    }
    return layer.attentions | parts


def _summary(gatherer: DetailedGatherer, vocabulary: Vocabulary) -> Json:
    means, rows, weights = gatherer.means(), list[Json](), []
    streams, outliers = streams_of(gatherer.blocks, means), Counter[int | None]()

    def tensors_of(index: int) -> Json:
        parts = {kind: kind for block, kind in means if block == index and kind not in (OWN, HANDED_ON)}
        kinds = {BLOCK: streams[index]} | parts if index in streams else parts
        return {name: {field: means[index, kind][field] for field in _FIELDS} for name, kind in kinds.items()}

    for index, layer in enumerate(gatherer.blocks):
        stream = gatherer.reasons.get((index, STATES)) or streams.get(index, NO_STATES)
        if stream not in (OWN, HANDED_ON):
            raise UnsupportedModelError(f"{layer.name} cannot be measured: {stream}")
        heads = _within(layer, {name: figures for (block, name), figures in means.items() if block == _HEADS})
        tensors, excess = tensors_of(index), _excess_kurtosis_of_weights(layer.module)
        weights += excess
        outliers += gatherer.outliers[index, stream]
        rows.append(
            {
                "name": layer.name,
                **_overall([*tensors.values()]),
                "weight_excess_kurtosis": _mean(excess),
                "outliers": vocabulary.describe(gatherer.outliers[index, stream]),
                **sinks.described(_within(layer, gatherer.sinks), vocabulary),
                "heads": {field: [head for each in heads for head in each[field]] for field in _HEAD_FIELDS},
                "tensors": tensors,
            }
        )
    final, blocks = [*tensors_of(len(rows)).values()], [row["tensors"][BLOCK] for row in rows]
    return {
        "name": name_of(gatherer.model),
        "n": json_ready(next((hooks.n for hooks in hooks_in(gatherer.model) if not hooks.is_paused()), 0)),
        **_overall([tensor for row in rows for tensor in row["tensors"].values()] + final),
        "block_inf_norm": _overall(blocks)["max_inf_norm"],
        "block_kurtosis": _mean_of("kurtosis", blocks),
        "first_token_norm_ratio": _mean_of("first_token_norm_ratio", blocks),
        "weight_excess_kurtosis": _mean(weights),
        **{field: _mean(head for row in rows for head in row["heads"][field]) for field in _HEAD_FIELDS},
        **sinks.described([each for x in gatherer.blocks for each in _within(x, gatherer.sinks)], vocabulary),
        "outliers": vocabulary.describe(outliers),
        "final_norm": next(iter(final), None),
        "layers": rows,
    }


def _within(layer: Layer, by_name: dict[str, Any]) -> list[Any]:
    return [each for name, each in by_name.items() if f"{name}.".startswith(f"{layer.name}.")]


def _excess_kurtosis_of_weights(block: nn.Module) -> list[float]:
    own = (weight for name, weight in block.named_parameters() if "lora_" not in name and rounding.is_plain(weight))
    centred = (weight.float() - weight.float().mean() for weight in own if weight.ndim > 1)
    return [(x.pow(4).mean() / x.square().mean().square()).item() - 3 for x in centred if x.min() != x.max()]


def name_of(model: nn.Module) -> str:
    names = (inner.config.name_or_path for inner in transformers_models_in(model))
    return next(names, None) or type(model).__name__


def only_backbone(model: nn.Module) -> Backbone:
    backbones = find_backbones(model)
    inner = transformers_models_in(model)[0]
    is_a_text_encoder = is_encoder(inner.config) and inner.main_input_name == "input_ids"
    if len(backbones) != 1 or (inner.get_output_embeddings() is None and not is_a_text_encoder):
        raise UnsupportedModelError(
            f"{type(model).__name__} is not a language model with one stack of attention layers and a head."
        )
    return backbones[0]


def _mean(values: Iterable[float]) -> float:
    return torch.tensor(list(values), dtype=torch.float64).mean().item()


def _mean_of(field: str, tensors: Iterable[Json]) -> float:
    """Return a figure's mean over the tensors that have it. A constant one has no kurtosis, and NaN stays NaN."""
    return _mean(each[field] for each in tensors if not math.isnan(each[field]) or not math.isfinite(each["inf_norm"]))


def _overall(tensors: list[Json]) -> Json:
    summary = {}
    for suffix in ("", "_without_first"):
        summary[f"max_inf_norm{suffix}"] = torch.tensor([t[f"inf_norm{suffix}"] for t in tensors]).max().item()
        summary[f"mean_kurtosis{suffix}"] = _mean_of(f"kurtosis{suffix}", tensors)
    return summary
