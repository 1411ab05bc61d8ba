"""Write files and folders so that a reader never sees half of one, and only one process writes at a time."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import InputError, UnsupportedModelError, blaming, first_line

FULL_TEMPORARY_FOLDER = "cannot write to the temporary folder, which TMPDIR can move"
LOCK_FILE = ".ghostprefix.lock"
RUN_FILE = "ghostprefix_run.json"
_DRAFT_SUFFIX = ".ghostprefix-draft"


def require_writable(folder: Path) -> None:
    """Fail now, and not after the work is done."""
    nearest = _nearest(folder)
    if not nearest.is_dir():
        raise InputError(f"cannot write to {folder}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {folder}: permission denied.")


def _nearest(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.absolute().parents) if os.path.lexists(candidate))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn any library's failure to write into an `InputError` that names the path and the free space."""
    try:
        yield
    except (InputError, UnsupportedModelError):
        raise
    except Exception as error:
        free = shutil.disk_usage(_nearest(path)).free / 2**20  # torch does not say when the disk is full
        raise InputError(
            f"cannot write to {path}, where {free:,.0f} MiB of disk is free: {first_line(error)}"
        ) from error


def json_ready(value: Any) -> Any:
    """Return a value fit for strict JSON, in which a number that is not finite becomes None."""
    if isinstance(value, dict):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(json_ready(value), indent=2)


def write_json(path: Path, value: Any) -> None:
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        draft.write_text(to_json(value) + "\n", encoding="utf-8")
        os.replace(draft, path)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create the folder and lock it. The system drops the lock when the process dies, so none is ever stale.

    Folders that were created here and stay empty are removed again.
    """
    require_writable(folder)
    with ExitStack() as undo:
        for path in reversed([path for path in (folder, *folder.absolute().parents) if not path.exists()]):
            undo.callback(_remove_if_empty, path)
        try:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                undo.enter_context(FileLock(folder / LOCK_FILE, blocking=False))
        except InputError as error:
            if isinstance(error.__cause__, Timeout):
                raise InputError(f"another process is writing to {folder}. Wait, or choose another folder.") from None
            raise
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot remove an open file, and its lock does that on release
                (folder / LOCK_FILE).unlink()


@contextmanager
def drafted(destination: Path, source: str) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `destination` if the block succeeds.

    The draft lies beside it, in plain sight. One that a killed process left is removed by the next. `source`
    is where the model comes from.
    """
    destination = destination.resolve()
    _require_free(destination, source)
    for abandoned in destination.parent.glob(f"*{_DRAFT_SUFFIX}"):
        with suppress(InputError), claimed(abandoned):
            shutil.rmtree(abandoned, ignore_errors=True)
    parent = destination.with_name(destination.name + _DRAFT_SUFFIX)
    with claimed(parent):
        try:
            yield parent / "unfinished"
            _require_free(destination, source)
            with writing(destination):
                os.replace(parent / "unfinished", destination)
        finally:
            shutil.rmtree(parent / "unfinished", ignore_errors=True)


def _require_free(destination: Path, source: str) -> None:
    """Raise unless the destination is empty or may be replaced."""
    require_writable(destination)
    if destination.exists() and any(destination.iterdir()):
        raise InputError(f"{destination} is not empty. Choose another folder.")
    if destination == Path.cwd() or destination.is_mount() or destination.is_relative_to(source):
        raise InputError(f"cannot replace {destination}. Name a new folder, outside the model's own.")


def is_output(folder: Path) -> bool:
    """Return whether the folder holds a run or a model, and so no text to train on."""
    return (folder / LOCK_FILE).exists() or (folder / RUN_FILE).exists() or any(folder.glob("*.safetensors"))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a temporary folder. A failure in the block is taken for one to write there, as when it is full."""
    with blaming(FULL_TEMPORARY_FOLDER), tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
