"""`attention`: how much of its attention each token gives the ghost, which is where a head chooses to stay quiet."""

import logging
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import defaults
from ...data.ids import Ids
from ...errors import InputError, require_text
from ...ghost import Asked, context_of, ghost_count, inner_model, is_own, scratch_copy, transformers_models_in, unpaused
from ...models.blocks import ghost_columns, observing
from ...models.evaluation import evaluating
from ...models.loading import LoadOptions
from ...output import figures
from ...output.notebook import shown_in_notebooks
from ...output.progress import progress
from ...wrapping.api import ghost_attached, requested_record, wrap
from ...wrapping.own_models import own_record
from ...wrapping.record import Record
from ...wrapping.token_export import without_ghosts
from ..outliers.measuring import name_of
from ..outliers.tokens import Vocabulary
from .report import figure_of, tables

log = logging.getLogger(__name__)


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
    """Measure how much of its attention each token gives the ghost, in each head.

    A stock model gets the ghost for this call. A model in memory is left as it was. The last four arguments say how to
    load a name.

    Args:
        model: A model in memory, your own too, or a hub name or a folder.
        prompt: A text, or one row of ids.
        tokenizer: The tokenizer of a model in memory, unless `prompt` is ids.
        plot: A PNG, SVG or PDF file to draw the figure in.
        n: The n of softmax_n, as in `wrap`. The default is what was saved, or 1.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        dtype: The type to load the weights in: "auto", "float32", "bfloat16" or "float16".
        device: The device to run on, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

    Returns:
        A dictionary with `name`, `n`, `tokens` and `layers`. Each layer has a `name`, and under `ghost` a share for
        each head and token. A notebook shows it as tables and a figure.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> ghostprefix.attention("tuned", "Where do heads stay quiet?", plot="attention.png")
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
        figures.save(figure_of(result), Path(plot))
    return shown_in_notebooks(result, tables, figure_of)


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
