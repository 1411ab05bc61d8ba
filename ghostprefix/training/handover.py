"""`handover`: refit a model and save it. If that is asked for or needed, also distil it from the stock model."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from ..api import disabled
from ..data.corpus import Batch, Corpus
from ..data.encoding import Encoder
from ..data.masking import MASKED_SHARE
from ..errors import InputError, UnsupportedModelError
from ..ghost import context_of, is_decoder, is_encoder
from ..loading.loader import sequence_length
from ..loading.merging import merged
from ..loading.source import Source
from ..measuring.measure import measure
from ..options import (
    HANDOVER,
    HANDOVER_OF_HUGE_SCORES,
    HANDOVER_WITHOUT_REFIT,
    SEQ_LEN,
    SET_BY,
    Handover,
    Json,
    takes,
)
from ..output.progress import on_first_process, progress
from ..output.text import number, table
from ..randomness import keeping_random_state
from ..refitting.refit import QUALITY_LIMIT
from ..running import evaluating, logits_for, scores_of
from ..verification.reference.swap import explicit_softmax
from .arguments import sequences_a_step
from .job import Job
from .report import SINK_STAYED, write_run_card
from .samples import SAMPLES_FILE, write_samples

log = logging.getLogger(__name__)
ON_REAL_TEXT = "perplexity_real_text"
_IN_THE_CARD = f"perplexity {ON_REAL_TEXT} max_inf_norm block_kurtosis first_token_attention ghost_attention".split()
_HUGE_SCORE = 1000  # most models stay near 100
_OF_TRAINING = ("lr", "batch_size", "steps", "penalty")


class Teacher:
    """The model as it was before training.

    Under LoRA it is the student's own weights with the adapter off, so nothing is held twice.
    """

    def __init__(self, student: Any, *, shares_weights: bool, has_ghost: bool) -> None:
        self.model = student if shares_weights else copy.deepcopy(student).requires_grad_(False)
        self.shares_weights, self.has_ghost = shares_weights, has_ghost

    @contextmanager
    def teaching(self) -> Iterator[Any]:
        with ExitStack() as stack:
            if self.shares_weights:
                stack.enter_context(self.model.disable_adapter())
            if not self.has_ghost:
                stack.enter_context(disabled(self.model))
            stack.enter_context(evaluating(self.model))
            stack.enter_context(torch.no_grad())
            yield self.model

    def divergence(self, student: Any, batch: Batch) -> Tensor:
        """Return the mean over tokens of KL(teacher || student)."""
        with self.teaching() as teacher:
            expected = logits_for(teacher, batch).float().log_softmax(-1)
        actual = logits_for(student, batch).float().log_softmax(-1)
        by_token = F.kl_div(actual, expected, reduction="none", log_target=True).sum(-1)
        mask = batch.get("attention_mask")
        return by_token.mean() if mask is None else by_token[mask.bool()].mean()


@takes(Handover)
@keeping_random_state(seeds=True)
def handover(options: Handover) -> Json:
    """Refit a model, so that the ghost does its attention sink's work, and save it.

    It is also trained to match the stock model if `steps` is given, or if the refit cannot do the job. By default
    that takes 48 steps of 4 sequences of 96 tokens, on the model's own samples. docs/refit.md has the other defaults.
    A text encoder is only refitted.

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
    with Job.open(options) as job:
        source, begun = job.loading.open(options.name_or_path), job.folder.begun
        n = job.loading.ghosts(source)
        if source.record and source.record.sinks:
            raise InputError(f"{source.name} is an export with sinks. Run `handover` on its source, and export that.")
        if (source.saved_n and n != source.saved_n) or (options.lora and source.adapter):
            raise InputError(
                f"{source.name} is its own teacher, so its ghosts cannot change, nor can it have two adapters."
            )
        refit = options.refit and begun.get("refit", True)
        asks_for_steps = options.steps or set(SET_BY["steps"]).intersection(options.overrides or ())
        trains = bool(asks_for_steps or not refit or (begun and begun.get("trains", True)))
        if is_encoder(source.config) and (trains or options.lora or not n or source.saved_n):
            raise InputError(
                f"{source.name} is an encoder, which is refitted from stock and not trained. Leave out --steps, "
                "--lora, --no-refit and --no-ghost."
            )
        usual = HANDOVER if refit else HANDOVER_WITHOUT_REFIT
        if is_encoder(source.config) and source.skeleton().main_input_name != "input_ids":
            raise InputError(
                f"{source.name} reads no text. In Python, call `ghostprefix.refit(model, inputs=(images,))`."
            )
        job.prepare(source, source.tokenizer(), usual if trains else usual._replace(seq_len=SEQ_LEN), _schedule)
        return job.earlier_result(n=n, refit=refit, trains=trains) or _hand_over(job)


