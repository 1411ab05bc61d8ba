"""`finetune`: refit and train a model, and report its perplexity and its largest activation before and after."""

import logging
import math
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from ..data.corpus import Corpus
from ..errors import UnsupportedModelError
from ..exporting import outlook
from ..loading.loader import Loader, sequence_length
from ..loading.source import Source
from ..measuring.monitor import MonitorCallback
from ..options import FINETUNE, FINETUNE_ON_A_GPU, Finetune, Json, Plan, takes
from ..randomness import keeping_random_state
from ..refitting.refit import require_quality
from ..running import Scores, scores_of
from ..saving.folding import has_folded_refit
from ..saving.installing import stock_softmax
from ..saving.state import active_ghost
from . import sharding
from .job import Job
from .report import scores_table, write_run_card

log = logging.getLogger(__name__)

_OTHER_DOMAIN_TOKENS = 2048


@takes(Finetune)
@keeping_random_state(seeds=True)
def finetune(options: Finetune) -> Json:
    """Refit a model, fine-tune it with the ghost, and save it.

    By default it makes one pass over the data, in steps of 4 sequences of 256 tokens, or 1,024 on a GPU. The learning
    rate is 5e-5, or 3e-4 with LoRA.

    Returns:
        A dictionary, as `--json` prints it. `perplexity` has the held-out scores `stock`, `before` (only wrapped) and
        `after`. `other_domain_perplexity` and `largest_activation` have `stock` and `after`. `refit` is what `refit`
        returns, or None, and `refitted` has that model's held-out `perplexity` and `largest_activation`.
        If `source_has_ghost`, then `stock` is that model with its ghost switched off. It also has
        `n`, `steps`, `held_out_tokens` and `scored_tokens`.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n, or needs a refit and cannot have one.
        ValueError: A name, a file or an option cannot be used.
        RuntimeError: The loss was not finite. Resume with a lower `lr`.

    Example:
        >>> result = ghostprefix.finetune("HuggingFaceTB/SmolLM2-135M", "tuned", "my-text.txt", lora=True, steps=40)
        >>> result["perplexity"]["after"]
    """
    options = replace(options, lora=options.lora or options.load_in_4bit)
    loading = Loader.of(options)
    usual, source = FINETUNE if loading.target.type == "cpu" else FINETUNE_ON_A_GPU, loading.open(options.name_or_path)
    if options.dry_run:
        return _first_look(source, options, usual)
    with Job.open(options) as job:
        job.prepare(source, source.tokenizer(), usual)
        refit = loading.refits(source) and job.folder.begun.get("refit", True)
        return job.earlier_result(n=loading.ghosts(source), refit=refit) or _train(job, monitors=options.monitor)


def _train(job: Job, *, monitors: bool) -> Json:
    tokens = min(_OTHER_DOMAIN_TOKENS, job.options.eval_tokens)
    other_domain = Corpus(None, job.tokenizer, job.seq_len, max_tokens=tokens)
    model, start = sharding.load_once(partial(_starting_point, job, other_domain), job.loading, job.arguments)
    job.folder.state["start"] = start
    _warn_if_no_export(job, model)
    run = job.train(model, None, *[MonitorCallback()] if monitors else [])
    after, elsewhere = run.scores_on(job.held_out), run.scores_on(other_domain)
    run.require_finite(after.perplexity, "held-out perplexity")
    run.stage()
    result = {
        "n": job.identity["n"],
        "source_has_ghost": bool(job.source.saved_n),
        "steps": run.state.global_step,
        "held_out_tokens": job.held_out.tokens,
        "scored_tokens": job.held_out.scored_tokens,
        "perplexity": {"stock": start["stock"], "before": start["before"], "after": after.perplexity},
        "other_domain_perplexity": {"stock": start["other_domain"], "after": elsewhere.perplexity},
        "largest_activation": {"stock": start["largest_activation"], "after": after.largest_activation},
        "refit": start["refit"],
        "refitted": start["refitted"],
    }
    return job.publish(result, partial(write_run_card, job, scores_table(result)))


def _warn_if_no_export(job: Job, model: Any) -> None:
    ghost, skeleton = active_ghost(model), job.source.skeleton()
    if ghost and not job.source.is_export:
        try:
            outlook.stock_export_of(skeleton, ghost.record, ghost.refit)
        except UnsupportedModelError as error:
            advice = outlook.what_is_left(skeleton, ghost.record)
            log.warning("The result will have no stock export: %s. %s", error, advice)


def _starting_point(job: Job, other_domain: Corpus, loading: Loader) -> tuple[Any, Json]:
    """Return the model to train, refitted if it is new, and its scores from before training."""
    model, is_resuming = job.model(loading), bool(job.folder.checkpoints.latest())
    if is_resuming and "start" in job.folder.state:
        return model, job.folder.state["start"]
    log.info("Scoring %s held-out tokens before training", f"{job.held_out.scored_tokens:,}")
    with sharding.streamed(model, job.loading.target):
        stock = _stock_scores(model, job.held_out)
        start: Json = {
            "stock": stock.perplexity,
            "largest_activation": stock.largest_activation,
            "other_domain": _stock_scores(model, other_domain).perplexity,
            "before": (scores_of(model, job.held_out) if job.identity["n"] else stock).perplexity,
            "refit": None,
            "refitted": None,
        }
        if job.identity["refit"] and not is_resuming:
            start["refit"] = require_quality(job.refit(model), way_out="--no-refit")
            start["refitted"] = vars(scores_of(model, job.held_out)) if start["refit"]["kept"] else None
    return model, start


def _stock_scores(model: Any, corpus: Corpus) -> Scores:
    if has_folded_refit(model):
        return Scores(math.nan, math.nan)
    with stock_softmax(model):
        return scores_of(model, corpus)


def _first_look(source: Source, options: Finetune, usual: Plan) -> Json:
    tokenizer, seq_len = source.tokenizer(), sequence_length(options.seq_len, source.context, default=usual.seq_len)
    corpus = Corpus(options.data, tokenizer, seq_len, options, assistant_only=options.assistant_only)
    first = corpus[0]
    spans = groupby(zip(first["input_ids"].tolist(), (first["labels"] >= 0).tolist(), strict=True), lambda t: t[1])
    example = [{"learned": learned, "text": tokenizer.decode([token for token, _ in span])} for learned, span in spans]
    return {**corpus.summary(), "description": corpus.describe(), "first_example": example}
