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
from ...output.notebook import shown_in_notebooks
from ...randomness import keeping_random_state
from ...training.job import Job
from ...training.options import TrainOptions
from ...wrapping.record import formula
from ..outliers import measure
from . import analysis, backcopy, plots, report
from .start import NewModel, Start

log = logging.getLogger(__name__)
FORMAT = 1  # of results.json
INTERVALS = {"text": 4, "backcopy": 25}  # between measurements
LEARNED_ARM = "learned"
_ENTRY = "measured"


@keeping_random_state(seeds=True)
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

    The folder gets the models, `results.json`, `figure.png` and `report.md`.

    Args:
        output_dir: A new or empty folder for the result.
        data: The text to train on. The default is Python's reference text.
        task: "text" learns `data`. "backcopy" is a toy task on which a sink grows in seconds.
        origin: Weights or a `config.json` to start from, in place of a new small LLaMA. This is `--from`.
        seeds: The number of pairs. It takes at least 3 to tell a difference from chance.
        layers: The new model's depth. The default is 4, or 1 for backcopy.
        width: The new model's width, a multiple of 32. The default is 128, or 32 for backcopy.
        vocab_size: The size of the tokenizer that is trained on `data`.
        n: The n of the arm that has the ghost. The default is 1.
        learn_n: Give each head an n to train, as in `wrap`.
        also: More arms, each an n or "learned".
        steps: The number of optimizer steps. The default is 200, or 1,500 for backcopy.
        seq_len: The tokens in a sequence. The default is 128, or 32 for backcopy.
        batch_size: The sequences in a step, on each device. The default is 8, or 16 for backcopy.
        lr: The peak learning rate. The default is 3e-3, 1e-4 from weights, or 2e-2 for backcopy.
        weight_decay: The weight decay. The default is 0, or 0.2 for backcopy.
        eval_data: The text to score on. The default is the last 5% of `data`.
        eval_tokens: About how many tokens to score at most.
        text_column: The column of `data` to read as plain text.
        encoding: The encoding of text files, if it is not UTF-8.
        overrides: Other fields of `TrainingArguments`. This is `--set`.
        seed: The first pair's seed.
        resume: Continue the run in `output_dir`, if there is one.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        dtype: The type of the weights, which has to be float32.
        device: The device to run on, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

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
        result = job.earlier_result(**own, **start.identity(), **sizes) or _compare(job, start, others)
    figure = job.folder.path.resolve() / "figure.png"
    return shown_in_notebooks(result, report.text, lambda _: figure.read_bytes() if figure.is_file() else None)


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
    if job.identity["seeds"] < analysis.LEAST_SEEDS:
        log.warning("No difference can be told from chance with fewer than %d --seeds.", analysis.LEAST_SEEDS)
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