def _hand_over(job: Job) -> Json:
    model, is_new = job.model(), not job.folder.checkpoints.latest()
    refitting = job.refit(model) if is_new and job.identity["refit"] and job.loading.refits(job.source) else {}
    is_refitted = refitting.get("kept", False)
    if not (is_refitted or is_decoder(model)):
        raise UnsupportedModelError(
            f"{job.source.name} gets no refit, because {refitting['reason']}. Nothing is saved."
        )
    if not is_decoder(model):
        _keep_the_pooler(model, job.source)
    if not job.identity["trains"]:
        if is_refitted and (result := _publish_if_the_refit_is_enough(job, model)):
            return result
        job.prepare(job.source, job.tokenizer, HANDOVER, _schedule)
        job.earlier_result(n=job.identity["n"], refit=True, trains=True)
    if is_new:
        _plan(job, model, is_refitted)
    return _distil(job, model)


def _keep_the_pooler(model: Any, source: Source) -> None:
    """Give a masked language model the pooler that its checkpoint has, and that a classifier would start from."""
    if getattr(model.base_model, "pooler", True) is None and source.adapter is None:
        whole, report = AutoModel.from_pretrained(
            source.name, output_loading_info=True, dtype=model.dtype, **source.hub
        )
        if not report["missing_keys"]:
            model.base_model.pooler = whole.pooler.to(model.device)


def _publish_if_the_refit_is_enough(job: Job, model: Any) -> Json | None:
    real_text = _real_text(job)
    measured = partial(measure, model, job.tokenizer, real_text or job.held_out, shows_progress=True)
    with disabled(model):
        before = measured()
    after = measured()
    if is_decoder(model) and (warnings := warnings_for(before, after)):
        log.info("%s Training follows.", " ".join(warnings))
        return None
    for scores in (before, after):
        scores[ON_REAL_TEXT] = real_text and scores["perplexity"]
    job.identity = {name: value for name, value in job.identity.items() if name not in _OF_TRAINING}
    job.start()
    with progress("saving"):
        return _publish(job, before, after, model, job.tokenizer)


def _plan(job: Job, model: Any, is_refitted: bool) -> None:
    """Choose the steps and the learning rate by what the refit has left to do."""
    if not is_refitted:
        log.info("There is no refit, so training has to move the sink.")
        job.plan(HANDOVER_WITHOUT_REFIT, _schedule)
    elif _largest_score(model, job.tokenizer) > _HUGE_SCORE:
        job.plan(HANDOVER_OF_HUGE_SCORES, _schedule)
        log.info("Attention scores pass %d and magnify each step, so --lr is %g.", _HUGE_SCORE, job.options.lr)
    job.identity |= {"refit": is_refitted, "lr": job.options.lr, "steps": job.options.steps}


