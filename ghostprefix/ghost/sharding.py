"""Refuse attention that is spread over processes by token. Each shard would get a ghost of its own."""

import torch.nn.functional as F
from torch import distributed, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import compat
from .anatomy import home_of

_WHY = "gives each shard of a sequence a ghost of its own. Shard by data, tensor or FSDP instead."


def why_sharded(backend: str | None, attention: nn.Module, *, allow_untested: bool) -> str | None:
    patches = (F.scaled_dot_product_attention, *compat.pre_hooks(attention).values())
    if any(map(compat.is_for_context_parallelism, patches)):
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
