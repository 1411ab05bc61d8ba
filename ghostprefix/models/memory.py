"""Say that a model will not fit before the system runs out of memory."""

import re
from pathlib import Path

import psutil
import torch

from ..errors import InputError

GIB = 2**30


def available_memory(device: torch.device) -> int | None:
    """Return a device's free memory in bytes, or None where we cannot tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    free = psutil.virtual_memory().available
    # A container's limit may be below the machine's.
    limit = _number_in("/sys/fs/cgroup/memory.max", r"(\d+)")
    used = _number_in("/sys/fs/cgroup/memory.stat", r"\banon (\d+)") or 0
    return free if limit is None else min(free, limit - used)


def _number_in(path: str, pattern: str) -> int | None:
    match = re.search(pattern, Path(path).read_text()) if Path(path).is_file() else None
    return int(match[1]) if match else None


def require_memory(needed: int, device: torch.device, *, advice: str) -> None:
    available = available_memory(device)
    if available is not None and needed > available:
        raise InputError(
            f"this needs about {needed / GIB:.1f} GiB more on {device}, and {available / GIB:.1f} GiB is free. {advice}"
        )
