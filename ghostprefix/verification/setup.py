"""Describe what `verify` ran on, so that a reader of its report can repeat it."""

import hashlib
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..ghost import LEARNED
from ..internals import tensors_in
from ..saving.state import active_refit
from ..saving.weights import sha256_of


@dataclass(frozen=True)
class Setup:
    versions: dict[str, str]
    device: str
    dtype: str  # of the weights
    computed_in: str
    input: str
    sha256: dict[str, str]  # of each file of weights, or else of the parameters in memory

    def rows(self) -> list[list[str]]:
        return [
            ["versions", ", ".join(f"{name} {number}" for name, number in self.versions.items())],
            ["device", self.device],
            ["types", f"weights in {self.dtype}, computed in {self.computed_in}"],
            ["input", self.input],
            *(["sha256", f"{digest} {name}"] for name, digest in self.sha256.items()),
        ]


def setup_of(model: nn.Module, inputs: Any, dtype: torch.dtype = torch.float64, files: Iterable[Path] = ()) -> Setup:
    """Describe checks in `dtype`, beside those in the model's own. `files` are those it has just been loaded from."""
    weights = [parameter for name, parameter in model.named_parameters() if not name.endswith(LEARNED)]
    versions = {name: version(name) for name in ("ghostprefix", "torch", "transformers")}
    digests = {file.name: sha256_of(file) for file in files} or {"parameters in memory": _sha256_in_memory(model)}
    refit = active_refit(model)
    return Setup(
        versions=versions | {"python": platform.python_version()},
        device=" and ".join(dict.fromkeys(_device_name(x.device) for x in weights or tensors_in(inputs))),
        dtype=_named(x.dtype for x in weights) or "no type",
        computed_in=_named([dtype, *(x.dtype for x in weights)]),
        input=", ".join(f"{_named([x.dtype])} {list(x.shape)}" for x in tensors_in(inputs)),
        sha256=digests | ({"refit": refit.digest} if refit else {}),
    )


def _sha256_in_memory(model: nn.Module) -> str:
    hashed = hashlib.sha256()
    for parameter in model.parameters():
        hashed.update(parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _named(dtypes: Iterable[torch.dtype]) -> str:
    return " and ".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in dtypes))


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    name_of = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{device} ({name_of(device)})" if name_of else str(device)
