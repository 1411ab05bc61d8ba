"""Let each token of a model see only the last few, with transformers' own sliding cache.

Nothing is kept from the start of the text, and no key is rotated again: the ghost is in no cache and has no position.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..errors import InputError, UnsupportedModelError
from ..ghost import cache_name_of, context_of, layers_of, towers_of, windows_in

LONGEST_TEXT = 2**22  # tokens. transformers computes rotary angles in float32, which blurs much later positions.
_BY_POSITION = ("llama_4_scaling_beta", "attn_temperature_tuning", "attention_chunk_size")
_BY_TYPE = {  # what no setting shows
    "beam": "it scales its queries by their absolute positions",
    "dory": "it runs its layers in a loop, with a cache for each round",
    **dict.fromkeys(
        ("hunyuan_v1_dense", "hunyuan_v1_moe"), "its norms come after its rotations, which makes those absolute"
    ),
}


def require_support(model: Any, window: int) -> None:
    """Raise unless a model, which needs no weights, can go on under this window."""
    context = context_of(model.config) or window
    if window > context:
        raise InputError(f"--window {window} is over the model's context of {context} tokens.")
    if reason := _why_not(model):
        raise UnsupportedModelError(f"{model.config.model_type} cannot slide a window: {reason}.")


def _why_not(model: Any) -> str | None:
    config, layers = model.config, layers_of(model)
    rotations = [str(module.rope_type) for module in model.modules() if hasattr(module, "rope_type")]
    if towers := towers_of(config):
        return f"it has a {towers[0]} tower"
    if not rotations or getattr(config, "alibi", False):
        return "its positions are learned or have an end, where a window needs rotary ones that go on"
    if kind := re.search("dynamic|longrope", " ".join(rotations)):
        return f"its rotary scaling is {kind[0]}, so its rotations change with the length of the text"
    settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
    if setting := next((name for name in _BY_POSITION if settings.get(name)), None):
        return f"its {setting} depends on absolute positions"
    caches = DynamicCache(config=config).layers
    is_one_each = len(caches) == len(layers) and all(len(layer.attentions) == 1 for layer in layers)
    if not is_one_each or any(type(each) not in (DynamicLayer, DynamicSlidingWindowLayer) for each in caches):
        return "not all of its layers keep one plain cache of keys and values"
    return _BY_TYPE.get(config.model_type)


def sliding_cache(config: Any, window: int) -> Cache:
    cache = DynamicCache(config=config)
    cache.layers = [DynamicSlidingWindowLayer(sliding_window=size) for size in windows_in(config, window)]
    return cache


@contextmanager
def sliding(model: Any, window: int | None) -> Iterator[None]:
    """Give every attention a sliding mask for the block, on rows without padding. None changes nothing.

    A sliding cache is not enough: LLaMA would let a prompt's tokens see all of each other.
    """
    with ExitStack() as undo:
        sizes = windows_in(model.config, window) if window else []
        for index, (layer, size) in enumerate(zip(layers_of(model), sizes, strict=False)):
            (attention,) = layer.attentions.values()
            hook = partial(_with_sliding_mask, index, size)
            undo.enter_context(attention.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
        yield


def _with_sliding_mask(index: int, window: int, attention: nn.Module, args: Any, kwargs: Any) -> Any:
    hidden, cache = args[0] if args else kwargs["hidden_states"], kwargs.get(cache_name_of(attention))
    new = hidden.shape[1]
    old = 0 if cache is None else min(cache.get_seq_length(index), window - 1)
    if new == 1 and kwargs.get("attention_mask") is None:  # the cache holds just what a lone token may see
        return None
    sees = hidden.new_ones(new, old + new, dtype=torch.bool).tril(old).triu(old - window + 1)
    mask = hidden.new_zeros(len(hidden), 1, new, old + new).masked_fill(~sees, torch.finfo(hidden.dtype).min)
    return args, kwargs | {"attention_mask": mask}
