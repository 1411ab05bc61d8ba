"""Check an export as its users run it: a stock model, through its own tokenizer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.chat import render_chat
from ..ghost import hooks_in, paused, transformers_models_in
from ..running import capturing, watching
from ..saving.exports import key_and_value_maps, sink_error, sink_limit, sinks_at, unmarked
from ..saving.record import Record
from . import runs
from .checks import compare, control, n_by_attention, summarise
from .float64 import exactly
from .inputs import TEXT, input_ids, require_room
from .reference.swap import explicit_softmax
from .report import Check, Report, within

_HALF_PRECISION = 2.0**-6  # an export may have been in bfloat16, which rounds each of the terms by up to 2⁻⁸


def verify_export(model: nn.Module, tokenizer: Any, record: Record, text: str | None = None) -> Report:
    outermost = transformers_models_in(model)[0]
    raw = input_ids(outermost, tokenizer, text).tolist()
    if record.sinks:
        return Report(outermost.config.name_or_path, record.n, _check_sinks(model, raw, record), record.learn_n)
    ghosts = record.tokens
    if tokenizer is None or record.ghost_is_bos:  # llama.cpp prepends the ghost itself
        raw = ghosts + [token for token in raw if token != record.token_id]
    prompts = {"raw text": raw}
    if tokenizer is not None and tokenizer.chat_template:
        chat = [{"role": "user", "content": text or TEXT.partition(",")[0]}]
        rendered = render_chat(tokenizer, chat, add_generation_prompt=True)
        prompts["chat"] = tokenizer(rendered, add_special_tokens=False)["input_ids"]
    row = outermost.get_input_embeddings().weight[record.token_id]
    size = unmarked(row, record.marker_channel).abs().max().item()
    checks = [within("zero embedding", size, fault="the ghost's row is not zero")]
    if tokenizer is None:
        checks.append(within("tokenizer", math.nan, fault="there is none to put the ghost first"))
    checks += [_ghosts_lead(f"ghost first: {name}", ids, record) for name, ids in prompts.items()]
    if "chat" in prompts and not record.ghost_is_bos:
        checks.append(_ghosts_lead("ghost first: chat, tokenized again", tokenizer(rendered)["input_ids"], record))
    require_room(model, max(map(len, prompts.values())), row.device)
    with paused(hooks_in(model)):
        if record.marker_channel is not None:
            checks.append(_biases_cancel(model, torch.tensor(ghosts, device=row.device)))
        for name, ids in prompts.items():
            checks += _same_as_explicit(model, name, torch.tensor(ids, device=row.device), record)
    return Report(outermost.config.name_or_path, record.n, tuple(checks))


def _check_sinks(model: nn.Module, raw: list[int], record: Record) -> tuple[Check, ...]:
    n, counts = record.n, n_by_attention(model, record, "sinks")
    counts = {module: x.detach().clone() if isinstance(x, Tensor) else x for module, x in counts.items()}
    error, inputs = sink_error(model, n), runs.plain(torch.tensor(raw, device=next(model.parameters()).device))
    require_room(model, len(raw), inputs["input_ids"].device)
    with sinks_at(model, record.fixed_n), exactly(model):
        actual = runs.run(model, inputs)
    with sinks_at(model, 0), exactly(model):
        stock = runs.run(model, inputs)
        with explicit_softmax(model, counts):
            expected = runs.run(model, inputs)
    checks = compare("logits", actual, expected), control(stock, expected)
    return (
        checks if record.learn_n else (within(f"sinks are ln {n}", error, sink_limit(n), "a sink has moved"), *checks)
    )


def _biases_cancel(model: nn.Module, ghosts: Tensor) -> Check:
    """Check that the ghost's keys and values are zero, to within the rounding of the terms that cancel in them."""
    maps, names = key_and_value_maps(model), {module: name for name, module in model.named_modules()}
    with exactly(model), capturing(maps, inputs=True) as inputs, capturing(maps) as outputs:
        runs.run(model, runs.plain(ghosts))
        terms = {each: F.linear(inputs[each][0].abs(), each.weight.abs()).max() for each in maps}
    # A map with no bias has nothing to cancel, and sees only what rounding has left of the others'.
    least = max(terms.values()) / 2**10 + 1e-30
    errors = {names[each]: (outputs[each][0].abs().max() / terms[each].clamp(min=least)).item() for each in maps}
    return summarise("zero key and value", errors, _HALF_PRECISION, blame="first not zero in")


def _ghosts_lead(name: str, ids: list[Any], record: Record) -> Check:
    leading = next((index for index, token in enumerate(ids) if token != record.token_id), len(ids))
    missing, extra = max(len(record.tokens) - leading, 0), max(ids.count(record.token_id) - len(record.tokens), 0)
    return within(name, missing + extra, fault="the ghost is missing" if missing else "the ghost is doubled")


def _same_as_explicit(model: nn.Module, name: str, ids: Tensor, record: Record) -> list[Check]:
    assert record.token_id is not None
    is_real = ids != record.token_id
    with exactly(model):
        # What rounding leaves of the biases has a check of its own.
        maps = key_and_value_maps(model) if record.marker_channel is not None else []
        with watching(maps, lambda _, output: output * is_real[:, None]):
            actual = runs.run(model, runs.plain(ids), keep=is_real[None])
        with explicit_softmax(model, len(record.tokens)):
            expected = runs.run(model, runs.plain(ids[is_real]))
    checks = [compare(f"logits: {name}", actual, expected)]
    if name == "raw text":
        with exactly(model):
            checks.append(control(runs.run(model, runs.plain(ids[is_real])), expected))
        chance = actual.output.softmax(-1)[:, record.token_id].max().item()
        checks.append(within("chance of generating the ghost", chance, 1 / actual.output.shape[-1]))
    return checks
