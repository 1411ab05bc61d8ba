"""Tell which kind of attention back end a model runs on, and refuse those on which the ghost is not exact."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import distributed, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...errors import UnsupportedModelError
from .anatomy import home_of

_WHY = "gives each shard of a sequence a ghost of its own. Shard by data, tensor or FSDP instead."


def kind_of(implementation: str | None) -> str:
    """Return "dense", "flex" or "flash", and refuse any other."""
    if implementation in (None, "eager", "sdpa"):
        return "dense"
    if implementation == "flex_attention":
        return "flex"
    if implementation and "flash" in implementation and "paged" not in implementation:
        return "flash"
    raise UnsupportedModelError(
        f"the ghost is not known to be exact under attn_implementation={implementation!r}. "
        "Use 'sdpa', 'eager', 'flex_attention' or flash attention."
    )


def backend_of(attention: nn.Module) -> str | None:
    config = getattr(attention, "config", None)
    return None if config is None else attention_backend(config)


def why_sharded(backend: str | None, attention: nn.Module, *, allow_untested: bool) -> str | None:
    patches = (F.scaled_dot_product_attention, *attention._forward_pre_hooks.values())
    if any(map(is_for_context_parallelism, patches)):
        return f"context parallelism {_WHY}"
    # DeepSpeed's Ulysses takes the stock function's name.
    function = ALL_ATTENTION_FUNCTIONS.get(backend)
    if function is None or home_of(function).startswith("transformers."):
        return None
    replaced = f"the {backend!r} attention function was replaced by one from {home_of(function)}"
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return f"{replaced}, as for sequence parallelism, which {_WHY}"
    if allow_untested:
        return None
    return f"{replaced}, as sequence parallelism does. If `verify` passes on it, use `allow_untested=True`."


def attention_backend(config: Any) -> Any:
    # A config's own attribute lookup is slow enough to show in decoding, but the compiler can trace no other.
    lookup: Any = getattr if torch.compiler.is_dynamo_compiling() else object.__getattribute__
    return lookup(config, "_attn_implementation_internal")


def is_for_context_parallelism(function: Any) -> bool:
    """Return whether this is the SDPA or the hook that torch or accelerate installs for context parallelism."""
    function = getattr(function, "func", function)
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
    return "context_parallel" in name or name.startswith("torch.distributed.tensor.experimental._attention")
