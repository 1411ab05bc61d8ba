"""`attention`: how much of its attention each token gives the ghost, which is where a head chooses to stay quiet."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from ..api import wrap
from ..data.corpus import Ids
from ..errors import InputError, require_text
from ..ghost import (
    Inputs,
    borrowed,
    context_of,
    ghost_count,
    inner_model,
    is_decoder,
    is_own,
    transformers_models_in,
    unpaused,
)
from ..loading.loader import Loader, require_no_loading
from ..options import Asked, Attention, Json, takes
from ..output import figures
from ..output.figures import shown_in_notebooks
from ..output.progress import progress
from ..output.text import table
from ..randomness import keeping_random_state
from ..refitting.refit import refit_for_a_command
from ..saving.exports import without_ghosts
from ..saving.installing import ghost_attached, requested_record
from ..saving.own_models import own_record
from ..saving.record import Record
from ..saving.state import record_of
from .gatherer import Gatherer
from .heads import observe
from .measure import name_of
from .sinks import as_a_grid, grid_of
from .tokens import Vocabulary

log = logging.getLogger(__name__)


_BANDS = 6
_LABELLED_TOKENS = 64


@takes(Attention)
@keeping_random_state()
def attention(options: Attention) -> Json:
    """Measure how much of its attention each token gives the ghost, in each head.

    A stock model is refitted for this call. A model in memory is left as it was.

    Returns:
        A dictionary with `name`, `n`, `tokens` and `layers`. Each layer has a `name`, and under `ghost` a share for
        each head and token. An image also has `grid`, the rows and columns of its patches, which are its last tokens.
        A notebook shows it as tables and a figure.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> ghostprefix.attention("tuned", "Where do heads stay quiet?", plot="attention.png")
    """
    model, prompt, inputs, tokenizer = options.model, options.prompt, options.inputs, options.tokenizer
    figures.require_figure_path(options.plot)
    if (prompt is None) == (inputs is None) or (inputs is not None and not isinstance(model, nn.Module)):
        raise InputError("give a prompt, or else a model in memory and its `inputs`.")
    if isinstance(model, nn.Module):
        require_no_loading(options, "attention")
        if not callable(tokenizer) and isinstance(prompt, str):
            raise InputError(f"a model in memory needs its tokenizer, not {tokenizer!r}. Or give a tensor of ids.")
        name, had_ghost = name_of(inner_model(model)), bool(ghost_count(model) or record_of(model))
    else:
        loading = Loader.of(options, ghost=True)
        source = loading.open(model)
        name, had_ghost, tokenizer = source.name, bool(source.saved_n), tokenizer or source.tokenizer()
        model = loading.model(source, n=loading.ghosts(source), default_dtype=loading.fast_dtype)
    refits = options.refit and not had_ghost and (is_decoder(model) or (callable(tokenizer) and not is_own(model)))
    if refits and not callable(tokenizer):
        raise InputError("a stock model is refitted first, which needs its `tokenizer`. Or pass refit=False.")
    if not had_ghost and not refits:
        log.info("%s was not trained with the ghost, and gets it as it is.", name)
    ids = [] if prompt is None else _encoded(prompt, tokenizer, model)
    inputs = torch.tensor([ids], device=next(model.parameters()).device) if inputs is None else inputs
    with unpaused(), _with_the_ghost(model, options.n, inputs) as (model, record):
        if refits:
            refit_for_a_command(model, tokenizer)
        layers = _shares(model, inputs, len(ids))
    positions = range(max((len(layer["ghost"][0]) for layer in layers), default=0))
    tokens = [*map(Vocabulary(tokenizer).text, ids)] or [*map(str, positions)]
    result = {"name": name, "n": record.to_dict()["n"], "tokens": tokens, "layers": layers}
    if grid := grid_of(model, inputs, len(tokens)):
        result["grid"] = grid
    if options.plot:
        figures.save(figure_of(result), options.plot)
    return shown_in_notebooks(result, tables, figure_of)


@contextmanager
def _with_the_ghost(model: nn.Module, n: Asked, inputs: Inputs) -> Iterator[tuple[nn.Module, Record]]:
    if is_own(model):
        model = inner_model(model)
        with borrowed(model):
            yield wrap(model, n=n, inputs=inputs), own_record(model) or Record(ghost_count(model))
        return
    record = requested_record(model, n)
    with nullcontext() if record.needs_hooks and ghost_count(model) and n is None else ghost_attached(model, record):
        yield model, record


def _encoded(prompt: str | Tensor, tokenizer: Any, model: nn.Module) -> list[int]:
    if isinstance(prompt, str):
        require_text(prompt, "the prompt")
        ids = without_ghosts(tokenizer, tokenizer(prompt)["input_ids"])
        if not ids or not prompt:
            raise InputError("the prompt is empty.")
        prompt = torch.tensor(ids)
    config = next((inner.config for inner in transformers_models_in(model)), None)
    given = Ids(prompt, config and context_of(config))
    if len(given) > 1:
        raise InputError(f"the prompt is one row of ids, and this has {len(given)}.")
    if config:
        given.require_vocabulary(config.get_text_config().vocab_size)
    return given.ids


def _shares(model: nn.Module, inputs: Inputs, length: int) -> list[Json]:
    """Return the ghost's share in each call of an attention, for the last `length` queries, or with 0 for all."""
    gatherer = Gatherer(model, [])

    def see(name: str, on_ghost: Tensor, on_tokens: Tensor) -> None:
        gatherer.add(len(gatherer.sums), name, {"ghost": on_ghost[..., -length:].movedim(0, -1)})

    with progress("reading the prompt"):
        observe(model, inputs, see)
    return [{"name": name, **figures} for (_, name), figures in gatherer.means().items()]


