"""A run's output folder. docs/saving.md has its layout."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, blaming
from ..ghost import Refit
from ..options import Json
from ..output.files import LOCK_FILE, RUN_FILE, claimed, read_json, write_json, writing
from ..output.progress import is_first_process
from ..saving.migrations import migrated_run
from ..saving.stored import read_refit, write_refit
from .checkpoints import Checkpoints

FORMAT = 4
_LOGS = "runs"  # TensorBoard's, which the Trainer puts beside its checkpoints
_LAST_TO_MOVE = ("config.json", "adapter_config.json")  # without these, a half-moved model cannot be loaded


class RunFolder:
    """A run's state and files. It writes nothing until `start`, and may be opened only while the folder is claimed."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path, self.staging = path, path / ".saving"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.state: Json = {}
        has_run = (path / RUN_FILE).is_file()
        if has_run and resume:
            with blaming(f"{path / RUN_FILE} is damaged"):
                state = read_json(path / RUN_FILE)
                if state["format"] > FORMAT:
                    raise InputError(f"{path} has format {state['format']}, from a later release. Upgrade ghostprefix.")
                self.state = migrated_run(state, path, has_checkpoint=bool(self.checkpoints.complete()))
            if self.result is None:
                self.checkpoints.require_whole()
        elif has_run:
            raise InputError(f"{path} already holds a run. Pass --resume to continue it, or choose another folder.")
        elif self._contents() - {self.checkpoints.path.name} or any(self.checkpoints.path.glob("*")):
            raise InputError(f"{path} is not empty, and holds no run to resume. Choose another folder.")

    @property
    def begun(self) -> Json:
        """The settings that the run began with. Empty for a new one."""
        return self.state.get("settings", {})

    @property
    def result(self) -> Json | None:
        """What the run returned, or None until it has finished."""
        return self.state.get("result")

    def start(self, settings: Json, schedule: Json) -> None:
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
        self.note(refit_digest=refit and refit.digest)

    def kept_refit(self) -> Refit | None:
        digest = self.state.get("refit_digest")
        return digest and read_refit(self.checkpoints.refit_file, digest, f"the run in {self.checkpoints.path}")

    def mark_diverged(self, step: int) -> None:
        """Note that the loss was not finite, so that the run may go on with another learning rate."""
        self.checkpoints.mark_bad(step)
        self.note(diverged=True)

    def finish(self, result: Json) -> None:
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
        for name, size in self.state["files"].items():
            file, is_weights = self.path / name, name.endswith(".safetensors")
            is_lost = not file.is_file() or (is_weights and file.stat().st_size != size)
            if is_lost and (is_weights or name in (*_LAST_TO_MOVE, "results.json")):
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


@contextmanager
def opened(path: Path, *, resume: bool) -> Iterator[RunFolder]:
    """Lock and open a run's folder. A new run that fails before it has anything to keep leaves nothing behind."""
    with ExitStack() as stack:
        if is_first_process():  # the others write only when it does
            stack.enter_context(claimed(path))
        folder = RunFolder(path, resume=resume)
        is_new = not folder.begun
        try:
            yield folder
        except Exception:
            if is_new and is_first_process():
                folder.withdraw_if_empty()
            raise
