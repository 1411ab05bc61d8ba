"""`export`: write the folder beside its destination, check it as a stranger would load it, and rename it."""

import logging
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ... import defaults
from ...data.encoding import Encoder
from ...errors import InputError, UnsupportedModelError
from ...ghost import Asked
from ...models import window as windows
from ...models.llama_layout import offset_of
from ...models.loading import LoadOptions
from ...models.merging import merged
from ...models.precision import float64_device
from ...models.source import Source
from ...options import Options
from ...output.cards import write_card
from ...output.files import writing
from ...output.folders import drafted, require_free
from ...output.progress import progress
from ...randomness import keeping_random_state
from ...wrapping import portable
from ...wrapping.api import remove_ghost
from ...wrapping.folding import extra_biases, fold, is_folded
from ...wrapping.generation import keep_saveable
from ...wrapping.record import KEY, REFITTED, Record
from ..verify import Report
from ..verify.exported import verify_export
from . import llama_cpp, token
from . import sinks as own_sinks
from .card import card_sections
from .expected import Expected, varied_ids
from .merge import write_merged
from .tokenizer import save_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layout(Options):
    merge: bool
    sinks: bool
    window: int | None
    for_llama_cpp: bool
    bos_in_prompts: bool

    def __post_init__(self) -> None:
        if self.merge and (self.sinks or self.for_llama_cpp):
            raise InputError("--merge keeps the model's own architecture and ghost. The other exports merge as well.")
        if self.sinks and self.for_llama_cpp:
            raise InputError("--for-llama-cpp lays out a ghost token, and --sinks has none. Convert --sinks as it is.")
        if self.window is not None and not self.sinks:
            raise InputError("--window goes with --sinks. A ghost token would slide out of the window.")
        if self.bos_in_prompts and not self.for_llama_cpp:
            raise InputError("--bos-in-prompts goes with --for-llama-cpp.")


