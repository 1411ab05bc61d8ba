"""`handover`: refit the wrapped model, and distil it from the stock one while penalising massive activations."""

import logging
import math
from dataclasses import asdict
from functools import partial
from os import PathLike
from typing import Any

import torch

from ..data.corpus import Corpus
from ..errors import InputError, require_extra
from ..evaluation import evaluating
from ..ghost.wrapping import require_count
from ..loader import Loader, sequence_length
from ..measurement.api import measure
from ..training.data import read_for_model
from ..training.folder import RunFolder
from ..training.models import trainable_model
from ..training.penalty import penalised
from ..training.trainer import Objective, Run
from . import refit as refitting
from .defaults import settings_for
from .teacher import Teacher

log = logging.getLogger(__name__)
SAMPLES_FILE = "samples.json"
QUALITY_LIMIT = 0.03  # of perplexity


def handover(
    name_or_path: str | PathLike[str],
    output_dir: str | PathLike[str],
    data: str | PathLike[str] | None = None,
    *,
    lora: bool = False,
    ghost: bool = True,
    n: int | None = None,
    penalty: float = 0.3,
    refit: bool = True,
    steps: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    eval_data: str | PathLike[str] | None = None,
    eval_tokens: int = 2048,
    text_column: str | None = None,
    overrides: dict[str, Any] | None = None,
    seed: int = 0,
    resume: bool = False,
    allow_untested: bool = False,
    dtype: torch.dtype | str = "auto",
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Train a model to use the ghost as its attention sink, and save it in `output_dir`.

    The arguments are the command's options; `overrides` is `--set`. Without `data`, the model samples its own.
    Returns `{"before", "after", "warnings"}`; the first two are as from `outliers`, on held-out text.
    """
    require_extra("accelerate", "train", "handover")
    require_count(n)
    if not 0 <= penalty < math.inf:
        raise InputError(f"the penalty must be 0 or more, not {penalty}.")
    folder = RunFolder(str(output_dir), resume=resume)
    loader = Loader(revision=revision, dtype=dtype, device=device, trust_remote_code=trust_remote_code)
    source = loader.open(str(name_or_path))
    n = (n or source.saved_n or 1) if ghost else 0
    if (source.saved_n and n != source.saved_n) or (lora and source.adapter):
        raise InputError(
            f"{source.name} is its own teacher, so its ghosts cannot change, nor can it have two adapters."
        )
    # A run goes on as it began, whatever the defaults have become since.
    begun = folder.state.get("settings", {})
    refit = refit and begun.get("refit", not begun)
    plan = partial(
        settings_for, lora, lr or begun.get("lr"), batch_size or 4, steps or begun.get("steps"), seed, overrides or {}
    )
    settings = plan(refit=refit)
    arguments = settings.arguments(folder, loader.device, 0)
    tokenizer, seq_len = source.tokenizer(), sequence_length(seq_len, 96, source)
    vocab_size = source.config.get_text_config().vocab_size
    read = partial(read_for_model, tokenizer=tokenizer, seq_len=seq_len, text_column=text_column, vocab_size=vocab_size)
    corpus = None if data is None else read(str(data))
    held_out = None if eval_data is None else read(str(eval_data), max_tokens=eval_tokens)
    if corpus is not None and held_out is None:
        corpus, held_out = corpus.split(eval_tokens)
    identity = {"command": "handover", "model": source.location, "n": n, "penalty": penalty, "seq_len": seq_len}
    # Saved runs hold both digests under "data", which is None without DATA.
    identity |= {"data": corpus and held_out and [corpus.digest, held_out.digest]}
    identity |= {"held-out data": held_out and held_out.digest, "eval_tokens": eval_tokens}
    identity |= {"processes": arguments.world_size}
    if (result := folder.earlier_result(identity | asdict(settings) | {"refit": refit})) is not None:
        return result

    model = trainable_model(loader, source, settings, n=n, allow_untested=allow_untested)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.requires_grad_(False)  # a short run sees few of the tokens
    if refit and (reason := refitting.obstacle(model)):
        log.info("This model cannot be refitted, so training has to move its sink: %s.", reason)
        refit, settings = False, plan(refit=False)
        arguments = settings.arguments(folder, loader.device, 0)
    identity |= asdict(settings) | {"refit": refit}
    teacher = Teacher(model, shares_weights=lora, has_ghost=bool(source.saved_n))
    if corpus is None or held_out is None:
        samples = folder.path / SAMPLES_FILE
        with arguments.main_process_first():
            if not samples.exists():
                folder.start(identity)
                batches = arguments.max_steps * arguments.gradient_accumulation_steps * arguments.world_size
                tokens = batches * settings.batch_size * seq_len + (0 if held_out else eval_tokens)
                log.info("Sampling %s tokens to train on", f"{tokens:,}")
                length = sequence_length(None, 2 * seq_len - 1, source)  # and an end of text
                teacher.write_samples(samples, tokenizer, tokens=tokens, length=length, seed=seed)
        corpus = read(str(samples), text_column=None)
        if held_out is None:
            corpus, held_out = corpus.split(eval_tokens)
    objective = penalised(teacher.divergence, model, penalty)
    if refit and not folder.complete_checkpoints():
        _refit_if_better(model, teacher, corpus, objective, tokenizer.all_special_ids)
    run = Run(model, arguments, folder, tokenizer=tokenizer, data=corpus, held_out=held_out, objective=objective)
    return _train(run, teacher, identity)


def _refit_if_better(
    model: Any, teacher: Teacher, corpus: Corpus, objective: Objective, special_ids: list[int]
) -> None:
    def loss() -> float:
        with evaluating(model), torch.no_grad():
            return objective(model, next(corpus.batches(4))).item()

    log.info("Refitting the layers")
    original = {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters() if p.requires_grad}
    before = loss()
    refitting.refit(model, corpus, special_ids=special_ids, teacher_has_ghost=teacher.has_ghost)
    if (after := loss()) < before:
        log.info("The loss went from %.4f to %.4f", before, after)
    else:
        log.info("The refit was undone, because the loss went from %.4f to %.4f. Try --no-refit.", before, after)
        model.load_state_dict(original, strict=False)


def _train(run: Run, teacher: Teacher, identity: dict[str, Any]) -> dict[str, Any]:
    with teacher.teaching() as original:
        before = measure(original, run.processing_class, run.held_out, progress=True)
    run.train_or_resume(identity)
    run.stage()
    model = run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)
    if teacher.shares_weights:
        model = model.merge_and_unload()  # as it would be quantized
    after = measure(model, run.processing_class, run.held_out, progress=True)
    run.require_finite(after["perplexity"], "held-out perplexity")
    named = {"before": {**before, "name": "before"}, "after": {**after, "name": "after"}}
    return run.publish({**named, "warnings": warnings_for(before, after)})


def warnings_for(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    warnings = []
    first, ghost = after["first_token_attention"], after["ghost_attention"]
    if not first <= min(before["first_token_attention"] / 2, ghost):
        warnings.append(f"The sink did not move: the first token gets {first:.2f} of attention, the ghost {ghost:.2f}.")
    if not (rise := after["perplexity"] / before["perplexity"] - 1) <= QUALITY_LIMIT:
        warnings.append(f"Quality fell: held-out perplexity rose by {rise:.1%}.")
    return warnings
