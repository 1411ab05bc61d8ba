"""The whole trick: a zero token in front of every sequence turns stock softmax into softmax_1.

Its key scores 0 against every query, which adds exp(0) = 1 to the denominator, and its value adds nothing:

    softmax([0, x])_i = exp(x_i) / (1 + Σ_j exp(x_j))

This file is enough for eager attention and SDPA:

    ghost = ZeroToken()
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(ghost.before, with_kwargs=True)
        layer.self_attn.register_forward_hook(ghost.after, with_kwargs=True)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UnsupportedModelError

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Attention's other inputs that hold one entry per token, and the axis of the tokens.
PER_TOKEN = {"position_embeddings": -2, "position_ids": -1, "attention_scaling": -2}


class ZeroToken:
    """Hooks that give an attention module `n` zero tokens. They keep no state, so checkpointing and threads work."""

    def __init__(self, n: int = 1, cache_name: str = "past_key_values") -> None:
        self.n, self.cache_name = n, cache_name

    def before(self, attention: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        hidden = args[0] if args else kwargs["hidden_states"]
        # 1. Put zero rows in front, which keep a causal mask's diagonal in place. A lone token has no such mask.
        rows = self.n if hidden.shape[1] > 1 else 0
        # 2. Make their keys and values zero.
        ghost = kwargs[self.cache_name] = GhostCache(kwargs.get(self.cache_name), rows, self.n)
        # 3. Let every token see them.
        self.reveal(attention, hidden, kwargs, ghost)
        if not ghost.rows:
            return args, kwargs
        for name, axis in PER_TOKEN.items():
            if kwargs.get(name) is not None:
                kwargs[name] = prepend_zeros(kwargs[name], ghost.rows, axis)
        hidden = prepend_zeros(hidden, ghost.rows, 1)  # [B, T, D] -> [B, n + T, D]
        return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})

    def reveal(self, attention: nn.Module, hidden: Tensor, kwargs: Kwargs, ghost: "GhostCache") -> None:
        """Add a visible column for each zero token. No mask stays no mask, which keeps SDPA's causal kernel."""
        mask = kwargs.get("attention_mask")
        if mask is None:
            return
        if not isinstance(mask, Tensor) or mask.ndim != 4:
            raise UnsupportedModelError("attention got a mask that is not [batch, heads, queries, keys].")
        rows = ghost.rows if mask.shape[-2] > 1 else 0  # a single row serves all queries
        kwargs["attention_mask"] = F.pad(mask, (ghost.keys, 0, rows, 0), value=0 if mask.is_floating_point() else 1)

    def after(self, attention: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        ghost = kwargs[self.cache_name]
        # A layer that shares an earlier layer's keys and values gets the ghost's with them.
        if not ghost.was_used and not getattr(attention, "is_kv_shared_layer", False):
            raise UnsupportedModelError(
                f"{type(attention).__name__} did not pass its keys and values through the cache's `update`, "
                "so the ghost cannot reach them."
            )
        # 4. Take the zero rows out again.
        return without_ghost(output, ghost.rows, ghost.keys)


class GhostCache:
    """Stands in for the cache during one attention call, whether or not there is a cache.

    Keys and values pass through `update` after biases, norms, adapters and rotary positions, so this is the one
    place that strips them all, and cuts the gradient to them. The real cache holds real tokens only.
    """

    def __init__(self, cache: Any, rows: int, keys: int) -> None:
        self.cache, self.rows, self.keys, self.was_used = cache, rows, keys, False

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.was_used = True
        if self.rows:
            keys, values = keys[..., self.rows :, :], values[..., self.rows :, :]
        return self.store_and_add_ghost(keys, values, *args, **kwargs)

    def store_and_add_ghost(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.cache is not None:
            keys, values = self.cache.update(keys, values, *args, **kwargs)
        return prepend_zeros((keys, values), self.keys, -2)


def prepend_zeros(value: Any, count: int, axis: int) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(prepend_zeros(item, count, axis) for item in value)
    shape = list(value.shape)
    shape[axis] = count
    return torch.cat([value.new_zeros(shape), value], axis)


def without_ghost(output: Any, rows: int, keys: int) -> Any:
    """Drop the ghost from attention's output, and from its weights if it returned them."""
    if isinstance(output, Tensor):
        return output[:, rows:].contiguous() if rows else output
    has_weights = len(output) > 1 and isinstance(output[1], Tensor)
    hidden = without_ghost(output[0], rows, keys) if rows else output[0]
    return (hidden, real_weights(output[1], rows, keys), *output[2:]) if has_weights else (hidden, *output[1:])


def real_weights(weights: Tensor, rows: int, keys: int) -> Tensor:
    # Flex attention returns each row's log-sum-exp in place of its weights.
    return weights[..., rows:] if weights.ndim == 3 else weights[..., rows:, keys:]
