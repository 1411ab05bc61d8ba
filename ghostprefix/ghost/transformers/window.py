"""Let each token of a model see only the last few.

Nothing is kept from the start of the text, and no key is rotated again: the ghost is in no cache and has no position.
The hooks here narrow the masks, so that any call is right. generation.py gives `generate` a cache that forgets,
so that its memory is fixed.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ...errors import InputError, UnsupportedModelError
from ...internals import IS_TRANSFORMERS_5
from ..refit import MAX_LENGTH, WINDOW, refits_in
from ..slot import Args, Kwargs
from .anatomy import cache_name_of, context_of, is_decoder, layers_of, towers_of, transformers_models_in
from .backends import backend_of, kind_of
from .generation import OVERRIDES, Override

_PIECE = 512  # tokens of a prompt that are read at a time
_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids")  # the inputs that are [batch, tokens, ...]
LONGEST_TEXT = 2**22  # tokens. transformers computes rotary angles in float32, which blurs much later positions.
_BY_POSITION = ("llama_4_scaling_beta", "attn_temperature_tuning", "attention_chunk_size")
_BY_TYPE = {  # what no setting shows
    "beam": "it scales its queries by their absolute positions",
    "dory": "it runs its layers in a loop, with a cache for each round",
    **dict.fromkeys(
        ("hunyuan_v1_dense", "hunyuan_v1_moe"), "its norms come after its rotations, which makes those absolute"
    ),
}


def require_window_support(model: nn.Module, window: int) -> None:
    """Raise unless a model, which needs no weights, can go on under this window."""
    if not is_decoder(model):
        raise InputError("a window is for a decoder.")
    inner = transformers_models_in(model)[0]
    context = context_of(inner.config) or window
    if window > context:
        raise InputError(f"a window of {window} is over the model's context of {context} tokens.")
    if any(window > refit.changes.get(MAX_LENGTH, window) for refit in refits_in(model).values()):
        raise InputError(f"a window of {window} is over the `max_length` of this model's refit.")
    if reason := _why_not(inner):
        raise UnsupportedModelError(f"{inner.config.model_type} cannot slide a window: {reason}.")


def _why_not(model: Any) -> str | None:
    config, layers = model.config, layers_of(model)
    rotations = [str(module.rope_type) for module in model.modules() if hasattr(module, "rope_type")]
    if hasattr(model, "generate") and (gone := [name for name in OVERRIDES if not hasattr(model, name)]):
        return f"this version of transformers has no {gone[0]}. Install an earlier one, or upgrade ghostprefix"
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


def window_of(model: nn.Module) -> int | None:
    """Return the window of a transformers model, or of an adapter's."""
    return getattr(model, WINDOW, None)


def set_window(model: nn.Module, window: int | None) -> None:
    """Give a model this window in place of any that it has. None takes it off."""
    if window:
        require_window_support(model, window)
    for module in model.modules():
        for name in (WINDOW, *OVERRIDES) if WINDOW in vars(module) else ():
            vars(module).pop(name, None)
        for key, hook in [*module._forward_pre_hooks.items()]:
            if hook in (_narrow_mask, _read_in_pieces):
                del module._forward_pre_hooks[key]
    if window:
        head = transformers_models_in(model)[0]
        attentions = [attention for layer in layers_of(model) for attention in layer.attentions.values()]
        rotations = [module for module in model.modules() if hasattr(module, "rope_type")]  # for a refit's `max_length`
        for module in (head, *attentions, *rotations):
            vars(module)[WINDOW] = window
        vars(head).update({name: Override(head, name) for name in OVERRIDES})
        head.register_forward_pre_hook(_read_in_pieces, with_kwargs=True)
        for attention in attentions:  # ahead of the ghost's hook, which adds its column to the mask
            attention.register_forward_pre_hook(_narrow_mask, prepend=True, with_kwargs=True)


def _narrow_mask(attention: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """Hide the keys that have left the window. With a sliding cache alone, a prompt's tokens would all be seen."""
    if kind_of(backend_of(attention)) != "dense":
        raise UnsupportedModelError(
            f"a window needs a dense mask, which {backend_of(attention)} does not take. "
            "Use attn_implementation='sdpa' or 'eager'."
        )
    hidden, window = args[0] if args else kwargs["hidden_states"], getattr(attention, WINDOW)
    mask, cache = kwargs.get("attention_mask"), kwargs.get(cache_name_of(attention) or "")
    seen, keys, new = 0, hidden.shape[1], hidden.shape[1]
    if cache is not None:
        seen = int(cache.get_seq_length(attention.layer_idx))
        keys = cache.get_mask_sizes(new if IS_TRANSFORMERS_5 else torch.arange(new), attention.layer_idx)[0]
    if seen + new > LONGEST_TEXT:
        raise InputError(f"under a window, a text ends at {LONGEST_TEXT:,} tokens. Later positions would be blurred.")
    old = min(seen, keys - new)  # a sliding cache has dropped some, and a static one has empty places after them
    if old + new <= window:
        return None
    sees = hidden.new_ones(new, keys, dtype=torch.bool).tril(old).triu(old - window + 1)
    if mask is None:
        mask = hidden.new_zeros(len(hidden), 1, new, keys)
    hiding = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
    return args, kwargs | {"attention_mask": mask[..., :keys].masked_fill(~sees, hiding)}


def _read_in_pieces(model: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """Read a long prompt into the cache in pieces, and leave the last one to the call, if only its logits are wanted.

    transformers' `prefill_chunk_size` takes no embeddings, and before version 5 reads again what the cache has seen.
    """
    name, kept = cache_name_of(model) or "", kwargs.get("logits_to_keep")
    tokens = {key: kwargs[key] for key in _BY_TOKEN if kwargs.get(key) is not None}
    wants_more = any(kwargs.get(key) for key in ("output_attentions", "output_hidden_states"))
    mask = kwargs.get("attention_mask")
    is_2d = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    if args or kwargs.get(name) is None or not isinstance(kept, int) or not kept or wants_more or not is_2d:
        return None
    length, size = next(iter(tokens.values())).shape[1], max(kept, min(getattr(model, WINDOW), _PIECE))

    def piece(start: int, end: int) -> Kwargs:
        inputs = {key: value[:, start:end] for key, value in tokens.items()}
        if mask is not None:
            inputs["attention_mask"] = mask[:, : mask.shape[1] - length + end]
        if kwargs.get("cache_position") is not None:
            inputs["cache_position"] = kwargs["cache_position"][start:end]
        return inputs

    last = max(length - size, 0)
    for start in range(0, last, size):
        model.base_model(**piece(start, min(start + size, last)), **{name: kwargs[name]}, use_cache=True)
    return args, kwargs | piece(last, length)
