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


def to_json(value: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2)


def write_json(path: Path, value: Any) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(to_json(value) + "\n", encoding="utf-8")
    os.replace(draft, path)