@keeping_random_state()
def export(
    name_or_path: str | PathLike[str],
    output_dir: str | PathLike[str],
    *,
    n: Asked = None,
    refit: bool = True,
    merge: bool = False,
    sinks: bool = False,
    window: int | None = None,
    for_llama_cpp: bool = False,
    bos_in_prompts: bool = False,
    allow_untested: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Write a stock checkpoint that computes softmax_n without ghostprefix.

    An adapter is merged, and a stock model is refitted. The folder appears only after it has been reloaded,
    and has matched its source.

    Args:
        name_or_path: A hub name, a checkpoint folder or an adapter folder.
        output_dir: A new or empty folder for the result.
        n: The n of softmax_n, as in `wrap`. The default is what was saved, or 1.
        refit: Refit a stock model that gets the ghost. False only wraps it, which is Miller's plain test.
        merge: Only fold the adapter in. That checkpoint needs ghostprefix, as its source did.
        sinks: Make the ghost an architecture's own attention sinks, which is the safest. Otherwise it is a token.
        window: With `sinks`, write a model that keeps only this many of the last tokens.
        for_llama_cpp: Lay the ghost token out for llama.cpp's converter, and not for transformers.
        bos_in_prompts: Promise to start llama.cpp's raw prompts with the BOS, which a model that has one needs.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        dtype: The type to load the weights in: "auto", "float32", "bfloat16" or "float16".
        device: The device to run on, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

    Returns:
        The report of the checks that the folder passed, as from `verify`.

    Raises:
        UnsupportedModelError: No such export would equal the source. Nothing is written.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> ghostprefix.export("tuned", "exported", sinks=True)
    """
    layout, loading = _Layout.among(locals()), LoadOptions.among({**locals(), "ghost": True})
    loading = replace(loading, device=float64_device(loading.target))
    source, destination = loading.open(name_or_path), Path(output_dir).resolve()
    require_free(destination, source.location)
    source.require_decoder("export")
    if window is not None:
        windows.require_support(source.skeleton(), window)
    with drafted(destination) as draft, progress("exporting"):
        if merge and not source.is_export:
            report = write_merged(source, loading, draft)
        else:
            report = _write_stock(source, loading, layout, draft)
        if not report.passed:
            raise UnsupportedModelError(f"the export failed its own check, so nothing was written.\n{report}")
        require_free(destination, source.location)
    return replace(report, model=str(output_dir))


def _write_stock(source: Source, loading: LoadOptions, layout: _Layout, folder: Path) -> Report:
    loading.require_support(source)
    tokenizer = source.tokenizer()
    record, expected = _write(
        source, tokenizer, loading, _record(source, tokenizer, loading, layout), layout.window, folder
    )
    written = Source.open(folder, trust_remote_code=loading.trust_remote_code)
    model, its_tokenizer = written.stock_model(dtype="auto").to(loading.target), written.tokenizer()
    ids = varied_ids(its_tokenizer)
    if record.ghost_is_bos:
        start: Any = [record.token_id, *Encoder(tokenizer).start]
        ids = [start + row for row in llama_cpp.plain_ids(folder, its_tokenizer)]
    checks = (*verify_export(model, its_tokenizer, record).checks, *expected.checks(model, ids, record))
    if report := Report(source.name, record.n, checks, record.learn_n):
        sections = card_sections(source.name, model, tokenizer, record, layout.window)
        with writing(folder):
            write_card(folder, f"A stock model with {record.formula}", sections, library_name="transformers")
        if record.sinks and (caveats := " and ".join(own_sinks.caveats(model.config))):
            log.warning("It uses %s, which an engine may ignore. Try the probe in its README.md.", caveats)
    return report


def _record(source: Source, tokenizer: Any, loading: LoadOptions, layout: _Layout) -> Record:
    saved = source.record or Record()
    if source.is_export:
        if loading.n not in (None, saved.n) or layout.for_llama_cpp or saved.ghost_is_bos or layout.sinks > saved.sinks:
            raise InputError(
                f"{source.name} is an export already, and its n, its kind and its tokenizer cannot change."
            )
        return saved
    record = Record(loading.ghosts(source), loading.allow_untested or saved.allow_untested, learn_n=saved.learn_n)
    if len(tokenizer) > source.vocab_size:
        raise InputError(f"the tokenizer of {source.name} has more tokens than its model.")
    if not layout.sinks and (record.learn_n or not isinstance(record.n, int)):
        raise UnsupportedModelError(f"tokens cannot make {record.formula}. --sinks takes any n.")
    if layout.for_llama_cpp and record.n != 1:
        raise UnsupportedModelError("llama.cpp prepends one token, so it can run softmax_1 alone. --sinks takes any n.")
    if layout.for_llama_cpp and (bos := Encoder(tokenizer).start) and not layout.bos_in_prompts:
        raise UnsupportedModelError(
            f"llama.cpp prepends one token, which would be the ghost, so raw prompts would lose their "
            f"{tokenizer.decode(bos)}. Use --sinks with a recent llama.cpp. Or pass --bos-in-prompts, if you will only "
            "chat, or start each raw prompt with that token yourself."
        )
    if layout.sinks:
        return replace(record, sinks=True)
    return replace(record, token_id=len(tokenizer), ghost_is_bos=layout.for_llama_cpp)


def _write(
    source: Source, tokenizer: Any, loading: LoadOptions, record: Record, window: int | None, folder: Path
) -> tuple[Record, Expected]:
    """Write the folder, and return its record and what the source gives."""
    skeleton = source.skeleton()
    has_offset_norms = offset_of(getattr(skeleton.base_model, "norm", None)) != 0
    has_biases = any(name.endswith("bias") for name in skeleton.state_dict())  # which a ghost token must cancel
    has_refit = bool(source.record.refit_digest) if source.record else loading.refit
    computes = has_refit or source.adapter is not None or (has_offset_norms if record.sinks else has_biases)
    model, expected = Expected.with_its_model(source, loading, record.n, in_float32=computes, window=window)
    logits = own_sinks.sink_logits(model, record)
    remove_ghost(model := fold(merged(model, may_add_biases=True)))
    needs_its_ghost = is_folded(model.config)
    model, record = _converted(model, record, logits, expected)
    if needs_its_ghost:
        setattr(model.config, REFITTED, {})
    setattr(model.config, KEY, record.to_dict())
    keep_saveable(model)
    with writing(folder):
        model.save_pretrained(folder)
        if record.ghost_is_bos:
            llama_cpp.save_for_llama_cpp(tokenizer, folder)
        elif record.sinks or source.is_export:
            portable.save_tokenizer(tokenizer, folder)
        else:
            save_tokenizer(tokenizer, len(record.tokens), folder)
        if record.sinks:
            llama_cpp.save_sentencepiece_model(tokenizer, folder)
    return record, expected


def _converted(model: PreTrainedModel, record: Record, logits: list[Any], expected: Expected) -> tuple[Any, Record]:
    """Return the stock model to save, and its record. A refusal says whether the other kind of export would do."""

    def by_token() -> tuple[Any, Record]:
        token_id = model.config.get_text_config().vocab_size if record.sinks else record.token_id
        return token.with_ghost_token(model, replace(record, token_id=token_id), expected)

    def by_sinks() -> tuple[Any, Record]:
        return own_sinks.with_sinks(model, record, logits, expected), record

    kind = model.config.model_type
    if on_norms := [name for name in extra_biases(model.config) if not name.endswith(".bias")]:
        raise UnsupportedModelError(
            f"cannot export this {kind}: its refit has a bias at a norm ({on_norms[0]}), and no stock architecture has "
            "a place for that. `export --merge` and `quantize` take it. An export needs --no-refit, here or in "
            "`finetune`."
        )
    asked, other = (by_sinks, by_token) if record.sinks else (by_token, by_sinks)
    try:
        return asked()
    except UnsupportedModelError as error:
        refusal = f"cannot export {kind} with {'--sinks' if record.sinks else 'a ghost token'}: {error}."
    if expected.window:
        raise UnsupportedModelError(f"{refusal} `generate --window` may take it.")
    try:
        if record.sinks and (record.learn_n or not isinstance(record.n, int)):
            raise UnsupportedModelError(f"tokens cannot make {record.formula}")
        other()
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"{refusal} Nor {'as a token' if record.sinks else 'with --sinks'}: {error}."
        ) from None
    raise UnsupportedModelError(
        f"{refusal} {'It can be exported without --sinks' if record.sinks else '--sinks takes it'}."
    )
