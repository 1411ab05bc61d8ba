"""`handover`: refit a model and save it. If that is asked for or needed, also distil it from the stock model."""

import logging
from os import PathLike
from typing import Any

import torch
from torch import nn

from ... import defaults
from ...data.corpus import Corpus
from ...data.encoding import Encoder
from ...data.options import DataOptions
from ...errors import InputError
from ...ghost import Asked, context_of
from ...models.evaluation import evaluating, scores_of
from ...models.loading import LoadOptions, sequence_length
from ...models.merging import merged
from ...output.files import writing
from ...output.progress import progress
from ...output.tables import table
from ...output.text import number
from ...processes import on_first_process
from ...randomness import keeping_random_state
from ...reference.swap import explicit_softmax
from ...training.arguments import sequences_a_step
from ...training.card import write_card
from ...training.job import Job
from ...training.options import TrainOptions
from ...training.penalty import penalised
from ...wrapping.api import disabled
from ..outliers import measure
from ..refit import text_to_score, try_refit
from .samples import SAMPLES_FILE, write_samples
from .teacher import Teacher

log = logging.getLogger(__name__)
ON_REAL_TEXT = "perplexity_real_text"
SINK_STAYED = "The sink did not move"
_IN_THE_CARD = f"perplexity {ON_REAL_TEXT} max_inf_norm block_kurtosis first_token_attention ghost_attention".split()
_HUGE_SCORE = 1000  # most models stay near 100
_OF_TRAINING = ("lr", "batch_size", "steps", "penalty")