def tables(result: Json, layer: int | None = None) -> str:
    """Return the ghost's shares by token and by head, or those of one layer's heads, token by token."""
    layers = [each["ghost"] for each in result["layers"]]
    if "grid" in result:
        shares = as_a_grid(torch.tensor(layers if layer is None else [layers[layer]]).mean((0, 1)), result["grid"])
        text = f"{table([[f'{share:.2f}' for share in row] for row in shares.tolist()], 'r')}\n\n{_by_head(layers)}"
    elif layer is None:
        text = f"{_by_token(result['tokens'], 'layers', _bands(layers))}\n\n{_by_head(layers)}"
    else:
        text = _by_token(result["tokens"], "head", {str(index): [head] for index, head in enumerate(layers[layer])})
    return f"Share of attention on the ghost\n{text}"


def _bands(layers: list[Any]) -> dict[str, list[list[float]]]:
    size, bands = math.ceil(len(layers) / _BANDS), {}
    for first in range(0, len(layers), size):
        last = min(first + size, len(layers)) - 1
        label = f"{first}-{last}" if last > first else str(first)
        bands[label] = [head for heads in layers[first : last + 1] for head in heads]
    return bands


def _by_token(tokens: list[str], title: str, columns: dict[str, list[list[float]]]) -> str:
    rows = [[f"token \\ {title}", *columns]]
    for index, token in enumerate(tokens):
        shares = ([head[index] for head in heads if index < len(head)] for heads in columns.values())
        rows.append([repr(token), *(f"{fmean(each):.2f}" if each else "" for each in shares)])
    return table(rows)


def _by_head(layers: list[Any]) -> str:
    width = max(map(len, layers))
    rows = [[str(i), *(f"{fmean(h):.2f}" for h in each), *[""] * (width - len(each))] for i, each in enumerate(layers)]
    return table([["layer \\ head", *map(str, range(width))], *rows])


def figure_of(result: Json) -> Any:
    layers, tokens = [torch.tensor(layer["ghost"]) for layer in result["layers"]], result["tokens"]
    by_head = nn.utils.rnn.pad_sequence([shares.mean(1) for shares in layers], True, torch.nan)
    figure = figures.new_figure(11, 5.5)
    left, right = figure.subplots(1, 2, sharey="grid" not in result, width_ratios=[5, 2])
    style = {"vmin": 0, "vmax": 1, "cmap": "Blues", "aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    figure.colorbar(right.imshow(by_head, **style), label="share of attention on the ghost")
    figures.tidy(right, "By head, over all tokens", "head")
    if "grid" in result:
        left.imshow(
            as_a_grid(torch.stack(layers).mean((0, 1)), result["grid"]),
            **style | {"aspect": "equal", "origin": "upper"},
        )
        figures.tidy(left, "By patch, over all layers and heads", "")
    else:
        left.imshow(nn.utils.rnn.pad_sequence([shares.mean(0) for shares in layers], True, torch.nan), **style)
        figures.tidy(left, "By token, over all heads", "")
        if len(tokens) <= _LABELLED_TOKENS:
            left.set_xticks(range(len(tokens)), [figures.label(token) for token in tokens], rotation=90)
    (right if "grid" in result else left).set_ylabel("layer")
    right.locator_params(axis="y", integer=True)
    for axes in (left, right):
        axes.grid(False)
    return figure
