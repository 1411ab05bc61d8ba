"""`finetune`: train a model, and report its held-out perplexity as stock, wrapped before and wrapped after."""

import logging
from itertools import groupby
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from .. import defaults
from ..data.corpus import Batch, Corpus
from ..ghost import stock_softmax
from ..models.loading import LoadOptions, sequence_length
from ..training.job import Job
from ..training.models import trainable_model
from ..training.options import TrainOptions
from ..training.penalty import penalised

log = logging.getLogger(__name__)


def finetune(
    name_or_path: str | PathLike[str],
    output_dir: str | PathLike[str] | None,
    data: str | PathLike[str],
    *,
    lora: bool = False,
    ghost: bool = True,
    n: int | None = None,
    penalty: float = defaults.FINETUNE.penalty,
    steps: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    eval_data: str | PathLike[str] | None = None,
    eval_tokens: int = defaults.FINETUNE.eval_tokens,
    text_column: str | None = None,
    overrides: dict[str, Any] | None = None,
    seed: int = defaults.SEED,
    resume: bool = False,
    dry_run: bool = False,
    allow_untested: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Fine-tune a model with the ghost on `data`, and save it in `output_dir`.

    The arguments are the command's options; `overrides` is `--set`. Returns what `--json` prints.
    A `dry_run` only reads the data, and needs no `output_dir`.
    """
    options, loading = TrainOptions.among(locals()), LoadOptions.among(locals())
    usual = defaults.FINETUNE if loading.target.type == "cpu" else defaults.FINETUNE_ON_A_GPU
    if dry_run:
        return _preview(name_or_path, options, loading, usual)
    with Job.open("finetune", output_dir, options, loading) as job:
        source = loading.open(name_or_path)
        job.prepare(source, source.tokenizer(), usual)
        return job.earlier_result(n=loading.ghosts(source)) or _train(job)


def _train(job: Job) -> dict[str, Any]:
    model, n = trainable_model(job.source, job.loading, job.options), job.identity["n"]
    penalty = job.options.penalty
    run = job.trainer(model, penalised(_next_token_loss, model, penalty) if penalty else None)
    log.info("Scoring %s held-out tokens before training", f"{job.held_out.tokens:,}")
    with stock_softmax(model):
        scores = {"stock": run.held_out_perplexity()}
    scores["before"] = run.held_out_perplexity() if n else scores["stock"]
    run.train_or_resume()
    scores["after"] = run.held_out_perplexity()
    run.require_finite(scores["after"], "held-out perplexity")
    run.stage()
    return job.publish(
        {"n": n, "steps": run.state.global_step, "held_out_tokens": job.held_out.tokens, "perplexity": scores}
    )


def _next_token_loss(model: Any, batch: Batch) -> Tensor:
    return model(**batch, use_cache=False).loss


def _preview(
    name: str | PathLike[str], options: TrainOptions, loading: LoadOptions, usual: defaults.Training
) -> dict[str, Any]:
    source = loading.open(name)
    tokenizer, seq_len = source.tokenizer(), sequence_length(options.seq_len, usual.seq_len, source.context)
    corpus = Corpus.read(options.data, tokenizer, seq_len, text_column=options.text_column)
    first = corpus[0]
    spans = groupby(zip(first["input_ids"].tolist(), (first["labels"] >= 0).tolist(), strict=True), lambda t: t[1])
    example = [{"learned": learned, "text": tokenizer.decode([token for token, _ in span])} for learned, span in spans]
    return {**corpus.summary(), "description": corpus.describe(), "first_example": example}
