"""Train each seed's two arms, and measure them as they go."""

import logging
from dataclasses import asdict, replace
from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback

from ..data.corpus import Corpus
from ..measurement.api import measure
from ..storage import write_json
from ..training.folder import RunFolder
from ..training.settings import Settings
from ..training.trainer import Run
from . import analysis, report
from .start import Start

log = logging.getLogger(__name__)
FORMAT = 1
INTERVALS = 4  # between measurements
_ENTRY = "measured"


def run_experiment(
    start: Start, data: Corpus, held_out: Corpus, folder: RunFolder, settings: Settings, *, seeds: int, n: int
) -> dict[str, Any]:
    arguments = settings.arguments(folder, start.loader.device, len(data))
    start.loader.require_support(start.source, allow_untested=start.allow_untested)
    skeleton = start.source.skeleton()
    identity = {
        "model": start.source.location if start.has_weights else f"new {start.source.config.model_type}",
        "parameters": skeleton.num_parameters(),
        "command": "experiment",
        "n": n,
        "seeds": seeds,
        "data": data.digest,
        "held-out data": held_out.digest,
        "tokens": data.tokens,
        "held_out_tokens": held_out.tokens,
        "processes": arguments.world_size,
        **asdict(settings),
    }
    if (result := folder.earlier_result(identity)) is not None:
        return result
    with PartialState().main_process_first():
        if arguments.should_save:
            folder.start(identity)

    runs = []
    for seed in range(settings.seed, settings.seed + seeds):
        for arm, ghosts in {"stock": 0, "ghost": n}.items():
            log.info("Seed %d, %s", seed, arm)
            arm_folder = RunFolder(folder.path / f"seed-{seed}-{arm}", resume=True)
            result = arm_folder.result or _train(
                start, data, held_out, arm_folder, replace(settings, seed=seed), ghosts
            )
            runs.append({"seed": seed, "arm": arm, **result})
    results = {"format": FORMAT, "settings": identity, **analysis.compare(runs), "runs": runs}
    if arguments.should_save:
        write_json(folder.path / "results.json", results)
        report.plot(runs, folder.path / "figure.png")
        (folder.path / "report.md").write_text(report.markdown(results), encoding="utf-8")
        folder.finish({key: value for key, value in results.items() if key != "runs"})
    return results


def _train(
    start: Start, data: Corpus, held_out: Corpus, folder: RunFolder, settings: Settings, n: int
) -> dict[str, Any]:
    arguments = settings.arguments(folder, start.loader.device, len(data))
    model = start.model(settings.seed, n)
    run = Run(model, arguments, folder, tokenizer=start.tokenizer, data=data, held_out=held_out)
    run.add_callback(_Measuring(model, start.tokenizer, held_out))
    run.train_or_resume({"n": n, **asdict(settings)})
    history = run.state.log_history
    measurements = [entry[_ENTRY] for entry in history if _ENTRY in entry]
    run.require_finite(measurements[-1]["perplexity"], "held-out perplexity")
    losses = [{"step": entry["step"], "loss": entry["loss"]} for entry in history if "loss" in entry]
    run.stage()
    return run.publish({"losses": losses, "measurements": measurements})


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
