"""Write a ghost beside a checkpoint's or an adapter's weights, and read it back. docs/saving.md has the format."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..errors import InputError
from ..ghost import Refit
from ..options import Json
from .record import KEY, LOG_N, Record
from .state import Ghost
from .weights import find_file

REFIT_FILE = "ghostprefix_refit.safetensors"


def read_ghost(fields: Json | None, place: str, **hub: Any) -> Ghost | None:
    """Return the ghost of the weights in a folder or on the hub, given their record's fields.

    It is None for stock weights, and for an export, whose ghost is among its weights.
    """
    record = None if fields is None else Record.from_dict(fields)
    if fields is None or record is None or not record.needs_hooks:
        return None
    refit = None
    if record.refit_digest:
        refit = read_refit(find_file(place, REFIT_FILE, **hub) if place else None, record.refit_digest, place)
    log_n = [torch.tensor(row) for row in fields.get(LOG_N, ())]
    return Ghost(replace(record, refit_digest=None), refit, log_n)


def ghost_in_config(config: Any, **hub: Any) -> Ghost | None:
    """Return the ghost that a config records, with the refit from where that config was loaded."""
    revision = vars(config).get("_commit_hash") or hub.get("revision")
    return read_ghost(vars(config).get(KEY), config.name_or_path, **hub | {"revision": revision})


def read_refit(file: Path | None, digest: str, owner: str) -> Refit:
    content = file.read_bytes() if file and file.is_file() else b""
    if hashlib.sha256(content).hexdigest() != digest:
        fault = "damaged" if content else "missing"
        raise InputError(f"{owner or 'this model'} needs its {REFIT_FILE}, which is {fault}. Put it back.")
    return Refit({name: x for name, x in safetensors.torch.load(content).items() if x.ndim or x})  # without false flags


def write_refit(refit: Refit | None, folder: Path) -> None:
    """Write a refit's file, or remove the one that an earlier save left."""
    if refit:
        (folder / REFIT_FILE).write_bytes(refit.to_bytes())
    else:
        (folder / REFIT_FILE).unlink(missing_ok=True)
