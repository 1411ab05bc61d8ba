"""`verify`: prepare a model and its input for the checks, and leave the model as it was."""

import inspect
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ..errors import InputError, blaming, require_text
from ..ghost import (
    check_support,
    find_backbones,
    has_own_code,
    inner_model,
    is_own,
    names_attention,
    transformers_models_in,
    unpaused,
)
from ..loading.loader import Loader, require_no_loading
from ..loading.source import Source
from ..options import Verify, takes
from ..output.progress import progress
from ..randomness import keeping_random_state
from ..running import evaluating, where_float64_is
from ..saving.installing import ghost_attached, requested_record
from ..saving.own_models import own_records
from ..saving.record import KEY, Record
from ..saving.state import record_of
from .checks import Checker
from .exported import verify_export
from .inputs import inputs_for, require_plain_weights, require_room, token_count
from .own import verify_own
from .report import CONTROL, Check, Report
from .setup import setup_of

log = logging.getLogger(__name__)


_SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
_SETTINGS = {
    "llama": {"intermediate_size": 96, "num_key_value_heads": 2, "attention_bias": True, "mlp_bias": True},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 96},
}


@takes(Verify)
@keeping_random_state()
def verify(options: Verify) -> Report:
    """Prove that a model under the ghost equals explicit softmax_n, in float64.

    The model need not be wrapped, may be of an untested type, and is left as it was. An export is checked as a stock
    model.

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
    model, tokenizer, text = options.model, options.tokenizer, options.text
    require_text(text, "the text")
    loading = Loader.of(options, ghost=True, allow_untested=True)
    if isinstance(model, nn.Module):
        require_no_loading(options, "verify")
        if is_own(model) or options.inputs is not None or _holds_own_attention(inner_model(model)):
            return _verify_with_own_modules(inner_model(model), options)
    if options.inputs is not None:
        raise InputError("`inputs` is for a model of your own. A transformers model needs none, and takes a `text`.")
    if isinstance(model, nn.Module):
        return _verify(model, tokenizer, options)
    if model is None:
        if text is not None:
            raise InputError("--text needs a MODEL: the built-in models have no tokenizer.")
        models = (_small_model(kind).to(loading.target, loading.dtype_or(torch.float32)) for kind in _SETTINGS)
        return _worst_of([_verify(small, None, options) for small in models])
    source = loading.open(model)
    loading.require_support(source)
    tokenizer = tokenizer or source.find_tokenizer()
    if tokenizer is None:
        if text is not None:
            raise InputError(f"--text needs a tokenizer, and {source.name} has none.")
        log.info("%s has no tokenizer, so the input is random.", source.name)
    loaded = loading.model(source, n=0 if source.is_export else loading.ghosts(source))
    if source.record and source.is_export:  # unwrapped, so that a fault is reported and not raised
        setattr(loaded.config, KEY, source.record.to_dict())
    report = _verify(loaded, tokenizer, options, source.weight_files())
    return replace(report, model=source.name)  # an adapter's config names its base


def _holds_own_attention(model: nn.Module) -> bool:
    return bool(own_records(model)) or (
        not isinstance(model, PreTrainedModel) and names_attention(model, or_softmax=True)
    )


def _verify_with_own_modules(model: nn.Module, options: Verify) -> Report:
    """Check a user's own modules on example inputs, and each transformers model among them as one."""
    models, inputs = transformers_models_in(model), options.inputs
    if not models and (inputs is None or options.text is not None):
        raise InputError(
            f"{type(model).__name__} is no transformers model, so `verify` needs `inputs=(x,)` for it, and no `text`."
        )
    if not has_own_code(model) and models:
        raise InputError("`inputs` is for a model of your own. A transformers model needs none, and takes a `text`.")
    if inputs is None:
        inputs = tuple(inputs_for(models[0], options.tokenizer, options.text).values())
        with blaming(f"to check its own attention, `verify` needs `inputs` for this {type(model).__name__}", TypeError):
            inspect.signature(model.forward).bind(*inputs)
    report = verify_own(model, inputs, options)
    nested = {part for outer in models for part in transformers_models_in(outer)[1:]}
    outermost = [each for each in models if each not in nested]
    checks = [check for each in outermost for check in _verify(each, options.tokenizer, options).checks]
    return replace(report, checks=(*report.checks, *(replace(x, name=f"transformers: {x.name}") for x in checks)))


def _verify(model: nn.Module, tokenizer: Any, options: Verify, files: Sequence[Path] = ()) -> Report:
    if not (record_of(model) or Record()).sinks:
        check_support(model, find_backbones(model), allow_untested=True)
    require_plain_weights(model)
    record, text = requested_record(model, options.n, learn_n=options.learn_n), options.text
    outermost = transformers_models_in(model)[0]
    if not record.needs_hooks:
        if tokenizer is None and text is None and record.token_id is not None:
            with suppress(InputError):
                tokenizer = Source.open(outermost.config.name_or_path).find_tokenizer()
        with where_float64_is(model), progress("verifying", shown=options.progress):
            report = verify_export(model, tokenizer, record, text)
        return replace(report, setup=setup_of(model, inputs_for(outermost, tokenizer, text), files=files))
    inputs = inputs_for(outermost, tokenizer, text)
    require_room(model, token_count(outermost, inputs), outermost.device)
    with (
        progress("verifying", shown=options.progress),
        evaluating(model),
        unpaused(),
        ghost_attached(model, record),
    ):
        checks = Checker(_token_level(model), inputs, record).all_checks()
    name = outermost.config.name_or_path or outermost.config.model_type
    return Report(name, record.n, tuple(checks), record.learn_n, setup_of(model, inputs, files=files))


def _token_level(model: nn.Module) -> nn.Module:
    """Return the model, or its backbone if its head pools the tokens and so gives no output for each token."""
    outermost = transformers_models_in(model)[0]
    return model if outermost.get_output_embeddings() is not None else outermost.base_model


def _small_model(model_type: str) -> PreTrainedModel:
    config = AutoConfig.for_model(model_type, **_SIZES, **_TOKENS, **_SETTINGS[model_type])
    with torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # fresh biases are zero, which would hide a leak
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def _worst_of(reports: list[Report]) -> Report:
    """Return one report that has the worst result of each check."""
    rows = zip(*(report.checks for report in reports), strict=True)
    worst = tuple(max(row, key=_badness) for row in rows)
    setup = reports[0].setup and replace(reports[0].setup, sha256={})
    return replace(reports[0], model=f"built-in {', '.join(_SETTINGS)}", checks=worst, setup=setup)


def _badness(check: Check) -> tuple[bool, float]:
    return not check.passed, -check.error if check.name == CONTROL else check.error