def _distil(job: Job, model: Any) -> Json:
    for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
        embeddings.requires_grad_(False)  # a short run sees few of the tokens
    _without_dropout(model)
    teacher = Teacher(model, shares_weights=job.options.lora, has_ghost=bool(job.source.saved_n))
    real_text = _real_text(job)

    def scores(scored: Any) -> Json:
        found = measure(scored, job.tokenizer, job.held_out, shows_progress=True)
        return found | {ON_REAL_TEXT: real_text and scores_of(scored, real_text).perplexity}

    with teacher.teaching() as original:
        if job.options.data is None:
            job.use(_samples(job, original))
        before = scores(original)
    run = job.train(model, teacher.divergence)
    run.stage()
    # It is saved by now, and to measure an adapter unmerged would copy every layer.
    after = scores(merged(run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False), may_add_biases=True))
    run.require_finite(after["perplexity"], "held-out perplexity")
    return _publish(job, before, after)


def _real_text(job: Job) -> Corpus | None:
    """Return text that people wrote, if the user gave none. A model's own samples would flatter it."""
    return None if job.options.data or job.options.eval_data else job.read(None, None, job.options.eval_tokens)


def _publish(job: Job, before: Json, after: Json, *unsaved: Any) -> Json:
    warnings = warnings_for(before, after, is_an_encoder=is_encoder(job.source.config))
    rows = [[key, number(before[key]), number(after[key])] for key in _IN_THE_CARD]

    def write(folder: Path) -> None:
        for each in unsaved:
            each.save_pretrained(folder)
        write_run_card(job, "\n".join([table([["held out", "before", "after"], *rows]), *warnings]), folder)

    result = {"before": before | {"name": "before"}, "after": after | {"name": "after"}, "warnings": warnings}
    return job.publish(result, write)


def _schedule(steps: int) -> Json:
    return {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": steps // 2, "decay_type": "linear"},
        "warmup_steps": steps // 16,
    }


@torch.no_grad()
def _largest_score(model: Any, tokenizer: Any) -> float:
    seen: list[float] = []
    ids = torch.tensor([Encoder(tokenizer).started("It was late, and the harbour was quiet.")], device=model.device)
    observing = explicit_softmax(model, 0, lambda _, scores, weights: seen.append(scores.amax(-1).abs().max().item()))
    with evaluating(model), disabled(model), observing:
        model(input_ids=ids[:, : context_of(model.config)], use_cache=False)
    return max(seen)


def _without_dropout(model: nn.Module) -> None:
    """Turn the student's dropout off, which the teacher lacks. Its config keeps the setting."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or isinstance(module, nn.Dropout)):
                setattr(module, name, 0.0)


def _samples(job: Job, model: Any) -> Corpus:
    path, options = job.folder.path / SAMPLES_FILE, job.options

    def sample() -> None:
        if not path.exists():
            tokens = job.arguments.max_steps * sequences_a_step(job.arguments) * job.seq_len
            tokens += options.eval_tokens if options.eval_data is None else 0
            log.info("Sampling %s tokens to train on", f"{tokens:,}")
            two_sequences = 2 * job.seq_len - 1 - len(Encoder(job.tokenizer).start)  # with an end of text, and each BOS
            length = sequence_length(None, job.source.context, default=two_sequences)
            write_samples(model, path, job.tokenizer, tokens=tokens, length=length, seed=options.seed)

    job.start()
    on_first_process(sample)
    return job.read(path)


def warnings_for(before: Json, after: Json, *, is_an_encoder: bool = False) -> list[str]:
    warnings = []
    first, ghost = after["first_token_attention"], after["ghost_attention"]
    limit = ghost if before["n"] else min(before["first_token_attention"] / 2, ghost)
    if not (
        first <= limit or is_an_encoder
    ):  # whose sinks are elsewhere, and whose refit is kept only if its outliers go
        warnings.append(f"{SINK_STAYED}: the first token gets {first:.2f} of attention, the ghost {ghost:.2f}.")
    most_rise = QUALITY_LIMIT / MASKED_SHARE**0.5 if is_an_encoder else QUALITY_LIMIT  # fewer tokens are scored
    for key, name in (("perplexity", "held-out perplexity"), (ON_REAL_TEXT, "perplexity on real text")):
        rise = after[key] / before[key] - 1 if before.get(key) else 0
        if not rise <= most_rise:
            warnings.append(f"Quality fell: {name} rose by {rise:.1%}.")
    return warnings
