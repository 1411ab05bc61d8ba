"""Write results so that a reader never sees half of one."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, UnsupportedModelError, first_line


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
        raise write_error(path, error) from error


def write_error(path: Path, error: Exception) -> InputError:
    free = shutil.disk_usage(_nearest(path)).free / 2**20  # torch does not say when the disk is full
    return InputError(f"cannot write to {path}, where {free:,.0f} MiB of disk is free: {first_line(error)}")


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
