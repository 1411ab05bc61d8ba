"""`attention`: how much of its attention each token gives the ghost, which is where a head chooses to stay quiet."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import defaults
from ...data.ids import Ids
from ...errors import InputError, require_text
from ...ghost import (
    Asked,
    Inputs,
    borrowed,
    call,
    context_of,
    copy_of,
    ghost_count,
    inner_model,
    is_own,
    transformers_models_in,
    unpaused,
)
from ...models.evaluation import evaluating
from ...models.loading import LoadOptions
from ...models.observing import by_head, ghost_columns, observing, rows_in
from ...output import figures
from ...output.notebook import shown_in_notebooks
from ...output.progress import progress
from ...randomness import keeping_random_state
from ...wrapping.api import ghost_attached, requested_record, wrap
from ...wrapping.own_models import own_record
from ...wrapping.record import Record
from ...wrapping.state import record_of
from ...wrapping.token_export import without_ghosts
from ..outliers.measuring import name_of
from ..outliers.tokens import Vocabulary
from ..refit import can_be_refitted, refit_for_a_command
from .report import figure_of, tables

log = logging.getLogger(__name__)


@keeping_random_state()
def attention(
    model: nn.Module | str | PathLike[str],
    prompt: str | Tensor | None = None,
    *,
    inputs: Inputs | None = None,
    tokenizer: Any = None,
    plot: str | PathLike[str] | None = None,
    n: Asked = None,
    refit: bool = True,
    allow_untested: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Measure how much of its attention each token gives the ghost, in each head.

    A stock model is refitted for this call. A model in memory is left as it was. The last four arguments say how to
    load a name.

    Args:
        model: A model in memory, your own too, or a hub name or a folder.
        prompt: A text, or one row of ids.
        inputs: In place of a prompt, the arguments to call any model in memory with, such as images. A tuple or a dict.
            Tokens are then known by their positions, and the shares are means over the rows.
        tokenizer: The tokenizer of a model in memory. It is needed for a text, and to refit a stock model.
        plot: A PNG, SVG or PDF file to draw the figure in.
        n: The n of softmax_n, as in `wrap`. The default is what was saved, or 1.
        refit: Refit a stock model that gets the ghost. False only wraps it, which is Miller's plain test.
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
    if (prompt is None) == (inputs is None) or (inputs is not None and not isinstance(model, nn.Module)):
        raise InputError("give a prompt, or else a model in memory and its `inputs`.")
    if isinstance(model, nn.Module):
        loading.require_unused("attention")
        if not callable(tokenizer) and isinstance(prompt, str):
            raise InputError(f"a model in memory needs its tokenizer, not {tokenizer!r}. Or give a tensor of ids.")
        loaded, name, had_ghost = model, name_of(inner_model(model)), bool(ghost_count(model) or record_of(model))
    else:
        source = loading.open(model)
        name, had_ghost, tokenizer = source.name, bool(source.saved_n), tokenizer or source.tokenizer()
        loaded = loading.model(source, n=loading.ghosts(source), default_dtype=loading.fast_dtype)
    refits = refit and not had_ghost and can_be_refitted(loaded)
    if refits and not callable(tokenizer):
        raise InputError("a stock model is refitted first, which needs its `tokenizer`. Or pass refit=False.")
    if not had_ghost and not refits:
        log.info("%s was not trained with the ghost, and gets it as it is.", name)
    ids = [] if prompt is None else _encoded(prompt, tokenizer, loaded)
    inputs = torch.tensor([ids], device=next(loaded.parameters()).device) if inputs is None else inputs
    with unpaused(), _with_the_ghost(loaded, n, inputs) as (loaded, record):
        if refits:
            refit_for_a_command(loaded, tokenizer)
        layers = _shares(loaded, inputs, len(ids))
    positions = range(max((len(layer["ghost"][0]) for layer in layers), default=0))
    tokens = [*map(Vocabulary(tokenizer).text, ids)] or [*map(str, positions)]
    result = {"name": name, "n": record.to_dict()["n"], "tokens": tokens, "layers": layers}
    if plot is not None:
        figures.save(figure_of(result), Path(plot))
    return shown_in_notebooks(result, tables, figure_of)


@contextmanager
def _with_the_ghost(model: nn.Module, n: Asked, inputs: Inputs) -> Iterator[tuple[nn.Module, Record]]:
    if is_own(model):
        with borrowed(model := inner_model(model)):
            yield wrap(model, n=n, inputs=inputs), own_record(model) or Record(ghost_count(model))
        return
    record = requested_record(model, n)
    with nullcontext() if record.needs_hooks and ghost_count(model) and n is None else ghost_attached(model, record):
        yield model, record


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


def _shares(model: nn.Module, inputs: Inputs, length: int) -> list[dict[str, Any]]:
    """Return each attention's shares for its last `length` queries, or with 0 for all but the ghost's own."""
    slots, rows = ghost_columns(model), rows_in(model, inputs)
    found: list[dict[str, Any]] = []

    def keep(name: str, scores: Tensor, weights: Tensor) -> None:
        if name in slots:
            real = by_head(weights, rows)[:, :, -length if length or is_own(model) else slots[name] :]
            found.append({"name": name, "ghost": real[..., : slots[name]].float().sum(-1).mean(0).tolist()})  # [H, T]

    example = partial(call, model, copy_of(inputs, model))
    with progress("reading the prompt"), evaluating(model), torch.no_grad(), observing(model, keep, example):
        call(model, copy_of(inputs, model))
    return found
