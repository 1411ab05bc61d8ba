"""Load a model as the shared options ask."""

import sys
from typing import Any

import torch
import transformers

from ..checkpoint import Source
from ..errors import InputError, first_line
from ..ghost.anatomy import find_backbones
from ..ghost.support import check_support
from ..verification.memory import require_memory


class Loader:
    def __init__(
        self, *, revision: str | None, dtype: str, device: str | None, trust_remote_code: bool
    ) -> None:
        self.options = {"revision": revision, "trust_remote_code": trust_remote_code}
        self.dtype: torch.dtype | None = None if dtype == "auto" else getattr(torch, dtype)
        self.device = _usable_device(device)
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()

    def open(self, name: str) -> Source:
        return Source.open(name, **self.options)

    def require_support(self, source: Source, *, allow_untested: bool) -> None:
        """Refuse from the config alone, before any weights are downloaded."""
        skeleton = source.skeleton()
        allowed = allow_untested or bool(source.record and source.record.allow_untested)
        check_support(skeleton, find_backbones(skeleton), allow_untested=allowed)

    def stock_model(self, source: Source, *, default_dtype: torch.dtype | None = None, **options: Any) -> Any:
        dtype = self.dtype or default_dtype or source.config.dtype or torch.float32
        if not hasattr(source.config, "quantization_config"):
            size = source.skeleton().num_parameters() * dtype.itemsize
            require_memory(size, self.device, advice="Try --dtype bfloat16, or another --device.")
        return source.stock_model(dtype=dtype, **options).to(self.device)


def _usable_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use --device {name}: {first_line(error)}") from error
    return device
