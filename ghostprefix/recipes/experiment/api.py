"""`experiment`: train each seed's two arms, and measure them as they go."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ... import defaults
from ...errors import InputError, require_extra
from ...ghost import Asked, N, check_n, checked_n, find_backbones, learned_in
from ...models.loading import LoadOptions
from ...options import require_finite, require_whole
from ...output.files import json_ready, write_json
from ...saved.record import formula
from ...training.job import Job
from ...training.options import TrainOptions
from ..outliers import measure
from . import analysis, backcopy, plots, report
from .start import NewModel, Start

log = logging.getLogger(__name__)
FORMAT = 1  # of results.json
INTERVALS = {"text": 4, "backcopy": 25}  # between measurements
LEARNED_ARM = "learned"
_ENTRY = "measured"


def experiment(
    output_dir: str | PathLike[str],
    data: str | PathLike[str] | None = None,
    *,
    task: str = defaults.EXPERIMENT_TASK,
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
    weight_decay: float | None = None,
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
    overrides = _with_weight_decay(overrides, weight_decay)
    options, loading, new = TrainOptions.among(locals()), LoadOptions.among(locals()), NewModel.among(locals())
    require_whole(1, seeds=seeds)
    if loading.dtype_or(torch.float32) != torch.float32:
        raise InputError("the weights train in float32. For mixed precision, use --set bf16=true.")
    is_text = task == "text"
    if not is_text and (data or eval_data or origin or vocab_size != defaults.EXPERIMENT_VOCAB_SIZE):
        raise InputError(
            "--task backcopy makes its own data and model. Leave out DATA, --eval-data, --from and --vocab-size."
        )
    for package in ("matplotlib", "scipy"):
        require_extra(package, "train,plot", "experiment")
    with Job.open("experiment", output_dir, options, loading) as job:
        start = Start.of(new, loading, options)
        loading.require_support(start.source)
        others = [(1, True) if arm == LEARNED_ARM else (checked_n(arm), False) for arm in also]
        for its_n, learns in others:
            check_n(find_backbones(start.source.skeleton()), its_n, learn_n=learns)
        if is_text:
            usual = defaults.EXPERIMENT_FROM_WEIGHTS if start.source.is_saved else defaults.EXPERIMENT
            job.prepare(start.source, start.tokenizer, usual, reads_built_in_text=True)
        else:
            _prepare_backcopy(job, start)
        sizes = {"tokens": job.data.tokens, "held_out_tokens": job.held_out.tokens}
        own = {"n": loading.n or 1, "also": others, "seeds": seeds, "task": task}
        own["weight_decay"] = job.arguments.weight_decay
        return job.earlier_result(**own, **start.identity(), **sizes) or _compare(job, start, others)


def _with_weight_decay(overrides: dict[str, Any] | None, weight_decay: float | None) -> dict[str, Any] | None:
    if weight_decay is None:
        return overrides
    require_finite("weight-decay", weight_decay, may_be_zero=True)
    if (overrides or {}).get("weight_decay", weight_decay) != weight_decay:
        raise InputError("--weight-decay and --set weight_decay contradict each other. Give one.")
    return (overrides or {}) | {"weight_decay": weight_decay}


def _prepare_backcopy(job: Job, start: Start) -> None:
    require_whole(4, seq_len=(length := job.asked.seq_len or defaults.BACKCOPY.seq_len))
    with tempfile.TemporaryDirectory() as folder:
        job.asked = replace(job.asked, data=backcopy.write_sequences(Path(folder, "backcopy.json"), length))
        job.prepare(start.source, start.tokenizer, defaults.BACKCOPY, backcopy.schedule)


def _compare(job: Job, start: Start, others: list[tuple[N, bool]]) -> dict[str, Any]:
    job.start()
    runs, more = [], {f"ghost{index}": arm for index, arm in enumerate(others, 2)}
    arms = {"stock": (0, False), "ghost": (job.loading.n or 1, job.identity["learn_n"]), **more}
    for seed in range(job.options.seed, job.options.seed + job.identity["seeds"]):
        for arm, (n, learns) in arms.items():
            log.info("Seed %d, %s", seed, report.arm_name(n, learns))
            with job.part(f"seed-{seed}-{arm}", seed=seed, n=json_ready(n), learn_n=learns) as part:
                result = part.own_result() or _train(part, start.model(seed, n, learns))
                runs.append({"seed": seed, "arm": arm, **result})
    is_text = job.identity["task"] == "text"
    metrics = analysis.METRICS if is_text else analysis.BACKCOPY_METRICS
    compared = partial(analysis.compare, runs, comparisons=1 + len(more), metrics=metrics)
    summary: dict[str, Any] = {"format": FORMAT, "settings": job.identity, **compared("ghost")}
    summary["also"] = [{"arm": arm, "name": formula(*setting), **compared(arm)} for arm, setting in more.items()]
    learning = (arm for arm, (_, learns) in arms.items() if learns)
    summary["learned_n"] = {arm: [run.get("learned_n", []) for run in runs if run["arm"] == arm] for arm in learning}
    if not is_text:
        summary["perfect_loss"] = backcopy.perfect_loss(job.held_out)
        summary["ghost_attention"] = [
            run["measurements"][-1]["ghost_attention"] for run in runs if run["arm"] == "ghost"
        ]
    return job.publish(summary, partial(_write_report, summary, runs))


def _write_report(summary: dict[str, Any], runs: list[dict[str, Any]], folder: Path) -> None:
    write_json(folder / "results.json", {**summary, "runs": runs})
    plot = plots.plot_text if summary["settings"]["task"] == "text" else plots.plot_backcopy
    plot(runs, report.arm_names(summary["settings"]), folder / "figure.png")
    (folder / "report.md").write_text(report.markdown(summary), encoding="utf-8")


def _train(job: Job, model: Any) -> dict[str, Any]:
    run, task = job.trainer(model), job.identity["task"]
    measured = partial(measure, model, job.tokenizer) if task == "text" else partial(backcopy.measure, model)
    run.add_callback(_Measuring(partial(measured, job.held_out), INTERVALS[task]))
    run.train_or_resume()
    history = run.state.log_history
    measurements = [entry[_ENTRY] for entry in history if _ENTRY in entry]
    run.require_finite(measurements[-1]["perplexity"], "held-out perplexity")
    losses = [{"step": entry["step"], "loss": entry["loss"]} for entry in history if "loss" in entry]
    result = {"losses": losses, "measurements": measurements}
    result["learned_n"] = [log_n.exp().tolist() for log_n in learned_in(model).values()]
    run.stage()
    return job.publish(
        result | ({} if task == "text" else {"attention_map": backcopy.attention_map(model, job.held_out)})
    )


class _Measuring(TrainerCallback):
    """Keeps its figures in the Trainer's history, which checkpoints save and restore."""

    def __init__(self, measure: Callable[[], dict[str, Any]], intervals: int) -> None:
        self.measure, self.intervals = measure, intervals

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self.on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        if step in {state.max_steps * part // self.intervals for part in range(self.intervals + 1)}:
            state.log_history.append({"step": step, _ENTRY: {"step": step, **self.measure()}})
