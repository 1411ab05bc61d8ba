"""`verify`: prepare a model and its input for the checks, and leave the model as it was."""

import logging
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import nn

from ... import defaults
from ...errors import InputError, require_text
from ...ghost import Asked, Inputs, check_support, find_backbones, is_own, transformers_models_in, unpaused
from ...models.evaluation import evaluating
from ...models.loading import LoadOptions
from ...models.precision import where_float64_is
from ...models.source import Source
from ...output.progress import progress as shown_progress
from ...randomness import keeping_random_state
from ...wrapping.api import ghost_attached, requested_record
from ...wrapping.record import KEY, Record
from ...wrapping.state import record_of
from . import builtin
from .checks import Checker
from .exported import verify_export
from .inputs import inputs_for, require_plain_weights, require_room, token_count
from .own import verify_own
from .report import Report

log = logging.getLogger(__name__)


@keeping_random_state()
def verify(
    model: nn.Module | str | PathLike[str] | None = None,
    *,
    tokenizer: Any = None,
    text: str | None = None,
    inputs: Inputs | None = None,
    n: Asked = None,
    learn_n: bool | None = None,
    progress: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Prove that a model under the ghost equals explicit softmax_n, in float64.

    The model need not be wrapped, may be of an untested type, and is left as it was. An export is checked as a stock
    model. The last four arguments say how to load a name.

    Args:
        model: A model in memory, a hub name or a folder. Without one, small built-in models are checked.
        tokenizer: The model's tokenizer. Without one, the input is seeded random tokens, or pixels for an image model.
        text: The text to check on, in place of a built-in sentence.
        inputs: The arguments to call a model of your own with, as a tuple or a dict.
        n: The n of softmax_n, as in `wrap`. The default is what was saved, or 1.
        learn_n: Give each head an n to train, as in `wrap`.
        progress: Show progress on stderr.
        dtype: The type to load the weights in: "auto", "float32", "bfloat16" or "float16".
        device: The device to run on, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

    Returns:
        A report, which prints as a table. It has `passed`, a `verdict` of "passed", "failed" or "inconclusive", its
        `checks`, and `to_dict()`. A failed check raises nothing.

    Raises:
        UnsupportedModelError: The model cannot be wrapped, or its weights are quantized or sharded.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> report = ghostprefix.verify(model)
        >>> assert report.passed, report
    """
    require_text(text, "the text")
    loading = LoadOptions.among({**locals(), "ghost": True, "allow_untested": True})
    if isinstance(model, nn.Module) and is_own(model):
        loading.require_unused("verify")
        if text is not None:
            raise InputError("a model of your own is verified on `inputs`, and not on `text`.")
        return verify_own(model, inputs, n, learn_n)
    if inputs is not None:
        raise InputError("`inputs` is for a model of your own. A transformers model needs none, and takes a `text`.")
    if isinstance(model, nn.Module):
        loading.require_unused("verify")
        return _verify(model, tokenizer, text, loading, progress)
    if model is None:
        if text is not None:
            raise InputError("--text needs a MODEL: the built-in models have no tokenizer.")
        models = (small.to(loading.target, loading.dtype_or(torch.float32)) for small in builtin.small_models())
        return builtin.worst_of([_verify(small, None, None, loading, False) for small in models])
    source = loading.open(model)
    loading.require_support(source)
    if tokenizer is None and (tokenizer := source.find_tokenizer()) is None:
        if text is not None:
            raise InputError(f"--text needs a tokenizer, and {source.name} has none.")
        log.info("%s has no tokenizer, so the input is random.", source.name)
    loaded = loading.model(source, n=0 if source.is_export else loading.ghosts(source))
    if source.record and source.is_export:  # unwrapped, so that a fault is reported and not raised
        setattr(loaded.config, KEY, source.record.to_dict())
    report = _verify(loaded, tokenizer, text, loading, progress)
    return replace(report, model=source.name)  # an adapter's config names its base


def _verify(model: nn.Module, tokenizer: Any, text: str | None, loading: LoadOptions, progress: bool) -> Report:
    if not (record_of(model) or Record()).sinks:
        check_support(model, find_backbones(model), allow_untested=True)
    require_plain_weights(model)
    record = requested_record(model, loading.n, learn_n=loading.learn_n)
    outermost = transformers_models_in(model)[0]
    if not record.needs_hooks:
        if tokenizer is None and text is None and record.token_id is not None:
            with suppress(InputError):
                tokenizer = Source.open(outermost.config.name_or_path).find_tokenizer()
        with where_float64_is(model), shown_progress("verifying", shown=progress):
            return verify_export(model, tokenizer, record, text)
    inputs = inputs_for(outermost, tokenizer, text)
    require_room(model, token_count(outermost, inputs), outermost.device)
    with (
        shown_progress("verifying", Checker.PASSES, "passes", shown=progress) as advance,
        evaluating(model),
        unpaused(),
        ghost_attached(model, record),
    ):
        checks = Checker(_token_level(model), inputs, record, advance).all_checks()
    return Report(outermost.config.name_or_path or outermost.config.model_type, record.n, tuple(checks), record.learn_n)


def _token_level(model: nn.Module) -> nn.Module:
    """Return the model, or its backbone if its head pools tokens and so has no output for each."""
    outermost = transformers_models_in(model)[0]
    return model if outermost.get_output_embeddings() is not None else outermost.base_model
