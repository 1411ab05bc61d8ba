"""A run's checkpoints. One counts only once it is complete, and is resumed only if it is whole."""

import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import InputError
from ..output.files import read_json
from ..saving.stored import REFIT_FILE

_COMPLETE = "complete"  # written into a checkpoint after all else
# The Trainer would go on without these, with a new optimizer or other random numbers.
_NEEDED = ("optimizer*", "scheduler.pt", "trainer_state.json", "rng_state*")


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path, self.refit_file = path, path / REFIT_FILE

    def every(self) -> list[Path]:
        return list(self.path.glob("checkpoint-*"))

    def complete(self) -> list[Path]:
        """Return the complete checkpoints, oldest first."""
        folders = (marker.parent for marker in self.path.glob(f"checkpoint-*/{_COMPLETE}"))
        return sorted(folders, key=lambda folder: int(folder.name.removeprefix("checkpoint-")))

    def latest(self) -> Path | None:
        return next(reversed(self.complete()), None)

    def mark_complete(self, step: int) -> None:
        """Mark a checkpoint complete, and delete all but the last two.

        The newer is not known to be good until it has given a finite loss.
        """
        (self.path / f"checkpoint-{step}" / _COMPLETE).touch()
        for checkpoint in self.complete()[:-2]:
            (checkpoint / _COMPLETE).unlink()
            shutil.rmtree(checkpoint)

    def mark_bad(self, step: int) -> None:
        (self.path / f"checkpoint-{step}" / _COMPLETE).unlink(missing_ok=True)

    def remove_incomplete(self) -> None:
        for checkpoint in set(self.every()) - set(self.complete()):
            shutil.rmtree(checkpoint)

    def remove_all(self) -> None:
        """Delete every checkpoint. Their folder goes too, unless something else has written to it."""
        for checkpoint in self.every():
            shutil.rmtree(checkpoint, ignore_errors=True)
        self.refit_file.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def require_whole(self) -> None:
        latest = self.latest()
        if latest is None:
            return
        faults = [f"{name.rstrip('*')} is missing" for name in _NEEDED if not any(latest.glob(name))]
        faults += [f"{file.name} is damaged" for file in sorted(latest.iterdir()) if not _is_whole(file)]
        if faults:
            fallback = "the checkpoint before it" if len(self.complete()) > 1 else "the beginning"
            raise InputError(f"cannot resume from {latest}: {faults[0]}. Delete that folder to go on from {fallback}.")


def load_weights(model: Any, checkpoint: str) -> None:
    """Load a checkpoint's weights into the model that is training, or raise if one is missing or has no place.

    The Trainer's own loader passes over a weight that has another name on disk than in memory, such as an expert's.
    """
    if hasattr(model, "peft_config"):
        result = model.load_adapter(checkpoint, model.active_adapter, is_trainable=True)
        missing, unexpected = result.missing_keys, result.unexpected_keys
    else:
        saved, info = type(model).from_pretrained(checkpoint, dtype=model.dtype, output_loading_info=True)
        result = model.load_state_dict(saved.state_dict(), strict=False)
        missing = [*info["missing_keys"], *result.missing_keys]
        unexpected = [*info["unexpected_keys"], *result.unexpected_keys]
    if missing:
        raise InputError(f"{checkpoint} lacks {len(missing)} of the model's weights, such as {min(missing)}.")
    if unexpected:
        raise InputError(f"{checkpoint} has weights that the model has no place for, such as {min(unexpected)}.")


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            read_json(file)
        elif file.suffix == ".safetensors":
            safe_open(file, "pt")
    except (ValueError, SafetensorError):
        return False
    return file.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(file)
