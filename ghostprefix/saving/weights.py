"""The files that hold a model's weights, and ways to tell that they have changed, on disk or in memory."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from ..ghost import layers_of
from ..internals import Tensors
from ..output.files import read_json

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def weight_files(name: str, candidates: Iterable[str], **hub: Any) -> list[Path]:
    """Return the files of the first of `candidates` that is there, or none if one of its shards is missing."""
    for file in candidates:
        if whole := find_file(name, file, **hub):
            return [whole]
        if index := find_file(name, f"{file}.index.json", **hub):
            shards = sorted(set(read_json(index)["weight_map"].values()))
            found = [*filter(None, (find_file(name, shard, **hub) for shard in shards))]
            return found if len(found) == len(shards) else []
    return []


def digest(files: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' own SHA-256s."""
    return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()


def sha256_of(file: Path) -> str:
    return _sha256(file.resolve(), file.stat().st_size, file.stat().st_ctime_ns)


@cache
def _sha256(file: Path, size: int, changed: int) -> str:
    if file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name):  # the hub's cache names them so
        return file.name
    hashed = hashlib.sha256()
    with open(file, "rb") as stream:
        while block := stream.read(2**20):
            hashed.update(block)
    return hashed.hexdigest()


def origin_digest(model: Any) -> str | None:
    """Return the digest of the files that a model was loaded from, or None if they are not at hand."""
    try:
        files = weight_files(
            model.name_or_path, MODEL_FILES, revision=vars(model.config).get("_commit_hash"), local_files_only=True
        )
    except (OSError, ValueError):
        return None
    return digest(files) if files else None


@dataclass(frozen=True)
class Sample:
    """A few values of each matrix in a model's layers, which show later whether it was trained or merged in memory."""

    values: Tensors
    has_changed: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> "Sample":
        values = {}
        for name, weight in nn.ModuleList(layer.module for layer in layers_of(model)).named_parameters():
            is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta
            if is_plain and weight.ndim == 2:
                values[name.replace(".base_layer", "")] = weight.detach()[:2, :2].to("cpu", copy=True)
        return cls(values)

    def differs_from(self, model: nn.Module) -> bool:
        now = Sample.of(model).values
        pairs = ((now[name], then) for name, then in self.values.items() if name in now)
        return self.has_changed or not all(new.equal(then.to(new.dtype)) for new, then in pairs)


def find_file(name: str, file: str, **hub: Any) -> Path | None:
    """Return a file of a folder or a hub model, downloaded if need be. None if there is none, also when offline."""
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = transformers.utils.cached_file(name, file, **hub, **quiet)
    return None if path is None else Path(path)
