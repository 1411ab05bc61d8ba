"""Load a model as the options that all commands share ask."""

import os
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from os import PathLike
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from .. import defaults
from ..errors import InputError, first_line, require_extra
from ..ghost import N, check_n, check_support, checked_n, find_backbones
from ..options import Options
from ..output.progress import progress
from ..wrapping.folding import is_folded, stock_softmax_refusal
from ..wrapping.generation import keep_saveable
from .evaluation import keep_4_bit_weights_trainable
from .memory import require_memory
from .source import Source


@dataclass(frozen=True)
class LoadOptions(Options):
    ghost: bool | None = None  # None is as the model was saved
    n: Any = None
    learn_n: bool | None = None
    refit: bool = True  # a stock model that gets the ghost
    allow_untested: bool = False
    dtype: torch.dtype | str = defaults.DTYPE
    device: str | torch.device | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    load_in_4bit: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", None if self.n is None else checked_n(self.n))
        if self.ghost is False and (self.n or self.learn_n):
            raise InputError(f"{'--n' if self.n else '--learn-n'} and --no-ghost contradict each other.")
        self.dtype_or(None)
        if self.load_in_4bit:
            require_extra("bitsandbytes", "qlora", "--load-in-4bit")

    @cached_property
    def target(self) -> torch.device:
        """The device to load on, which is known to work."""
        try:
            device = torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))
            if device.type == "cuda":  # under torchrun, each process has its own
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
                torch.cuda.set_device(device)
            torch.zeros(1, device=device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"cannot use --device {self.device}: {first_line(error)}") from error
        return device

    @property
    def fast_dtype(self) -> torch.dtype | None:
        """float32 on a CPU, and else None. Most CPUs emulate half precision, many times slower."""
        return torch.float32 if self.target.type == "cpu" else None

    def dtype_or(self, default: torch.dtype | None) -> Any:
        if self.dtype == "auto":
            return default
        dtype = getattr(torch, str(self.dtype).removeprefix("torch."), None)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise InputError(f"dtype must be auto, float32, bfloat16 or float16, not {self.dtype!r}.")
        return dtype

    def open(self, name: str | PathLike[str]) -> Source:
        return Source.open(name, revision=self.revision, trust_remote_code=self.trust_remote_code)

    def ghosts(self, source: Source) -> N:
        """Return the n to run with: as asked, or else as saved. 0 is stock softmax."""
        return 0 if self.ghost is False else self.n or source.saved_n or int(bool(self.ghost or self.learn_n))

    def learns(self, source: Source) -> bool:
        return bool(source.record and source.record.learn_n) if self.learn_n is None else self.learn_n

    def require_support(self, source: Source) -> None:
        """Refuse from the config alone, before any weights are downloaded."""
        if source.record and source.record.sinks:
            return
        skeleton = source.skeleton()
        allowed = self.allow_untested or bool(source.record and source.record.allow_untested)
        check_support(skeleton, find_backbones(skeleton), allow_untested=allowed)
        check_n(find_backbones(skeleton), self.ghosts(source) or 1, learn_n=self.learns(source))

    def model(self, source: Source, *, n: N, default_dtype: torch.dtype | None = None) -> Any:
        """Load the model, wrapped with `n` ghosts, or stock if `n` is 0.

        Its input must hold no export's ghost token.
        """
        if n:
            self.require_support(source)
        elif is_folded(source.config) and not (source.is_export and self.ghost):
            raise stock_softmax_refusal(source.name)
        dtype = self.dtype_or(default_dtype) or source.config.dtype or torch.float32
        is_quantized = hasattr(source.config, "quantization_config")
        if not is_quantized:
            advice = "Try another --device" + (", or --dtype bfloat16." if dtype.itemsize > 2 else ".")
            require_memory(self.weight_bytes(source, dtype.itemsize), self.target, advice=advice)
        options: dict[str, Any] = {"dtype": dtype}
        if self.load_in_4bit and not is_quantized:
            nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
            options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **nf4)
        # Straight to its device, and not whole through the host's memory. transformers needs accelerate for that.
        if self.load_in_4bit or (self.target.type != "cpu" and find_spec("accelerate")):
            options["device_map"] = {"": self.target}
        with progress("loading"):
            model = (source.model if n else source.stock_model)(**options)
        model = model if "device_map" in options else model.to(self.target)
        keep_4_bit_weights_trainable(model)
        keep_saveable(model)
        return self.wrap(source, model, n) if n else model

    def weight_bytes(self, source: Source, itemsize: int) -> int:
        return int(source.skeleton().num_parameters() * (0.6 if self.load_in_4bit else itemsize))

    def wrap(self, source: Source, model: Any, n: N) -> Any:
        return source.wrap(model, n=n, learn_n=self.learn_n, allow_untested=self.allow_untested, by_hooks=True)

    def require_unused(self, function: str) -> None:
        """Raise if an option for loading was given to a function that got a model in memory."""
        for name in ("dtype", "device", "revision", "trust_remote_code"):
            if getattr(self, name) != getattr(LoadOptions, name):
                raise InputError(f"`{name}` is for loading a model by its name, and {function} got a loaded one.")


def sequence_length(asked: int | None, default: int, *contexts: int | None) -> int:
    context = min(filter(None, contexts), default=None)
    if asked is not None and not 2 <= asked <= (context or asked):
        problem = "under 2" if asked < 2 else f"over the model's context of {context}"
        raise InputError(f"--seq-len {asked} is {problem} tokens.")
    return asked or min(default, context or default)
