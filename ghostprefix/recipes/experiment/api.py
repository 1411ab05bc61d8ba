"""`experiment`: train each seed's two arms, and measure them as they go."""

import logging
from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ... import defaults
from ...data.corpus import Corpus
from ...errors import InputError, require_extra
from ...ghost import Asked, N, check_n, checked_n, find_backbones
from ...models.loading import LoadOptions
from ...options import require_whole
from ...output.files import json_ready, write_json
from ...saved.record import formula
from ...training.job import Job
from ...training.options import TrainOptions
from ..outliers import measure
from . import analysis, report
from .start import NewModel, Start

log = logging.getLogger(__name__)
FORMAT = 1  # of results.json
INTERVALS = 4  # between measurements
LEARNED_ARM = "learned"
_ENTRY = "measured"


def experiment(
    output_dir: str | PathLike[str],
    data: str | PathLike[str] | None = None,
    *,
    origin: str | PathLike[str] | None = None,
    seeds: int = defaults.EXPERIMENT_SEEDS,
    layers: int | None = None,
    width: int | None = None,
    vocab_size: int = defaults.EXPERIMENT_VOCAB_SIZE,
    n: Asked = None,
    learn_n: bool | None = None,
    also: Sequence[Asked | str] = (),
    steps: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    eval_data: str | PathLike[str] | None = None,
    eval_tokens: int = defaults.EXPERIMENT.eval_tokens,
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
    """Train matched pairs of models, with and without the ghost, and compare them.

    The arguments are the command's options; `origin` is `--from`, and `overrides` is `--set`. Each of `also` is an
    n, or "learned", for one more arm. Returns what `--json` prints. Each run's measurements are in `results.json` in
    `output_dir`.
    """
    options, loading, new = TrainOptions.among(locals()), LoadOptions.among(locals()), NewModel.among(locals())
    require_whole(1, seeds=seeds)
    if loading.dtype_or(torch.float32) != torch.float32:
        raise InputError("the weights train in float32. For mixed precision, use --set bf16=true.")
    for package in ("matplotlib", "scipy"):
        require_extra(package, "train,plot", "experiment")
    with Job.open("experiment", output_dir, options, loading) as job:
        start = Start.of(new, loading, options)
        loading.require_support(start.source)
        others = [(1, True) if arm == LEARNED_ARM else (checked_n(arm), False) for arm in also]
        for its_n, learns in others:
            check_n(find_backbones(start.source.skeleton()), its_n, learn_n=learns)
        usual = defaults.EXPERIMENT_FROM_WEIGHTS if start.source.is_saved else defaults.EXPERIMENT
        job.prepare(start.source, start.tokenizer, usual, reads_built_in_text=True)
        sizes = {"tokens": job.data.tokens, "held_out_tokens": job.held_out.tokens}
        own = {"n": loading.n or 1, "also": others, "seeds": seeds}
        return job.earlier_result(**own, **start.identity(), **sizes) or _compare(job, start, others)


def _compare(job: Job, start: Start, others: list[tuple[N, bool]]) -> dict[str, Any]:
    job.start()
    runs, more = [], {f"ghost{index}": arm for index, arm in enumerate(others, 2)}
    arms = {"stock": (0, False), "ghost": (job.loading.n or 1, job.identity["learn_n"]), **more}
    for seed in range(job.options.seed, job.options.seed + job.identity["seeds"]):
        for arm, (n, learns) in arms.items():
            log.info("Seed %d, %s", seed, arm)
            with job.part(f"seed-{seed}-{arm}", seed=seed, n=json_ready(n), learn_n=learns) as part:
                result = part.own_result() or _train(part, start.model(seed, n, learns))
                runs.append({"seed": seed, "arm": arm, **result})
    summary = {"format": FORMAT, "settings": job.identity, **analysis.compare(runs, "ghost", 1 + len(more))}
    summary["also"] = [
        {"arm": arm, "name": formula(*setting), **analysis.compare(runs, arm, 1 + len(more))}
        for arm, setting in more.items()
    ]
    return job.publish(summary, partial(_write_report, summary, runs))


def _write_report(summary: dict[str, Any], runs: list[dict[str, Any]], folder: Path) -> None:
    write_json(folder / "results.json", {**summary, "runs": runs})
    report.plot(runs, folder / "figure.png")
    (folder / "report.md").write_text(report.markdown(summary), encoding="utf-8")


def _train(job: Job, model: Any) -> dict[str, Any]:
    run = job.trainer(model)
    run.add_callback(_Measuring(model, job.tokenizer, job.held_out))
    run.train_or_resume()
    history = run.state.log_history
    measurements = [entry[_ENTRY] for entry in history if _ENTRY in entry]
    run.require_finite(measurements[-1]["perplexity"], "held-out perplexity")
    losses = [{"step": entry["step"], "loss": entry["loss"]} for entry in history if "loss" in entry]
    run.stage()
    return job.publish({"losses": losses, "measurements": measurements})


class _Measuring(TrainerCallback):
    """Keeps its figures in the Trainer's history, which checkpoints save and restore."""

    def __init__(self, model: Any, tokenizer: Any, corpus: Corpus) -> None:
        self.model, self.tokenizer, self.corpus = model, tokenizer, corpus

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self.on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        if step in {state.max_steps * part // INTERVALS for part in range(INTERVALS + 1)}:
            found = measure(self.model, self.tokenizer, self.corpus)
            state.log_history.append({"step": step, _ENTRY: {"step": step, **found}})
