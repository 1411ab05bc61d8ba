"""A run's output folder. docs/saving.md has its layout."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from ..storage import require_writable, write_json

log = logging.getLogger(__name__)
FORMAT = 1
RUN_FILE = "ghostprefix_run.json"
_COMPLETE = "complete"  # written into a checkpoint after all else
_LAST_TO_MOVE = ("config.json", "adapter_config.json")  # without these, a half-moved model cannot be loaded


class RunFolder:
    """Writes nothing until `start`."""

    def __init__(self, path: str | Path, *, resume: bool) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.staging = self.path / ".saving"
        self.state: dict[str, Any] = {}
        require_writable(self.path)
        has_run = (self.path / RUN_FILE).is_file()
        if has_run and resume:
            self.state = self._read_state()
        elif has_run:
            raise InputError(f"{path} already holds a run. Pass --resume to continue it, or choose another folder.")
        elif self.path.is_dir() and any(not file.name.startswith(f".{RUN_FILE}") for file in self.path.iterdir()):
            raise InputError(f"{path} is not empty, and holds no run to resume. Choose another folder.")

    @property
    def result(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return self.state.get("result")

    def earlier_result(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """The result if this run has finished. Raises if the folder holds a run with other settings.

        Settings that only one side knows are left alone, so that a later release can resume this run.
        """
        before, now = self.state.get("settings", {}), json.loads(json.dumps(settings))
        for name in (name for name in now if before.get(name, now[name]) != now[name]):
            change = "other data" if "data" in name else f"{name}={before[name]!r}, and this has {now[name]!r}"
            raise InputError(f"cannot resume: the run in {self.path} had {change}.")
        if self.result is not None:
            log.info("This run has already finished.")
        return self.result

    def start(self, settings: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.state = {"format": FORMAT, "settings": settings}
        write_json(self.path / RUN_FILE, self.state)
        for checkpoint in set(self.checkpoints.glob("checkpoint-*")) - set(self.complete_checkpoints()):
            shutil.rmtree(checkpoint)
        shutil.rmtree(self.staging, ignore_errors=True)

    def complete_checkpoints(self) -> list[Path]:
        """Oldest first."""
        folders = (marker.parent for marker in self.checkpoints.glob(f"checkpoint-*/{_COMPLETE}"))
        return sorted(folders, key=lambda folder: int(folder.name.removeprefix("checkpoint-")))

    def mark_complete(self, step: int) -> None:
        """Keeps two checkpoints: the newer is not known to be good until it has given a finite loss."""
        (self.checkpoints / f"checkpoint-{step}" / _COMPLETE).touch()
        for checkpoint in self.complete_checkpoints()[:-2]:
            (checkpoint / _COMPLETE).unlink()
            shutil.rmtree(checkpoint)

    def mark_bad(self, step: int) -> None:
        (self.checkpoints / f"checkpoint-{step}" / _COMPLETE).unlink(missing_ok=True)

    def finish(self, result: dict[str, Any]) -> None:
        """Move what was saved in `staging` into place, and only then let the checkpoints go."""
        for file in sorted(self.staging.glob("*"), key=lambda file: file.name in _LAST_TO_MOVE):
            if (self.path / file.name).is_dir():  # from a finish that was killed
                shutil.rmtree(self.path / file.name)
            os.replace(file, self.path / file.name)
        self.state["result"] = result
        write_json(self.path / RUN_FILE, self.state)
        shutil.rmtree(self.staging, ignore_errors=True)
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def _read_state(self) -> dict[str, Any]:
        file = self.path / RUN_FILE
        try:
            state = json.loads(file.read_text(encoding="utf-8"))
            is_newer = state["format"] > FORMAT
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}") from error
        if is_newer:
            raise InputError(f"{file} has format {state['format']}, from a later release. Upgrade ghostprefix.")
        return state
