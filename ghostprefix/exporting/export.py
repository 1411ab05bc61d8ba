"""`export`: write the folder beside its destination, check it as a stranger would load it, and rename it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..data.encoding import Encoder
from ..errors import InputError, UnsupportedModelError
from ..loading.llama_layout import offset_of
from ..loading.loader import Loader
from ..loading.merging import merged
from ..loading.source import Source
from ..options import Export, takes
from ..output.cards import set_note, verbatim, write_card
from ..output.files import drafted, writing
from ..output.progress import progress
from ..randomness import keeping_random_state
from ..running import float64_device
from ..saving import portable
from ..saving.folding import fold, is_folded
from ..saving.installing import remove_ghost
from ..saving.portable import keep_saveable
from ..saving.record import KEY, REFITTED, Record
from ..saving.state import active_ghost
from ..verification.exported import verify_export
from ..verification.report import Report, within
from . import outlook, token
from . import sinks as own_sinks
from .card import card_sections
from .expected import Expected, load_to_export, varied_ids
from .tokenizer import plain_ids, save_for_llama_cpp, save_sentencepiece_model, save_tokenizer

log = logging.getLogger(__name__)


@takes(Export)
@keeping_random_state()
def export(options: Export) -> Report:
    """Write a stock checkpoint that computes softmax_n without ghostprefix.

    An adapter is merged, and a stock model is refitted. The folder appears only after it has been reloaded,
    and has matched its source.

    Returns:
        The report of the checks that the folder passed, as from `verify`.

    Raises:
        UnsupportedModelError: No such export would equal the source. Nothing is written.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> ghostprefix.export("tuned", "exported", sinks=True)
    """
    _require_one_layout(options)
    loading = Loader.of(options, ghost=True)
    loading = replace(loading, device=float64_device(loading.target))
    source = loading.open(options.name_or_path)
    with drafted(Path(options.output_dir), source.location) as draft, progress("exporting"):
        source.require_decoder("export")
        if options.window:
            source.require_window_support(options.window)
        if options.merge and not source.is_export:
            report = write_merged(source, loading, draft)
        else:
            report = _write_stock(source, loading, options, draft)
        if not report.passed:
            raise UnsupportedModelError(f"the export failed its own check, so nothing was written.\n{report}")
    return replace(report, model=str(options.output_dir))


def _require_one_layout(options: Export) -> None:
    if options.merge and (options.sinks or options.for_llama_cpp):
        raise InputError("--merge keeps the model's own architecture and ghost. The other exports merge as well.")
    if options.sinks and options.for_llama_cpp:
        raise InputError("--for-llama-cpp lays out a ghost token, and --sinks has none. Convert --sinks as it is.")
    if options.window and not options.sinks:
        raise InputError("--window goes with --sinks. A ghost token would slide out of the window.")
    if options.bos_in_prompts and not options.for_llama_cpp:
        raise InputError("--bos-in-prompts goes with --for-llama-cpp.")


def _write_stock(source: Source, loading: Loader, options: Export, folder: Path) -> Report:
    loading.require_support(source)
    tokenizer = source.tokenizer()
    record = _record(source, tokenizer, loading, options)
    record, expected = _write(source, tokenizer, loading, record, options.window, folder)
    written = Source.open(folder, trust_remote_code=loading.options.trust_remote_code)
    model, its_tokenizer = written.stock_model(dtype="auto").to(loading.target), written.tokenizer()
    ids = varied_ids(its_tokenizer)
    if record.ghost_is_bos:
        start: Any = [record.token_id, *Encoder(tokenizer).start]
        ids = [start + row for row in plain_ids(folder, its_tokenizer)]
    checks = (*verify_export(model, its_tokenizer, record).checks, *expected.checks(model, ids, record))
    if report := Report(source.name, record.n, checks, record.learn_n):
        sections = card_sections(source.name, model, tokenizer, record, options.window)
        with writing(folder):
            write_card(folder, f"A stock model with {record.formula}", sections, library_name="transformers")
        if record.sinks and (caveats := " ".join(own_sinks.caveats(model.config))):
            log.warning("%s Try the probe in its README.md on your engine.", caveats)
    return report


def _record(source: Source, tokenizer: Any, loading: Loader, options: Export) -> Record:
    saved = source.record or Record()
    if source.is_export:
        if (
            loading.n not in (None, saved.n)
            or options.for_llama_cpp
            or saved.ghost_is_bos
            or (options.sinks and not saved.sinks)
        ):
            raise InputError(
                f"{source.name} is an export already, and its n, its kind and its tokenizer cannot change."
            )
        return saved
    record = Record(loading.ghosts(source), loading.allow_untested or saved.allow_untested, learn_n=saved.learn_n)
    if len(tokenizer) > source.vocab_size:
        raise InputError(f"the tokenizer of {source.name} has more tokens than its model.")
    if not options.sinks and not isinstance(record.fixed_n, int):
        raise UnsupportedModelError(f"tokens cannot make {record.formula}. --sinks takes any n.")
    if options.for_llama_cpp and record.n != 1:
        raise UnsupportedModelError("llama.cpp prepends one token, so it can run softmax_1 alone. --sinks takes any n.")
    if options.for_llama_cpp and (bos := Encoder(tokenizer).start) and not options.bos_in_prompts:
        raise UnsupportedModelError(
            f"llama.cpp prepends one token, which would be the ghost, so raw prompts would lose their "
            f"{tokenizer.decode(bos)}. Use --sinks with a recent llama.cpp. Or pass --bos-in-prompts, if you will only "
            "chat, or start each raw prompt with that token yourself."
        )
    if options.sinks:
        return replace(record, sinks=True)
    return replace(record, token_id=len(tokenizer), ghost_is_bos=options.for_llama_cpp)


def _write(
    source: Source, tokenizer: Any, loading: Loader, record: Record, window: int | None, folder: Path
) -> tuple[Record, Expected]:
    """Write the folder, and return its record and what the source gives."""
    skeleton = source.skeleton()
    has_offset_norms = offset_of(getattr(skeleton.base_model, "norm", None)) != 0
    has_biases = any(name.endswith("bias") for name in skeleton.state_dict())  # which a ghost token must cancel
    has_refit = bool(source.record.refit_digest) if source.record else loading.refit
    computes = has_refit or source.adapter is not None or (has_offset_norms if record.sinks else has_biases)
    model = load_to_export(source, loading, record.n, in_float32=computes, window=window)
    expected = Expected(model, tokenizer, record, is_rounded=computes)
    logits = own_sinks.sink_logits(model, record)
    model = fold(merged(model, may_add_biases=True))
    remove_ghost(model)
    try:
        outlook.require_no_bias_at_a_norm(model.config)
    except UnsupportedModelError as error:
        advice = outlook.what_is_left(skeleton, record)
        raise UnsupportedModelError(f"cannot export this {model.config.model_type}: {error}. {advice}") from None
    needs_its_ghost = is_folded(model.config)
    model, record = _converted(model, record, logits, expected)
    if needs_its_ghost:
        setattr(model.config, REFITTED, {})
    setattr(model.config, KEY, record.to_dict())
    keep_saveable(model)
    with writing(folder):
        model.save_pretrained(folder)
        if record.ghost_is_bos:
            save_for_llama_cpp(tokenizer, folder)
        elif record.sinks or source.is_export:
            portable.save_tokenizer(tokenizer, folder)
        else:
            save_tokenizer(tokenizer, len(record.tokens), folder)
        if record.sinks:
            save_sentencepiece_model(tokenizer, folder)
    return record, expected


def _converted(model: PreTrainedModel, record: Record, logits: list[Any], expected: Expected) -> tuple[Any, Record]:
    """Return the stock model to save, and its record. A refusal says whether the other kind of export would do."""

    def by_token() -> tuple[Any, Record]:
        token_id = model.config.get_text_config().vocab_size if record.sinks else record.token_id
        return token.with_ghost_token(model, replace(record, token_id=token_id), expected)

    def by_sinks() -> tuple[Any, Record]:
        return own_sinks.with_sinks(model, record, logits, expected), record

    kind = model.config.model_type
    asked, other = (by_sinks, by_token) if record.sinks else (by_token, by_sinks)
    try:
        return asked()
    except UnsupportedModelError as error:
        refusal = f"cannot export {kind} with {'--sinks' if record.sinks else 'a ghost token'}: {error}."
    if expected.window:
        raise UnsupportedModelError(f"{refusal} `generate --window` may take it.")
    try:
        token.require_whole_n(record)
        other()
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"{refusal} Nor {'as a token' if record.sinks else 'with --sinks'}: {error}."
        ) from None
    raise UnsupportedModelError(
        f"{refusal} {'It can be exported without --sinks' if record.sinks else '--sinks takes it'}."
    )


def write_merged(source: Source, loading: Loader, folder: Path) -> Report:
    """Write the merged checkpoint, reload it and compare it with its source.

    An adapter that was trained without the ghost gets none, unless `n` asks for it.
    """
    tokenizer, n = source.tokenizer(), loading.n or source.saved_n
    model = load_to_export(source, loading, n, in_float32=bool(source.adapter))
    ghost = active_ghost(model)
    record = ghost.record_to_save if ghost else None
    expected = Expected(model, tokenizer, record or Record(), is_rounded=bool(source.adapter))
    model = merged(model)
    keep_saveable(model)
    with writing(folder):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        source.copy_processor(folder)
        title = f"A model with {record.formula if record else 'stock softmax'}"
        sections = {"Source": f"{verbatim(source.name)}\n\nIts adapter, if it had one, is merged into the weights."}
        write_card(folder, title, sections, library_name="transformers")
        set_note(folder, needs_ghost=bool(record))
    del model
    written = Source.open(folder, trust_remote_code=loading.options.trust_remote_code)
    checks = [within("as the source: record", float(written.record != record))]
    checks += expected.checks(
        written.model(dtype="auto").to(loading.target), varied_ids(written.tokenizer()), record or Record()
    )
    return Report(source.name, n, tuple(checks), bool(record and record.learn_n))
