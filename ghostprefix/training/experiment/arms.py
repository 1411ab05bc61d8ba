"""`experiment`: train each seed's two arms, and measure them as they go."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ...errors import InputError, imported
from ...ghost import check_n, checked_n, find_backbones, learned_in
from ...measuring.measure import measure
from ...options import BACKCOPY, EXPERIMENT, EXPERIMENT_FROM_WEIGHTS, Experiment, Json, takes
from ...output.figures import shown_in_notebooks
from ...output.files import write_json
from ...randomness import keeping_random_state
from ...saving.record import formula
from ..job import Job
from . import analysis, backcopy, plots, report
from .start import HEAD_WIDTH, Start

log = logging.getLogger(__name__)
FORMAT = 1  # of results.json
INTERVALS = {"text": 4, "backcopy": 25}  # between measurements
LEARNED_ARM = "learned"
_ENTRY = "measured"


@takes(Experiment)
@keeping_random_state(seeds=True)
def experiment(options: Experiment) -> Json:
    """Train matched pairs of models, with and without the ghost, and compare them.

    The folder gets the models, `results.json`, `figure.png` and `report.md`. By default each run takes 200 steps of 8
    sequences of 128 tokens, at a learning rate of 3e-3. docs/experiment.md has the defaults for backcopy.

    Returns:
        A dictionary, as `--json` prints it, with the `verdict`, the `comparison` for each metric and the `settings`. A
        notebook shows it as a table and a figure.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n.
        ValueError: A name, a file or an option cannot be used.
        RuntimeError: The loss was not finite.

    Example:
        >>> ghostprefix.experiment("trial", task="backcopy")["verdict"]
    """
    _require_sense(options)
    for package in ("matplotlib", "scipy"):
        imported(package, "train,plot", "experiment")
    if options.weight_decay is not None:
        options = replace(options, overrides=(options.overrides or {}) | {"weight_decay": options.weight_decay})
    with Job.open(options) as job:
        start = Start(options, job.loading)
        job.loading.require_support(start.source)
        others = [(1, True) if arm == LEARNED_ARM else (checked_n(arm), False) for arm in options.also]
        for n, learns in others:
            check_n(find_backbones(start.source.skeleton()), n, learn_n=learns)
        if options.task == "text":
            job.prepare(start.source, start.tokenizer, EXPERIMENT_FROM_WEIGHTS if start.source.is_saved else EXPERIMENT)
        else:
            job.asked = replace(options, data=backcopy.rows(options.seq_len or BACKCOPY.seq_len))
            job.prepare(start.source, start.tokenizer, BACKCOPY, backcopy.schedule)
        result = job.earlier_result(
            n=job.loading.n or 1,
            also=others,
            seeds=options.seeds,
            task=options.task,
            weight_decay=job.arguments.weight_decay,
            tokens=job.data.tokens,
            held_out_tokens=job.held_out.tokens,
            **start.identity(),
        )
        result = result or _compare(job, start)
    figure = job.folder.path.resolve() / "figure.png"
    return shown_in_notebooks(result, report.text, lambda _: figure.read_bytes() if figure.is_file() else None)


def _require_sense(options: Experiment) -> None:
    """Raise if options contradict each other."""
    if options.dtype not in ("auto", "float32", torch.float32):
        raise InputError("the weights train in float32. For mixed precision, use --set bf16=true.")
    if options.origin and (options.layers or options.width):
        raise InputError("--layers and --width size a new LLaMA, and --from has a size of its own.")
    if (options.width or 0) % HEAD_WIDTH:
        raise InputError(f"--width must be a multiple of {HEAD_WIDTH}, the width of a head, not {options.width}.")
    if options.weight_decay not in (None, (options.overrides or {}).get("weight_decay", options.weight_decay)):
        raise InputError("--weight-decay and --set weight_decay contradict each other. Give one.")
    has_text = options.data or options.eval_data or options.origin or options.vocab_size != Experiment.vocab_size
    if options.task == "backcopy" and has_text:
        raise InputError(
            "--task backcopy makes its own data and model. Leave out DATA, --eval-data, --from and --vocab-size."
        )


def _compare(job: Job, start: Start) -> Json:
    job.start()
    if job.identity["seeds"] < analysis.LEAST_SEEDS:
        log.warning("No difference can be told from chance with fewer than %d --seeds.", analysis.LEAST_SEEDS)
    runs, arms = [], report.arms_of(job.identity)
    for seed in range(job.options.seed, job.options.seed + job.identity["seeds"]):
        for arm, (n, learns) in arms.items():
            log.info("Seed %d, %s", seed, report.arm_name(n, learns))
            with job.part(f"seed-{seed}-{arm}", seed=seed, n=n, learn_n=learns) as part:
                result = part.folder.result or _train(part, start.model(seed, n and checked_n(n), learns))
                runs.append({"seed": seed, "arm": arm, **result})
    is_text = job.identity["task"] == "text"
    metrics = analysis.METRICS if is_text else analysis.BACKCOPY_METRICS
    compared = partial(analysis.compare, runs, comparisons=len(arms) - 1, metrics=metrics)
    summary: Json = {"format": FORMAT, "settings": job.identity, **compared("ghost")}
    summary["also"] = [{"arm": arm, "name": formula(*setting), **compared(arm)} for arm, setting in [*arms.items()][2:]]
    learning = (arm for arm, (_, learns) in arms.items() if learns)
    summary["learned_n"] = {arm: [run.get("learned_n", []) for run in runs if run["arm"] == arm] for arm in learning}
    if not is_text:
        summary["perfect_loss"] = backcopy.perfect_loss(job.held_out)
        summary["ghost_attention"] = [
            run["measurements"][-1]["ghost_attention"] for run in runs if run["arm"] == "ghost"
        ]
    return job.publish(summary, partial(_write_report, summary, runs))


def _write_report(summary: Json, runs: list[Json], folder: Path) -> None:
    write_json(folder / "results.json", {**summary, "runs": runs})
    plot = plots.plot_text if summary["settings"]["task"] == "text" else plots.plot_backcopy
    plot(runs, report.arm_names(summary["settings"]), folder / "figure.png")
    (folder / "report.md").write_text(report.markdown(summary), encoding="utf-8")


def _train(job: Job, model: Any) -> Json:
    task = job.identity["task"]
    measured = partial(measure, model, job.tokenizer) if task == "text" else partial(backcopy.measure, model)
    run = job.train(model, None, _Measuring(partial(measured, job.held_out), INTERVALS[task]))
    history = run.state.log_history
    measurements = [entry[_ENTRY] for entry in history if _ENTRY in entry]
    run.require_finite(measurements[-1]["perplexity"], "held-out perplexity")
    losses = [{"step": entry["step"], "loss": entry["loss"]} for entry in history if "loss" in entry]
    result: Json = {"losses": losses, "measurements": measurements}
    result["learned_n"] = [log_n.exp().tolist() for log_n in learned_in(model).values()]
    if task == "backcopy":
        result["attention_map"] = backcopy.attention_map(model, job.held_out)
    run.stage()
    return job.publish(result)


class _Measuring(TrainerCallback):
    """Measures the model at even intervals, into the Trainer's history, which checkpoints save and restore."""

    def __init__(self, measure: Callable[[], Json], intervals: int) -> None:
        self.measure, self.intervals = measure, intervals

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self.on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        if step in {state.max_steps * part // self.intervals for part in range(self.intervals + 1)}:
            state.log_history.append({"step": step, _ENTRY: {"step": step, **self.measure()}})
