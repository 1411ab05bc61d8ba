"""`finetune`: train a model, and report its held-out perplexity as stock, wrapped before and wrapped after."""

import logging
from itertools import groupby
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from .. import defaults
from ..data.corpus import Batch, Corpus
from ..ghost import Asked
from ..models.loading import LoadOptions, sequence_length
from ..output.tables import table
from ..output.text import number
from ..processes import on_first_process
from ..training import sharding
from ..training.card import write_card
from ..training.job import Job
from ..training.options import TrainOptions
from ..training.penalty import penalised
from ..training.refit import UndoDecay, first_matrices, set_aside
from .monitor import MonitorCallback
from .refit import stock_and_wrapped, try_refit

log = logging.getLogger(__name__)


def finetune(
    name_or_path: str | PathLike[str],
    output_dir: str | PathLike[str] | None,
    data: str | PathLike[str],
    *,
    lora: bool = False,
    ghost: bool = True,
    n: Asked = None,
    learn_n: bool | None = None,
    refit: bool = True,
    assistant_only: bool = False,
    load_in_4bit: bool = False,
    gradient_checkpointing: bool = False,
    monitor: bool = False,
    penalty: float = defaults.FINETUNE.penalty,
    steps: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    eval_data: str | PathLike[str] | None = None,
    eval_tokens: int = defaults.FINETUNE.eval_tokens,
    text_column: str | None = None,
    encoding: str | None = None,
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
    lora = lora or load_in_4bit
    options, loading = TrainOptions.among(locals()), LoadOptions.among(locals())
    usual = defaults.FINETUNE if loading.target.type == "cpu" else defaults.FINETUNE_ON_A_GPU
    if dry_run:
        return _preview(name_or_path, options, loading, usual)
    with Job.open("finetune", output_dir, options, loading) as job:
        source = loading.open(name_or_path)
        job.prepare(source, source.tokenizer(), usual)
        n = loading.ghosts(source)
        refit = refit and bool(n) and not source.saved_n and job.folder.begun.get("refit", True)
        return job.earlier_result(n=n, refit=refit) or _train(job, monitors=monitor)


def _train(job: Job, *, monitors: bool) -> dict[str, Any]:
    model, start = sharding.load_once(lambda loading: _starting_point(job, loading), job.loading, job.arguments)
    penalty = job.options.penalty
    run = job.trainer(model, penalised(_next_token_loss, model, penalty) if penalty else None)
    if start["rank_is_doubled"]:
        run.add_callback(UndoDecay())
    if monitors:
        run.add_callback(MonitorCallback())
    on_first_process(lambda: job.folder.note(start=start))
    run.train_or_resume()
    scores = {"stock": start["stock"], "before": start["before"], "after": run.held_out_perplexity()}
    run.require_finite(scores["after"], "held-out perplexity")
    run.stage()
    result = {"n": job.identity["n"], "steps": run.state.global_step, "held_out_tokens": job.held_out.tokens}
    result |= {"scored_tokens": job.held_out.scored_tokens, "perplexity": scores, "refit": start["refit"]}
    return job.publish(result, lambda folder: write_card(folder, job, scores_table(result)))


def _starting_point(job: Job, loading: LoadOptions) -> tuple[Any, dict[str, Any]]:
    """The model to train, and its scores so far. A checkpoint holds the refit already."""
    model, is_resuming = job.model(loading), job.folder.checkpoints.latest()
    start, fresh = job.folder.state.get("start") if is_resuming else None, first_matrices(model)
    start = start or _scored(job, model, refits=job.identity["refit"] and not is_resuming)
    if is_doubled := bool(job.options.lora and start["refit"] and start["refit"]["kept"] and set_aside(model, fresh)):
        log.info("The adapter's rank is doubled: one half keeps the refit, and the other trains.")
    return model, start | {"rank_is_doubled": is_doubled}


def _scored(job: Job, model: Any, *, refits: bool) -> dict[str, Any]:
    log.info("Scoring %s held-out tokens before training", f"{job.held_out.scored_tokens:,}")
    tokens = min(max(job.tokens_to_train_on // 2, defaults.LEAST_REFIT_TOKENS), defaults.REFIT_TOKENS)
    with sharding.streamed(model, job.loading.target):
        (stock, before), refit = stock_and_wrapped(model, job.held_out), None
        if refits:
            texts = job.data, job.held_out
            refit = try_refit(model, job.tokenizer, *texts, (stock, before), tokens=tokens, scratch=job.scratch())
    return {"stock": stock, "before": before, "refit": refit}


def scores_table(result: dict[str, Any]) -> str:
    kind, scores, refit = "wrapped" if result["n"] else "no ghost", result["perplexity"], result.get("refit")
    rows = {"stock": scores["stock"], f"{kind}, before": scores["before"]}
    if refit and refit["perplexity"] is not None:
        rows[f"{kind}, refitted{'' if refit['kept'] else ' (undone)'}"] = refit["perplexity"]
    rows[f"{kind}, after {result['steps']} steps"] = scores["after"]
    cells = [(label, number(value)) for label, value in rows.items()]
    return f"Perplexity on {result.get('scored_tokens', result['held_out_tokens']):,} held-out tokens\n{table(cells)}"


def _next_token_loss(model: Any, batch: Batch) -> Tensor:
    return model(**batch, use_cache=False).loss


def _preview(
    name: str | PathLike[str], options: TrainOptions, loading: LoadOptions, usual: defaults.Training
) -> dict[str, Any]:
    source = loading.open(name)
    tokenizer, seq_len = source.tokenizer(), sequence_length(options.seq_len, usual.seq_len, source.context)
    corpus = Corpus.read(options.data, tokenizer, seq_len, options.reading)
    first = corpus[0]
    spans = groupby(zip(first["input_ids"].tolist(), (first["labels"] >= 0).tolist(), strict=True), lambda t: t[1])
    example = [{"learned": learned, "text": tokenizer.decode([token for token, _ in span])} for learned, span in spans]
    return {**corpus.summary(), "description": corpus.describe(), "first_example": example}
