"""`attention`: how much of its attention each token gives the ghost, which is where a head chooses to stay quiet."""

import logging
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import defaults
from ..errors import InputError
from ..ghost import Asked, context_of, ghost_count, transformers_models_in, unpaused, zero_tokens_by_name
from ..models.evaluation import evaluating
from ..models.loading import LoadOptions
from ..output import figures
from ..output.progress import progress
from ..reference.swap import explicit_softmax
from ..saved.token_export import without_ghosts
from ..saved.wrapping import ghost_attached, requested_record
from .outliers.tokens import Vocabulary

log = logging.getLogger(__name__)
_LABELLED_TOKENS = 64


def attention(
    model: nn.Module | str | PathLike[str],
    prompt: str,
    *,
    tokenizer: Any = None,
    plot: str | PathLike[str] | None = None,
    n: Asked = None,
    allow_untested: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Return `{"name", "n", "tokens", "layers"}`. Each layer has a `name`, and its `ghost` shares by head and token.

    A stock model gets the ghost for this call. A model in memory needs its `tokenizer`, and is left as it was.
    `plot` names a PNG, SVG or PDF file to draw.
    """
    loading = LoadOptions.among({**locals(), "ghost": True})
    if plot is not None:
        figures.require_figure_path(Path(plot))
    if isinstance(model, nn.Module):
        loading.require_unused("attention")
        if not callable(tokenizer):
            raise InputError(f"a model in memory needs its tokenizer, not {tokenizer!r}.")
        name, had_ghost = transformers_models_in(model)[0].config.name_or_path, bool(ghost_count(model))
        loaded = model
    else:
        source = loading.open(model)
        name, had_ghost, tokenizer = source.name, bool(source.saved_n), tokenizer or source.tokenizer()
        loaded = loading.model(source, n=loading.ghosts(source), default_dtype=loading.fast_dtype)
    if not had_ghost:
        log.info("%s was not trained with the ghost, and gets it as it is.", name)
    ids = _encoded(prompt, tokenizer, loaded)
    record = requested_record(loaded, n)
    has_ghost = record.needs_hooks and ghost_count(loaded) and n is None
    with unpaused(), nullcontext() if has_ghost else ghost_attached(loaded, record):
        layers = _shares(loaded, ids)
    tokens = [*map(Vocabulary(tokenizer).text, ids)]
    result = {"name": name, "n": record.to_dict()["n"], "tokens": tokens, "layers": layers}
    if plot is not None:
        _draw(result, Path(plot))
    return result


def _encoded(prompt: str, tokenizer: Any, model: nn.Module) -> list[int]:
    ids = without_ghosts(tokenizer, tokenizer(prompt)["input_ids"])
    context = context_of(transformers_models_in(model)[0].config)
    if not ids or not prompt:
        raise InputError("the prompt is empty.")
    if len(ids) > (context or len(ids)):
        raise InputError(f"the prompt has {len(ids)} tokens, and the model's context is {context}.")
    return ids


def _shares(model: nn.Module, ids: list[int]) -> list[dict[str, Any]]:
    slots = zero_tokens_by_name(model)
    found: list[dict[str, Any]] = []

    def keep(name: str, scores: Tensor, weights: Tensor) -> None:
        if name in slots:
            by_head = weights.flatten(0, -3)[:, -len(ids) :, : slots[name]].float().sum(-1)  # [H, T]
            found.append({"name": name, "ghost": by_head.tolist()})

    with progress("reading the prompt"), evaluating(model), torch.no_grad(), explicit_softmax(model, 0, keep):
        model(input_ids=torch.tensor([ids], device=next(model.parameters()).device))
    return found


def _draw(result: dict[str, Any], path: Path) -> None:
    layers, tokens = [torch.tensor(layer["ghost"]) for layer in result["layers"]], result["tokens"]
    by_head = nn.utils.rnn.pad_sequence([shares.mean(1) for shares in layers], True, torch.nan)
    figure = figures.new_figure(11, 5.5)
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[5, 2])
    style = {"vmin": 0, "vmax": 1, "cmap": "Blues", "aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    left.imshow(torch.stack([shares.mean(0) for shares in layers]), **style)
    figure.colorbar(right.imshow(by_head, **style), label="share of attention on the ghost")
    figures.tidy(left, "By token, over all heads", "")
    figures.tidy(right, "By head, over all tokens", "head")
    if len(tokens) <= _LABELLED_TOKENS:
        left.set_xticks(range(len(tokens)), [figures.label(token) for token in tokens], rotation=90)
    left.set_ylabel("layer")
    left.locator_params(axis="y", integer=True)
    for axes in (left, right):
        axes.grid(False)
    figures.save(figure, path)