@keeping_random_state(seeds=True)
def handover(
    name_or_path: str | PathLike[str],
    output_dir: str | PathLike[str],
    data: str | PathLike[str] | None = None,
    *,
    lora: bool = False,
    ghost: bool = True,
    n: Asked = None,
    learn_n: bool | None = None,
    penalty: float = defaults.HANDOVER.penalty,
    refit: bool = True,
    steps: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    eval_data: str | PathLike[str] | None = None,
    eval_tokens: int = defaults.HANDOVER.eval_tokens,
    text_column: str | None = None,
    encoding: str | None = None,
    overrides: dict[str, Any] | None = None,
    seed: int = defaults.SEED,
    resume: bool = False,
    allow_untested: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Refit a model, so that the ghost does its attention sink's work, and save it.

    It is also trained to match the stock model if `steps` is given, or if the refit cannot do the job. `penalty`,
    `batch_size` and `lr` apply to that training alone.

    Args:
        name_or_path: A hub name, a checkpoint folder or an adapter folder.
        output_dir: A new or empty folder for the result.
        data: Text to score on, and to train on. By default those are Python's reference text, and the
            model's own samples.
        lora: Save an adapter, and leave the model's weights as published.
        ghost: False makes a control with stock softmax.
        n: The n of softmax_n, as in `wrap`. The default is what was saved, or 1.
        learn_n: Give each head an n to train, as in `wrap`.
        penalty: The weight of a loss on massive activations.
        refit: False leaves it to training to move the sink.
        steps: Train for this many steps after the refit.
        seq_len: The most tokens in a sequence. The default is 256, or 96 in training.
        batch_size: The sequences in a step, on each device.
        lr: The peak learning rate.
        eval_data: The text to score on. The default is the last 5% of `data`.
        eval_tokens: About how many tokens to score at most.
        text_column: The column of `data` to read as plain text.
        encoding: The encoding of text files, if it is not UTF-8.
        overrides: Other fields of `TrainingArguments`, or of `LoraConfig` as in `{"lora.r": 8}`. This is `--set`.
        seed: The seed of the random numbers.
        resume: Continue the run in `output_dir`, if there is one.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        dtype: The type to load the weights in: "auto", "float32", "bfloat16" or "float16".
        device: The device to run on, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

    Returns:
        A dictionary. `before` and `after` are what `outliers` returns, on held-out text. `warnings` lists what fell
        short. If the sink did not move, the command saves the model and exits with status 1.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n.
        ValueError: A name, a file or an option cannot be used.
        RuntimeError: The loss was not finite. Resume with a lower `lr`.

    Example:
        >>> result = ghostprefix.handover("HuggingFaceTB/SmolLM2-135M", "quiet")
        >>> result["after"]["max_inf_norm"]
    """
    options, loading = TrainOptions.among(locals()), LoadOptions.among(locals())
    with Job.open("handover", output_dir, options, loading) as job:
        source = loading.open(name_or_path)
        n = loading.ghosts(source)
        if source.record and source.record.sinks:
            raise InputError(f"{source.name} is an export with sinks. Run `handover` on its source, and export that.")
        if (source.saved_n and n != source.saved_n) or (lora and source.adapter):
            raise InputError(
                f"{source.name} is its own teacher, so its ghosts cannot change, nor can it have two adapters."
            )
        refit = refit and job.folder.begun.get("refit", True)
        asks_for_steps = bool(steps or set(defaults.SET_BY["steps"]).intersection(overrides or ()))
        trains = asks_for_steps or not refit or bool(job.folder.begun and job.folder.begun.get("trains", True))
        if not trains:
            job.prepare(source, source.tokenizer(), defaults.HANDOVER_WITHOUT_TRAINING, _schedule)
            if result := job.earlier_result(n=n, refit=refit, trains=False) or _refit_alone(job):
                return result
        usual = defaults.HANDOVER if refit else defaults.HANDOVER_WITHOUT_REFIT
        job.prepare(source, source.tokenizer(), usual, _schedule)
        return job.earlier_result(n=n, refit=refit, trains=True) or _distil(job)


def _schedule(steps: int) -> dict[str, Any]:
    return {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": steps // 2, "decay_type": "linear"},
        "warmup_steps": steps // 16,
    }


def _refit_alone(job: Job) -> dict[str, Any] | None:
    """Refit the model and save it. Returns None, and saves nothing, if that does not do the job."""
    if not _can_refit(job):
        return None
    model = job.model(job.loading)
    held_out = _real_text(job) if _has_no_text(job) else job.held_out
    with disabled(model):
        before = measure(model, job.tokenizer, held_out, progress=True)
    if not _refit(job, model):
        return None
    after = measure(model, job.tokenizer, held_out, progress=True)
    if warnings := warnings_for(before, after):
        log.info("%s Training follows.", " ".join(warnings))
        return None
    for scores in (before, after):
        scores[ON_REAL_TEXT] = scores["perplexity"] if _has_no_text(job) else None
    job.identity = {name: value for name, value in job.identity.items() if name not in _OF_TRAINING}
    job.start()
    on_first_process(lambda: _save(model, job))
    return _publish(job, before, after)


def _distil(job: Job) -> dict[str, Any]:
    model = job.model(job.loading)
    for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
        embeddings.requires_grad_(False)  # a short run sees few of the tokens
    _without_dropout(model)
    teacher = Teacher(model, shares_weights=job.options.lora, has_ghost=bool(job.source.saved_n))
    if not job.folder.checkpoints.latest():
        _refit_and_plan(job, model)
    if job.options.data is None:
        job.use(_samples(job, teacher))
    run = job.trainer(model, penalised(teacher.divergence, model, job.options.penalty))
    # A model's own samples flatter it, so without data it is also scored on text that people wrote.
    real_text = _real_text(job) if _has_no_text(job) else None
    with teacher.teaching() as original:
        before = _scores(original, job, real_text)
    run.train_or_resume()
    run.stage()
    model = run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)
    if job.options.lora:  # it is saved by now, and to measure it unmerged would copy every layer
        model = merged(model, may_add_biases=True)
    after = _scores(model, job, real_text)
    run.require_finite(after["perplexity"], "held-out perplexity")
    return _publish(job, before, after)


def _refit_and_plan(job: Job, model: Any) -> None:
    """Refit the student, and choose the steps and the learning rate by what is left to do."""
    is_refitted = _can_refit(job) and _refit(job, model)
    if not is_refitted:
        log.info("There is no refit, so training has to move the sink.")
        job.plan(defaults.HANDOVER_WITHOUT_REFIT, _schedule)
    elif (largest := _largest_score(model, job.tokenizer)) > _HUGE_SCORE:
        job.plan(defaults.HANDOVER_OF_HUGE_SCORES, _schedule)
        log.info("Attention scores reach %.0f and magnify each step, so --lr is %g.", largest, job.options.lr)
    job.identity |= {"refit": is_refitted, "lr": job.options.lr, "steps": job.options.steps}


def _can_refit(job: Job) -> bool:
    """Return whether a refit was asked for, of a stock model that is to get the ghost."""
    return bool(job.identity["refit"] and job.identity["n"] and not job.source.saved_n)


def _refit(job: Job, model: Any) -> bool:
    data = job.options.eval_data or job.options.data
    corpus = text_to_score(model, job.tokenizer, data, job.seq_len, job.options.reading if data else DataOptions())
    return try_refit(model, job.tokenizer, corpus)["kept"]


def _has_no_text(job: Job) -> bool:
    return job.options.data is None and job.options.eval_data is None


def _real_text(job: Job) -> Corpus:
    return job.read(None, job.options.eval_tokens, as_given=False)


def _save(model: Any, job: Job) -> None:
    with writing(job.folder.path), progress("saving"):
        model.save_pretrained(job.folder.staging)
        job.tokenizer.save_pretrained(job.folder.staging)


def _publish(job: Job, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    named = {"before": {**before, "name": "before"}, "after": {**after, "name": "after"}}
    result = {**named, "warnings": warnings_for(before, after)}
    rows = [[key, number(before[key]), number(after[key])] for key in _IN_THE_CARD]
    summary = "\n".join([table([["held out", "before", "after"], *rows]), *warnings_for(before, after)])
    return job.publish(result, lambda folder: write_card(folder, job, summary))


@torch.no_grad()
def _largest_score(model: Any, tokenizer: Any) -> float:
    seen: list[float] = []
    ids = torch.tensor([Encoder(tokenizer).started("It was late, and the harbour was quiet.")], device=model.device)
    observing = explicit_softmax(model, 0, lambda _, scores, weights: seen.append(scores.amax(-1).abs().max().item()))
    with evaluating(model), disabled(model), observing:
        model(input_ids=ids[:, : context_of(model.config)], use_cache=False)
    return max(seen)


def _scores(model: Any, job: Job, real_text: Corpus | None) -> dict[str, Any]:
    scores = measure(model, job.tokenizer, job.held_out, progress=True)
    return scores | {ON_REAL_TEXT: real_text and scores_of(model, real_text).perplexity}


def _without_dropout(model: nn.Module) -> None:
    """Turn the student's dropout off, which the teacher lacks. Its config keeps the setting."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or isinstance(module, nn.Dropout)):
                setattr(module, name, 0.0)


def _samples(job: Job, teacher: Teacher) -> Corpus:
    path, options = job.folder.path / SAMPLES_FILE, job.options

    def sample() -> None:
        if not path.exists():
            tokens = job.arguments.max_steps * sequences_a_step(job.arguments) * job.seq_len
            tokens += options.eval_tokens if options.eval_data is None else 0
            log.info("Sampling %s tokens to train on", f"{tokens:,}")
            two_sequences = 2 * job.seq_len - 1 - len(Encoder(job.tokenizer).start)  # with an end of text, and each BOS
            length = sequence_length(None, two_sequences, job.source.context)
            with teacher.teaching() as original:
                write_samples(original, path, job.tokenizer, tokens=tokens, length=length, seed=options.seed)

    job.start()
    on_first_process(sample)
    return job.read(path, as_given=False)


def warnings_for(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    warnings = []
    first, ghost = after["first_token_attention"], after["ghost_attention"]
    limit = ghost if before["n"] else min(before["first_token_attention"] / 2, ghost)
    if not first <= limit:
        warnings.append(f"{SINK_STAYED}: the first token gets {first:.2f} of attention, the ghost {ghost:.2f}.")
    for key, name in (("perplexity", "held-out perplexity"), (ON_REAL_TEXT, "perplexity on real text")):
        if before.get(key) and not (rise := after[key] / before[key] - 1) <= defaults.QUALITY_LIMIT:
            warnings.append(f"Quality fell: {name} rose by {rise:.1%}.")
    return warnings
