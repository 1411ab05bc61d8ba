"""`finetune`: refit and train a model, and report its perplexity and its largest activation before and after."""

import logging
import math
from functools import partial
from itertools import groupby
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from .. import defaults
from ..data.corpus import Batch, Corpus
from ..ghost import Asked
from ..models.evaluation import Scores, scores_of
from ..models.loading import LoadOptions, sequence_length
from ..output.tables import table
from ..output.text import number
from ..processes import on_first_process
from ..randomness import keeping_random_state
from ..training import earlier_runs, sharding
from ..training.card import write_card
from ..training.job import Job
from ..training.options import TrainOptions
from ..training.penalty import penalised
from ..wrapping.api import stock_softmax
from ..wrapping.folding import has_folded_refit
from .monitor import MonitorCallback
from .refit import require_quality, text_to_score, try_refit

log = logging.getLogger(__name__)


@keeping_random_state(seeds=True)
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
    """Refit a model, fine-tune it with the ghost, and save it.

    Args:
        name_or_path: A hub name, a checkpoint folder or an adapter folder.
        output_dir: A new or empty folder for the result. A `dry_run` needs none.
        data: A file of text, chats or rows, a folder of those, or a hub data set.
        lora: Train a LoRA adapter, and leave the model's weights as published.
        ghost: False makes a control with stock softmax.
        n: The n of softmax_n, as in `wrap`. The default is what was saved, or 1.
        learn_n: Give each head an n to train, as in `wrap`.
        refit: First move a stock model's sink to the ghost, if that helps.
        assistant_only: Learn only the assistant's turns of a chat.
        load_in_4bit: Train LoRA over weights in 4 bits, as QLoRA does.
        gradient_checkpointing: Compute activations twice, to save their memory.
        monitor: Log the figures of `Monitor` beside the loss.
        penalty: The weight of a loss on massive activations.
        steps: The number of optimizer steps. The default is one pass over `data`.
        seq_len: The most tokens in a sequence. The default is 256, or 1,024 on a GPU.
        batch_size: The sequences in a step, on each device. The default is 4.
        lr: The peak learning rate. The default is 5e-5, or 3e-4 with LoRA.
        eval_data: The text to score on. The default is the last 5% of `data`.
        eval_tokens: About how many tokens to score at most.
        text_column: The column of `data` to read as plain text.
        encoding: The encoding of text files, if it is not UTF-8.
        overrides: Other fields of `TrainingArguments`, or of `LoraConfig` as in `{"lora.r": 8}`. This is `--set`.
        seed: The seed of the random numbers.
        resume: Continue the run in `output_dir`, if there is one.
        dry_run: Only read `data`, and return its counts and its first example.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        dtype: The type to load the weights in: "auto", "float32", "bfloat16" or "float16".
        device: The device to run on, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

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
    tokens = min(defaults.OTHER_DOMAIN_TOKENS, job.options.eval_tokens)
    other_domain = Corpus.read(None, job.tokenizer, job.seq_len, max_tokens=tokens)
    model, start = sharding.load_once(partial(_starting_point, job, other_domain), job.loading, job.arguments)
    penalty = job.options.penalty
    run = job.trainer(model, penalised(_next_token_loss, model, penalty) if penalty else None)
    if start.get("rank_is_doubled"):
        run.add_callback(earlier_runs.FreezeFirstHalf())
    if monitors:
        run.add_callback(MonitorCallback())
    on_first_process(lambda: job.folder.note(start=start))
    run.train_or_resume()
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
        "other_domain_perplexity": {"stock": start.get("other_domain"), "after": elsewhere.perplexity},
        "largest_activation": {"stock": start.get("largest_activation"), "after": after.largest_activation},
        "refit": start["refit"],
        "refitted": start.get("refitted"),
    }
    return job.publish(result, lambda folder: write_card(folder, job, scores_table(result)))


def _starting_point(job: Job, other_domain: Corpus, loading: LoadOptions) -> tuple[Any, dict[str, Any]]:
    """Return the model to train, refitted if it is new, and its scores from before training."""
    is_resuming = bool(job.folder.checkpoints.latest())
    if is_resuming and (stored := job.folder.state.get("start")):
        options = earlier_runs.with_doubled_rank(job.options) if stored.get("rank_is_doubled") else job.options
        return job.model(loading, options), stored
    model = job.model(loading)
    log.info("Scoring %s held-out tokens before training", f"{job.held_out.scored_tokens:,}")
    with sharding.streamed(model, job.loading.target):
        stock, elsewhere = (_stock_scores(model, corpus) for corpus in (job.held_out, other_domain))
        start: dict[str, Any] = {"stock": stock.perplexity, "largest_activation": stock.largest_activation}
        start |= {"other_domain": elsewhere.perplexity, "refit": None}
        start |= {"before": (scores_of(model, job.held_out) if job.identity["n"] else stock).perplexity}
        if job.identity["refit"] and not is_resuming:
            options = job.options
            corpus = text_to_score(
                model, job.tokenizer, options.eval_data or options.data, job.seq_len, options.reading
            )
            report = require_quality(try_refit(model, job.tokenizer, corpus), way_out="--no-refit")
            start |= {"refit": report, "refitted": vars(scores_of(model, job.held_out)) if report["kept"] else None}
    return model, start


def _stock_scores(model: Any, corpus: Corpus) -> Scores:
    if has_folded_refit(model):
        return Scores(math.nan, math.nan)
    with stock_softmax(model):
        return scores_of(model, corpus)


def scores_table(result: dict[str, Any]) -> str:
    """Return the closing table. Runs of earlier releases lack the last two columns."""
    kind, scores, refit = "wrapped" if result["n"] else "no ghost", result["perplexity"], result.get("refit")
    other, largest = result.get("other_domain_perplexity", {}), result.get("largest_activation", {})
    rows = {}
    if not math.isnan(scores["stock"] or math.nan):
        label = "ghost off, before" if result.get("source_has_ghost") else "stock"
        rows[label] = [scores["stock"], other.get("stock"), largest.get("stock")]
    rows[f"{kind}, before"] = [scores["before"]]
    if refit and refit["kept"]:
        refitted = result.get("refitted") or refit  # which an earlier release scored on the held-out tokens
        rows[f"{kind}, refitted"] = [refitted["perplexity"], None, refitted.get("largest_activation")]
    rows[f"{kind}, after {result['steps']} steps"] = [scores["after"], other.get("after"), largest.get("after")]
    head = [
        ["", f"perplexity on {result.get('scored_tokens', result['held_out_tokens']):,}", "on Python's", "largest"],
        ["", "held-out tokens", "reference text", "activation"],
    ]
    return table([*head, *([label, *("" if x is None else number(x) for x in row)] for label, row in rows.items())])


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
