"""`handover`: refit the wrapped model, and distil it from the stock one while penalising massive activations."""

import logging
from os import PathLike
from typing import Any

import torch
from torch import nn

from ... import defaults
from ...data.corpus import Corpus
from ...data.encoding import Encoder
from ...errors import InputError
from ...ghost import Asked, context_of
from ...models.evaluation import evaluating
from ...models.loading import LoadOptions, sequence_length
from ...models.merging import merged
from ...output.tables import table
from ...output.text import number
from ...processes import on_first_process
from ...reference.swap import explicit_softmax
from ...saved.wrapping import disabled
from ...training import refit as refitting
from ...training.arguments import sequences_a_step
from ...training.card import write_card
from ...training.job import Job
from ...training.options import TrainOptions
from ...training.penalty import penalised
from ...training.trainer import Objective
from ..outliers import measure
from ..refit import held_out_perplexity
from .samples import SAMPLES_FILE, write_samples
from .teacher import Teacher

log = logging.getLogger(__name__)
ON_REAL_TEXT = "perplexity_real_text"
_IN_THE_CARD = f"perplexity {ON_REAL_TEXT} max_inf_norm block_kurtosis first_token_attention ghost_attention".split()
_HUGE_SCORE = 1000  # most models stay near 100
QUALITY_LIMIT = 0.03  # of perplexity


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
    """Train a model to use the ghost as its attention sink, and save it in `output_dir`.

    The arguments are the command's options; `overrides` is `--set`. Without `data`, the model samples its own.
    Returns `{"before", "after", "warnings"}`; the first two are as from `outliers`, on held-out text.
    """
    options, loading = TrainOptions.among(locals()), LoadOptions.among(locals())
    with Job.open("handover", output_dir, options, loading) as job:
        source = loading.open(name_or_path)
        n = loading.ghosts(source)
        if source.record and source.record.sinks:
            raise InputError(f"{source.name} is an export with sinks. Hand its source over, and export that.")
        if (source.saved_n and n != source.saved_n) or (lora and source.adapter):
            raise InputError(
                f"{source.name} is its own teacher, so its ghosts cannot change, nor can it have two adapters."
            )
        refit = refit and job.folder.begun.get("refit", True)
        usual = defaults.HANDOVER if refit else defaults.HANDOVER_WITHOUT_REFIT
        job.prepare(source, source.tokenizer(), usual, _schedule)
        return job.earlier_result(n=n, refit=refit) or _hand_over(job)


def _schedule(steps: int) -> dict[str, Any]:
    return {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": steps // 2, "decay_type": "linear"},
        "warmup_steps": steps // 16,
    }


def _hand_over(job: Job) -> dict[str, Any]:
    model = job.model(job.loading)
    for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
        embeddings.requires_grad_(False)  # a short run sees few of the tokens
    _without_dropout(model)
    if job.identity["refit"] and (reason := refitting.obstacle(model)):
        log.info("This model cannot be refitted, so training has to move its sink: %s.", reason)
        job.plan(defaults.HANDOVER_WITHOUT_REFIT, _schedule)
        job.identity |= {"refit": False, "lr": job.options.lr, "steps": job.options.steps}
    elif job.identity["refit"] and (largest := _largest_score(model, job.tokenizer)) > _HUGE_SCORE:
        job.plan(defaults.HANDOVER_OF_HUGE_SCORES, _schedule)
        log.info("Attention scores reach %.0f and magnify each step, so --lr is %g.", largest, job.options.lr)
        job.identity |= {"lr": job.options.lr}
    teacher = Teacher(model, shares_weights=job.options.lora, has_ghost=bool(job.source.saved_n))
    if job.options.data is None:
        job.use(_samples(job, teacher))
    objective = penalised(teacher.divergence, model, job.options.penalty)
    if job.identity["refit"] and not job.folder.checkpoints.latest():
        _refit(job, model, teacher, objective)
    run = job.trainer(model, objective)
    # A model's own samples flatter it, so without data it is also scored on text that people wrote.
    is_sampled = job.options.data is None and job.options.eval_data is None
    real_text = job.read(None, job.options.eval_tokens, as_given=False) if is_sampled else None
    with teacher.teaching() as original:
        before = _scores(original, job, real_text)
    run.train_or_resume()
    run.stage()
    model = run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)
    if job.options.lora:  # it is saved by now, and to measure it unmerged would copy every layer
        model = merged(model, may_add_biases=True)
    after = _scores(model, job, real_text)
    run.require_finite(after["perplexity"], "held-out perplexity")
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
    return scores | {ON_REAL_TEXT: real_text and held_out_perplexity(model, real_text)}


def _without_dropout(model: nn.Module) -> None:
    """The teacher has none, so the student would spend its steps making up for the noise. Its config keeps it."""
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


def _refit(job: Job, model: Any, teacher: Teacher, objective: Objective) -> None:
    def loss() -> float:
        batch = {name: tensor.to(model.device) for name, tensor in next(job.data.batches(4)).items()}
        with evaluating(model), torch.no_grad():
            return objective(model, batch).item()

    log.info("Refitting the layers")
    options = {"special_ids": job.tokenizer.all_special_ids, "teacher_has_ghost": teacher.has_ghost}
    outcome = refitting.refit_if_better(model, job.data, loss, scratch=job.scratch(), **options)
    advice = "" if outcome.is_kept else ", so the refit was undone. Try --no-refit"
    log.info("The loss went from %.4f to %.4f%s.", outcome.before, outcome.after, advice)


def warnings_for(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    warnings = []
    first, ghost = after["first_token_attention"], after["ghost_attention"]
    if not first <= min(before["first_token_attention"] / 2, ghost):
        warnings.append(f"The sink did not move: the first token gets {first:.2f} of attention, the ghost {ghost:.2f}.")
    for key, name in (("perplexity", "held-out perplexity"), (ON_REAL_TEXT, "perplexity on real text")):
        if before.get(key) and not (rise := after[key] / before[key] - 1) <= QUALITY_LIMIT:
            warnings.append(f"Quality fell: {name} rose by {rise:.1%}.")
    return warnings
