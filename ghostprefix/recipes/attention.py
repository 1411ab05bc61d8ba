"""`attention`: how much of its attention each token gives the ghost, which is where a head chooses to stay quiet."""

import logging
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import defaults
from ..data.ids import Ids
from ..errors import InputError, require_text
from ..ghost import Asked, context_of, ghost_count, inner_model, is_own, scratch_copy, transformers_models_in, unpaused
from ..models.blocks import ghost_columns, observing
from ..models.evaluation import evaluating
from ..models.loading import LoadOptions
from ..output import figures
from ..output.progress import progress
from ..saved.own_models import own_record
from ..saved.record import Record
from ..saved.token_export import without_ghosts
from ..saved.wrapping import ghost_attached, requested_record, wrap
from .outliers.measuring import name_of
from .outliers.tokens import Vocabulary

log = logging.getLogger(__name__)
_LABELLED_TOKENS = 64


def attention(
    model: nn.Module | str | PathLike[str],
    prompt: str | Tensor,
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

    A stock model gets the ghost for this call. A model in memory, your own too, is left as it was. It needs its
    `tokenizer`, unless `prompt` is one row of ids.
    `plot` names a PNG, SVG or PDF file to draw.
    """
    loading = LoadOptions.among({**locals(), "ghost": True})
    if plot is not None:
        figures.require_figure_path(Path(plot))
    if isinstance(model, nn.Module):
        loading.require_unused("attention")
        if not callable(tokenizer) and not isinstance(prompt, Tensor):
            raise InputError(f"a model in memory needs its tokenizer, not {tokenizer!r}. Or give a tensor of ids.")
        loaded, name, had_ghost = model, name_of(inner_model(model)), bool(ghost_count(model))
    else:
        source = loading.open(model)
        name, had_ghost, tokenizer = source.name, bool(source.saved_n), tokenizer or source.tokenizer()
        loaded = loading.model(source, n=loading.ghosts(source), default_dtype=loading.fast_dtype)
    if not had_ghost:
        log.info("%s was not trained with the ghost, and gets it as it is.", name)
    ids = _encoded(prompt, tokenizer, loaded)
    if is_own(loaded):
        loaded = wrap(scratch_copy(inner_model(loaded)), n=n, inputs=_row(ids, loaded))
    record = (own_record(loaded) or Record()) if is_own(loaded) else requested_record(loaded, n)
    has_ghost = is_own(loaded) or (record.needs_hooks and ghost_count(loaded) and n is None)
    with unpaused(), nullcontext() if has_ghost else ghost_attached(loaded, record):
        layers = _shares(loaded, ids)
    tokens = [*map(Vocabulary(tokenizer).text, ids)]
    result = {"name": name, "n": record.to_dict()["n"], "tokens": tokens, "layers": layers}
    if plot is not None:
        _draw(result, Path(plot))
    return result


def _encoded(prompt: str | Tensor, tokenizer: Any, model: nn.Module) -> list[int]:
    config = next((inner.config for inner in transformers_models_in(model)), None)
    context = config and context_of(config)
    if isinstance(prompt, Tensor):
        if len(given := Ids(prompt, context)) > 1:
            raise InputError(f"the prompt is one row of ids, and this has {len(given)}.")
        if config:
            given.require_vocabulary(config.get_text_config().vocab_size)
        return given.rows[0].tolist()
    require_text(prompt, "the prompt")
    ids = without_ghosts(tokenizer, tokenizer(prompt)["input_ids"])
    if not ids or not prompt:
        raise InputError("the prompt is empty.")
    if len(ids) > (context or len(ids)):
        raise InputError(f"the prompt has {len(ids)} tokens, and the model's context is {context}.")
    return ids


def _shares(model: nn.Module, ids: list[int]) -> list[dict[str, Any]]:
    slots = ghost_columns(model)
    found: list[dict[str, Any]] = []

    def keep(name: str, scores: Tensor, weights: Tensor) -> None:
        if name in slots:
            by_head = weights.flatten(0, -3)[:, -len(ids) :, : slots[name]].float().sum(-1)  # [H, T]
            found.append({"name": name, "ghost": by_head.tolist()})

    with progress("reading the prompt"), evaluating(model), torch.no_grad(), observing(model, keep):
        model(_row(ids, model))
    return found


def _row(ids: list[int], model: nn.Module) -> Tensor:
    return torch.tensor([ids], device=next(model.parameters()).device)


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
