"""Load a model as a command's options ask, if there is memory for it."""

import os
import re
from dataclasses import dataclass, fields
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import BitsAndBytesConfig

from ..errors import InputError, blaming, imported
from ..ghost import N, check_n, check_support, checked_n, find_backbones
from ..options import SEQ_LEN, FromTheHub, Json, Loading, Name
from ..output.progress import progress
from ..running import keep_4_bit_weights_trainable
from ..saving.folding import is_folded, stock_softmax_refusal
from ..saving.portable import keep_saveable
from .source import Source

GIB = 2**30


@dataclass(frozen=True)
class Loader:
    """Loads the model of a command. A command that lacks one of these options gets what stands here."""

    options: FromTheHub
    ghost: bool | None = None  # None is as the model was saved
    n: Any = None
    learn_n: bool | None = None
    refit: bool = True
    allow_untested: bool = False
    dtype: Any = "auto"
    device: Any = None
    load_in_4bit: bool = False

    @classmethod
    def of(cls, options: FromTheHub, **changes: Any) -> "Loader":
        given = {each.name: getattr(options, each.name) for each in fields(cls) if hasattr(options, each.name)}
        return cls(options, **given | changes)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", None if self.n is None else checked_n(self.n))
        if self.ghost is False and (self.n or self.learn_n):
            raise InputError(f"{'--n' if self.n else '--learn-n'} and --no-ghost contradict each other.")
        if self.load_in_4bit:
            imported("bitsandbytes", "qlora", "--load-in-4bit")

    @cached_property
    def target(self) -> torch.device:
        """The device to load on, which is known to work."""
        with blaming(f"cannot use --device {self.device}"):
            device = torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))
            if device.type == "cuda":  # under torchrun, each process has its own
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
                torch.cuda.set_device(device)
            torch.zeros(1, device=device).item()
        return device

    @property
    def fast_dtype(self) -> torch.dtype | None:
        """float32 on a CPU, and else None. Most CPUs emulate half precision, many times slower."""
        return torch.float32 if self.target.type == "cpu" else None

    def dtype_or(self, default: torch.dtype | None) -> Any:
        """Return the dtype that was asked for, or `default` for "auto"."""
        if self.dtype == "auto":
            return default
        dtype = getattr(torch, self.dtype) if isinstance(self.dtype, str) else self.dtype
        if not getattr(dtype, "is_floating_point", False):
            raise InputError(f"dtype must be auto, float32, bfloat16 or float16, not {self.dtype!r}.")
        return dtype

    def open(self, name: Name) -> Source:
        return Source.open(name, revision=self.options.revision, trust_remote_code=self.options.trust_remote_code)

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
        options: Json = {"dtype": dtype}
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

    def refits(self, source: Source) -> bool:
        """Return whether the source is a stock model that is to get the ghost with a refit."""
        return bool(self.refit and self.ghosts(source) and not source.saved_n)


def sequence_length(asked: int | None, *contexts: int | None, default: int = SEQ_LEN) -> int:
    """Return the length that was asked for, or else the default, cut to fit the models' contexts."""
    context = min(filter(None, contexts), default=None)
    if asked and context and asked > context:
        raise InputError(f"--seq-len {asked} is over the model's context of {context} tokens.")
    return asked or min(default, context or default)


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


def require_no_loading(options: Loading, function: str) -> None:
    """Raise if an option for loading was given to a function that got a model in memory."""
    for each in fields(Loading):
        if getattr(options, each.name) != each.default:
            raise InputError(f"`{each.name}` is for loading a model by its name, and {function} got a loaded one.")
