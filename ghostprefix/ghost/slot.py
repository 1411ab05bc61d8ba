"""The trick: a zero token in front of every sequence turns stock softmax into softmax_1.

Its key scores 0 against every query, which adds exp(0) = 1 to the denominator, and its value adds nothing.
`Rows` puts the token in front of a layer's input; `Slot` keeps its key and value zero and visible.
Neither keeps state between calls, so checkpointing, threads and copies need no care.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from ..errors import UnsupportedModelError
from . import backends
from .hooks import Args, Call, Hooks, Kwargs

# Attention's inputs that hold one entry per token, and the axis of the tokens.
PER_TOKEN = {"position_embeddings": -2, "position_ids": -1, "attention_scaling": -2}


def ghost_rows(length: int, n: int) -> int:
    """A single token needs no ghost row to line up with the causal mask, only the ghost's key and value."""
    return n if length > 1 else 0


def prepend_zeros(value: Any, count: int, axis: int) -> Any:
    if isinstance(value, tuple | list):
        return tuple(prepend_zeros(item, count, axis) for item in value)
    shape = list(value.shape)
    shape[axis] = count
    return torch.cat([value.new_zeros(shape), value], axis)


class Rows(Hooks):
    """Feeds a block the zero token, and drops what the block makes of it, so the next gets a fresh zero."""

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        hidden = args[0] if args else kwargs["hidden_states"]
        if not ghost_rows(hidden.shape[1], self.n):
            return None
        hidden = prepend_zeros(hidden, self.n, 1)  # [B, T, D] -> [B, n + T, D]
        return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        hidden = output if isinstance(output, Tensor) else output[0]
        if not ghost_rows(hidden.shape[1], self.n):
            return None
        hidden = hidden[:, self.n :].contiguous()
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


class GhostCache:
    """Stands in for the cache during one attention call, whether or not there is a cache.

    Keys and values pass through `update` after biases, norms, adapters and rotary positions, so this is the
    one place that strips them all. Replacing the ghost's rows also cuts the gradient to them.
    """

    def __init__(self, cache: Any, n: int, rows: int) -> None:
        self.cache, self.n, self.rows = cache, n, rows
        self.layout: backends.FlashLayout | None = None
        self.used = False

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.used = True
        if self.rows:
            keys, values = keys[..., self.rows :, :], values[..., self.rows :, :]
        if self.layout is None and (store := self._growing_layer(layer)) is not None:
            keys, values = self._join(store.keys, keys), self._join(store.values, values)
            store.keys, store.values = self._hide_ghost(keys), self._hide_ghost(values)
            return keys, values
        if self.cache is not None:
            keys, values = self.cache.update(keys, values, layer, *args, **kwargs)
        if self.layout is not None:
            return self.layout.insert_ghosts(keys), self.layout.insert_ghosts(values)
        keys, values = prepend_zeros((keys, values), self.n, -2)
        if (store := self._growing_layer(layer)) is not None:
            store.keys, store.values = self._hide_ghost(keys), self._hide_ghost(values)
        return keys, values

    def _hide_ghost(self, states: Tensor) -> Tensor:
        """The cache keeps a view without the ghost, so a step costs one copy, as in stock decoding."""
        view: Any = states[:, :, self.n :]
        if not torch.compiler.is_compiling():
            view.with_ghosts = self.n, states  # cropping or reordering makes a new tensor, which lacks this
        return view

    def _join(self, past: Tensor, new: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            n, states = getattr(past, "with_ghosts", (0, past))
            if n == self.n:  # contiguous, which makes `cat` several times quicker
                return torch.cat([states, new], 2)
        batch, heads, _, width = new.shape
        return torch.cat([new.new_zeros((batch, heads, self.n, width)), past, new], 2)

    def _growing_layer(self, index: int) -> Any:
        """The cache's layer, if all that it does is to append to keys and values that it already holds."""
        cache = self.cache
        if type(cache) is DynamicCache and not cache.offloading and index < len(cache.layers):
            layer = cache.layers[index]
            if type(layer) is DynamicLayer and layer.keys is not None and layer.keys.ndim == 4:
                return layer
        return None


class Slot(Hooks):
    """Makes the ghost's key and value exactly zero, and lets every token see them."""

    def __init__(self, n: int, *, parameters: list[str], cache_name: str, has_own_rows: bool) -> None:
        super().__init__(n)
        self.positions = {name: index for index, name in enumerate(parameters)}
        self.cache_name = cache_name
        self.has_own_rows = has_own_rows

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        call = Call(self.positions, args, kwargs)
        length = call["hidden_states"].shape[1]
        rows = ghost_rows(length, self.n)
        cache = GhostCache(backends.unpaged(call[self.cache_name]), self.n, rows)
        call[self.cache_name] = cache
        if rows and not self.has_own_rows and _token_count(call) not in (None, length - rows):
            raise UnsupportedModelError(
                f"{type(module).__name__} got no ghost row. Call it through its decoder layer, and when "
                "checkpointing, run forward and backward on the same side of `disabled` and `wrap`."
            )
        cache.layout = backends.reveal_ghost(module, call, cache.cache, self.n, rows)
        if rows:
            for name, axis in PER_TOKEN.items():
                if call[name] is not None:
                    call[name] = prepend_zeros(call[name], rows, axis)
        return call.args, call.kwargs

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        cache = Call(self.positions, args, kwargs)[self.cache_name]
        # A layer that shares an earlier layer's keys and values gets the ghost's with them.
        if not cache.used and not getattr(module, "is_kv_shared_layer", False):
            raise UnsupportedModelError(
                f"{type(module).__name__} did not pass its keys and values through the cache's `update`, "
                "so the ghost cannot reach them."
            )
        weights = output[1] if isinstance(output, tuple) and len(output) > 1 else None
        if weights is None:
            return None
        if not torch.compiler.is_compiling():
            weights.ghost_rows = cache.rows  # transformers 4 records weights before any hook runs
        return (output[0], without_ghost(weights, cache.rows, self.n), *output[2:])


def without_ghost(weights: Tensor, rows: int, n: int) -> Tensor:
    """Flex attention returns each row's log-sum-exp in place of its weights."""
    return weights[..., rows:] if weights.ndim == 3 else weights[..., rows:, n:]


def _token_count(call: Call) -> int | None:
    """The number of real tokens, from inputs that the model built before any ghost was added."""
    for name in ("position_ids", "cache_position"):
        if call[name] is not None:
            return call[name].shape[-1]
    if isinstance(call["position_embeddings"], tuple):
        return call["position_embeddings"][0].shape[-2]
    mask = call["attention_mask"]
    return mask.shape[-2] if mask is not None and len(mask.shape) == 4 and mask.shape[-2] > 1 else None
