"""A run's output folder. docs/saving.md has its layout."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from ..ghost import Refit
from ..output.files import write_json, writing
from ..output.folders import LOCK_FILE, RUN_FILE
from ..wrapping.stored import read_refit, write_refit
from .checkpoints import Checkpoints

FORMAT = 4
_LOGS = "runs"  # TensorBoard's, which the Trainer puts beside its checkpoints
_LAST_TO_MOVE = ("config.json", "adapter_config.json")  # without these, a half-moved model cannot be loaded


class RunFolder:
    """A run's state and files. It writes nothing until `start`, and may be opened only while the folder is claimed."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path, self.staging = path, path / ".saving"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.state: dict[str, Any] = {}
        has_run = (path / RUN_FILE).is_file()
        if has_run and resume:
            self.state = self._read_state()
        elif has_run:
            raise InputError(f"{path} already holds a run. Pass --resume to continue it, or choose another folder.")
        elif self._contents() - {self.checkpoints.path.name} or any(self.checkpoints.path.glob("*")):
            raise InputError(f"{path} is not empty, and holds no run to resume. Choose another folder.")

    @property
    def begun(self) -> dict[str, Any]:
        """The settings that the run began with. Empty for a new one."""
        return self.state.get("settings", {})

    @property
    def result(self) -> dict[str, Any] | None:
        """What the run returned, or None until it has finished."""
        return self.state.get("result")

    def start(self, settings: dict[str, Any], schedule: dict[str, Any]) -> None:
        self.state.pop("diverged", None)
        self.note(format=FORMAT, settings=settings, schedule=schedule)
        self.checkpoints.remove_incomplete()
        shutil.rmtree(self.staging, ignore_errors=True)

    def note(self, **entries: Any) -> None:
        self.state |= entries
        write_json(self.path / RUN_FILE, self.state)

    def keep_refit(self, refit: Refit | None) -> None:
        """Store the run's refit. A sharded checkpoint lacks it, and another CPU may choose another."""
        if refit:
            with writing(self.checkpoints.path):
                self.checkpoints.path.mkdir(exist_ok=True)
                write_refit(refit, self.checkpoints.path)
        self.note(refit_digest=refit and refit.digest, refit_is_in_the_weights=False)

    def kept_refit(self) -> Refit | None:
        digest = self.state.get("refit_digest")
        return digest and read_refit(self.checkpoints.refit_file, digest, f"the run in {self.checkpoints.path}")

    def mark_diverged(self, step: int) -> None:
        """Note that the loss was not finite, so that the run may go on with another learning rate."""
        self.checkpoints.mark_bad(step)
        self.note(diverged=True)

    def finish(self, result: dict[str, Any]) -> None:
        """Move what was saved in `staging` into place, and only then let the checkpoints go."""
        files = sorted(self.staging.glob("*"), key=lambda file: (file.name in _LAST_TO_MOVE, file.name))
        sizes = {file.name: file.stat().st_size for file in files}
        with writing(self.path):
            for file in files:
                if (self.path / file.name).is_dir():  # from a finish that was killed
                    shutil.rmtree(self.path / file.name)
                os.replace(file, self.path / file.name)
        self.note(result=result, files=sizes)
        shutil.rmtree(self.staging, ignore_errors=True)
        if (self.checkpoints.path / _LOGS).exists() and not (self.path / _LOGS).exists():
            os.replace(self.checkpoints.path / _LOGS, self.path / _LOGS)
        self.checkpoints.remove_all()

    def require_published(self) -> None:
        """Raise if a finished run has lost its weights or its results.

        People edit cards and configs, so those may change.
        """
        essential = ("*.safetensors", "results.json")
        # Format 1 lists no files.
        sizes = self.state.get("files") or {f.name: f.stat().st_size for p in essential for f in self.path.glob(p)}
        for name, size in (sizes or {"its weights file": 0}).items():
            file = self.path / name
            is_lost = not file.is_file() or (file.suffix == ".safetensors" and file.stat().st_size != size)
            if is_lost and (not sizes or name in _LAST_TO_MOVE or any(map(file.match, essential))):
                raise InputError(
                    f"the run in {self.path} has finished, but {name} is missing or changed. Train it again in "
                    "another folder."
                )

    def withdraw_if_empty(self) -> None:
        """Remove a run that failed before it had anything to keep, so that a corrected one can use the folder."""
        kept = self._contents() - {RUN_FILE, self.staging.name, self.checkpoints.path.name}
        if self.result is None and not kept and not self.checkpoints.complete():
            shutil.rmtree(self.staging, ignore_errors=True)
            shutil.rmtree(self.checkpoints.path / _LOGS, ignore_errors=True)
            self.checkpoints.remove_all()
            (self.path / RUN_FILE).unlink(missing_ok=True)

    def _contents(self) -> set[str]:
        names = {file.name for file in self.path.glob("*")}
        return {name for name in names if name != LOCK_FILE and not name.startswith(f".{RUN_FILE}")}

    def _read_state(self) -> dict[str, Any]:
        file = self.path / RUN_FILE
        try:
            state = json.loads(file.read_text(encoding="utf-8"))
            if state["format"] > FORMAT:
                raise InputError(f"{file} has format {state['format']}, from a later release. Upgrade ghostprefix.")
            return {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}.get(state["format"], dict)(state)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}") from error


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a run's state from format 1, adding the schedule that its runs followed and did not store."""
    settings = {"reader": 1, "load_in_4bit": False, **state["settings"]}
    if settings.get("command") in ("finetune", "handover"):
        settings.setdefault("refit", False)
    if isinstance(settings.get("data"), list):  # handover kept both digests there
        settings["data"], settings["held-out data"] = settings["data"]
    steps = settings.get("steps") or -(-settings.get("sequences", 0) // settings.get("batch_size", 1))
    schedule = {"warmup_steps": min(steps // 20, 100)}
    if settings.get("command") == "handover":
        keys = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
        schedule = {key: settings["overrides"][key] for key in keys}
    return state | {"settings": settings, "schedule": schedule}


def _from_format_2(state: dict[str, Any]) -> dict[str, Any]:
    """Note whether a refit doubled the adapter's rank, which the first runs of format 2 did not."""
    settings, start = state["settings"], state.get("start")
    if start and settings.get("lora") and start["refit"] and start["refit"]["kept"]:
        start.setdefault("rank_is_doubled", "embed" not in str(settings["overrides"].get("lora.target_modules")))
    return state


def _from_format_3(state: dict[str, Any]) -> dict[str, Any]:
    """Note that the checkpoints of a run without LoRA have its refit among their weights, where it has trained."""
    return state | {"refit_is_in_the_weights": not state["settings"].get("lora")}
