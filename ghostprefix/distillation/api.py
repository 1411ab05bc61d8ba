"""`handover`: distil the wrapped model from the stock one, while penalising massive activations."""

import logging
import math
from dataclasses import asdict
from functools import partial
from os import PathLike
from typing import Any

import torch

from ..data.corpus import Corpus
from ..errors import InputError, require_extra
from ..ghost.wrapping import require_count
from ..loader import Loader, sequence_length
from ..measurement.api import measure
from ..training.data import train_and_held_out
from ..training.folder import RunFolder
from ..training.models import trainable_model
from ..training.penalty import penalised
from ..training.settings import Settings
from ..training.trainer import Run
from .teacher import SAMPLE_LENGTH, Teacher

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
    tokenizer, steps, seq_len = source.tokenizer(), steps or 160, sequence_length(seq_len, 96, source)
    settings = Settings(
        lr or (1e-3 if lora else 2e-4), batch_size or 4, steps, seed, lora, _schedule(steps) | (overrides or {})
    )
    arguments = settings.arguments(folder, loader.device, steps)
    read = partial(
        train_and_held_out,
        tokenizer=tokenizer,
        seq_len=seq_len,
        eval_tokens=eval_tokens,
        text_column=text_column,
        vocab_size=source.config.get_text_config().vocab_size,
    )
    eval_name = None if eval_data is None else str(eval_data)
    parts = None if data is None else read(str(data), eval_name)
    if parts is None and eval_name is not None:  # fail before the weights load
        Corpus.read(eval_name, tokenizer, seq_len, text_column=text_column, max_tokens=eval_tokens)
    identity = {"command": "handover", "model": source.location, "n": n, "penalty": penalty, **asdict(settings)}
    identity |= {"data": parts and [part.digest for part in parts], "seq_len": seq_len, "eval_tokens": eval_tokens}
    identity |= {"processes": arguments.world_size}
    folder.require_same(identity)
    if folder.result is not None:
        log.info("This run has already finished.")
        return folder.result

    model = trainable_model(loader, source, settings, n=n, allow_untested=allow_untested)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.requires_grad_(False)  # a short run sees few of the tokens
    teacher = Teacher(model, shares_weights=lora, has_ghost=bool(source.saved_n))
    if parts is None:
        samples = folder.path / SAMPLES_FILE
        with arguments.main_process_first():
            if not samples.exists():
                folder.start(identity)
                batches = steps * arguments.gradient_accumulation_steps * arguments.world_size
                tokens = batches * settings.batch_size * seq_len + eval_tokens
                log.info("Sampling %s tokens to train on", f"{tokens:,}")
                length = sequence_length(None, max(SAMPLE_LENGTH, seq_len), source)
                teacher.write_samples(samples, tokenizer, tokens=tokens, length=length, seed=seed)
        parts = read(str(samples), eval_name)
    objective = penalised(teacher.divergence, model, penalty)
    run = Run(model, arguments, folder, tokenizer=tokenizer, data=parts[0], held_out=parts[1], objective=objective)
    return _train(run, teacher, identity)


def _schedule(steps: int) -> dict[str, Any]:
    return {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": steps // 2, "decay_type": "linear"},
        "warmup_steps": steps // 16,
    }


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
