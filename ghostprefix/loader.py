"""Load a model as the commands' shared options ask."""

import os
from typing import Any

import torch

from .checkpoint import Source
from .errors import InputError, first_line
from .ghost.anatomy import find_backbones
from .ghost.support import check_support
from .memory import require_memory


class Loader:
    def __init__(
        self, *, revision: str | None, dtype: torch.dtype | str, device: str | None, trust_remote_code: bool
    ) -> None:
        self.options = {"revision": revision, "trust_remote_code": trust_remote_code}
        self.dtype: torch.dtype | None = None if dtype == "auto" else getattr(torch, str(dtype).removeprefix("torch."))
        self.device = _usable_device(device)

    def open(self, name: str) -> Source:
        return Source.open(name, **self.options)

    def require_support(self, source: Source, *, allow_untested: bool) -> None:
        """Refuse from the config alone, before any weights are downloaded."""
        skeleton = source.skeleton()
        allowed = allow_untested or bool(source.record and source.record.allow_untested)
        check_support(skeleton, find_backbones(skeleton), allow_untested=allowed)

    def model(
        self, source: Source, *, n: int, allow_untested: bool = False, default_dtype: torch.dtype | None = None
    ) -> Any:
        """Wrapped with `n` ghosts, or stock if `n` is 0. Its input must hold no export's ghost token."""
        if n:
            self.require_support(source, allow_untested=allow_untested)
        dtype = self.dtype or default_dtype or source.config.dtype or torch.float32
        if not hasattr(source.config, "quantization_config"):
            size = source.skeleton().num_parameters() * dtype.itemsize
            require_memory(size, self.device, advice="Try --dtype bfloat16, or another --device.")
        model = source.stock_model(dtype=dtype).to(self.device)
        return source.wrap(model, n=n, allow_untested=allow_untested, by_hooks=True) if n else model

    @property
    def fast_dtype(self) -> torch.dtype | None:
        """Most CPUs emulate half precision, many times slower than float32."""
        return torch.float32 if self.device.type == "cpu" else None


def sequence_length(asked: int | None, default: int, *sources: Source) -> int:
    context = min((source.context for source in sources if source.context), default=None)
    if asked and context and asked > context:
        raise InputError(f"--seq-len {asked} is over the model's context of {context} tokens.")
    return asked or min(default, context or default)


def _usable_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda":  # under torchrun, each process has its own
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use --device {name}: {first_line(error)}") from error
    return device
