"""Output folders, which one process at a time may write."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError
from .files import require_writable, writing

LOCK_FILE = ".ghostprefix.lock"
RUN_FILE = "ghostprefix_run.json"
_DRAFT_SUFFIX = ".ghostprefix-draft"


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
def drafted(destination: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `destination` if the block succeeds.

    The draft lies beside it, in plain sight. One that a killed process left is removed by the next.
    """
    for abandoned in destination.parent.glob(f"*{_DRAFT_SUFFIX}"):
        with suppress(InputError), claimed(abandoned):
            shutil.rmtree(abandoned, ignore_errors=True)
    parent = destination.with_name(destination.name + _DRAFT_SUFFIX)
    with claimed(parent):
        try:
            yield parent / "unfinished"
            with writing(destination):
                os.replace(parent / "unfinished", destination)
        finally:
            shutil.rmtree(parent / "unfinished", ignore_errors=True)


def require_free(destination: Path, source: str) -> None:
    """Raise unless the destination is empty or may be replaced. `source` is where the model comes from."""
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
