"""Write results so that a reader never sees half of one."""

import json
import math
import os
from pathlib import Path
from typing import Any

from .errors import InputError


def require_writable(folder: Path) -> None:
    """Fail now, and not after the work is done."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"cannot write to {folder}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {folder}: permission denied.")


def json_ready(value: Any) -> Any:
    """For strict JSON: a number that is not finite becomes None."""
    if isinstance(value, dict):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(json_ready(value), indent=2)


def write_json(path: Path, value: Any) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(to_json(value) + "\n", encoding="utf-8")
    os.replace(draft, path)
