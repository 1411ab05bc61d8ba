"""Make the ghost's key and value exactly zero, at no more cost than stock caching has."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache, StaticLayer, StaticSlidingWindowLayer

from .. import compat
from ..errors import UnsupportedModelError


def prepend_zeros(value: Any, count: int, axis: int) -> Any:
    if isinstance(value, tuple | list):
        return tuple(prepend_zeros(item, count, axis) for item in value)
    shape = list(value.shape)
    shape[axis] = count
    return torch.cat([value.new_zeros(shape), value], axis)


class GhostCache:
    """Stands in for the cache during one attention call, whether or not there is a cache.

    Keys and values pass through `update` after biases, norms, adapters and rotary positions, so this is the
    one place that strips them all. Replacing the ghost's rows also cuts the gradient to them.

    The real cache holds real tokens only. Where it can, it holds them as a view, behind the ghost's zeros.
    """

    __slots__ = ("cache", "layout", "rows", "slots", "used")

    def __init__(self, cache: Any, slots: int) -> None:
        self.cache, self.slots = cache, slots
        self.rows = 0  # in front of attention's input
        self.layout: Any = None  # flash attention's
        self.used = False

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.used, cache = True, self.cache
        if self.rows:
            keys, values = keys[..., self.rows :, :], values[..., self.rows :, :]
        if self.layout is not None and self.layout.places is not None:
            if cache is not None:
                keys, values = cache.update(keys, values, layer, *args, **kwargs)
            return self.layout.insert_ghosts(keys), self.layout.insert_ghosts(values)
        if cache is None:
            states = prepend_zeros((keys, values), self.slots, -2)
        elif type(cache) is DynamicCache and not cache.offloading:
            states = self._grow(keys, values, layer, args, kwargs)
        elif type(cache) is StaticCache and not cache.offloading:
            states = self._fill(keys, values, layer, args, kwargs)
        else:
            states = prepend_zeros(unpaged(cache).update(keys, values, layer, *args, **kwargs), self.slots, -2)
        if self.layout is not None:
            self.layout.require_ghost_in_window(states[0].shape[-2])
        return states

    def _grow(self, keys: Tensor, values: Tensor, layer: int, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
        """A step costs one copy, as in stock decoding."""
        layers, slots, is_compiling = self.cache.layers, self.slots, is_dynamo_compiling()
        store: Any = layers[layer] if layer < len(layers) and not is_compiling else None
        # Cropping or reordering makes new tensors, which lack this.
        whole = getattr(store.keys, "with_ghosts", None) if type(store) is DynamicLayer else None
        if whole is not None and whole[0] == slots and whole[1] is store.values:
            keys, values = torch.cat((whole[2], keys), 2), torch.cat((whole[3], values), 2)
        else:
            keys, values = prepend_zeros(self.cache.update(keys, values, layer, *args, **kwargs), slots, -2)
            store = layers[layer]
            if torch.compiler.is_compiling() or type(store) is not DynamicLayer or keys.ndim != 4:
                return keys, values
        store.keys, store.values = keys[..., slots:, :], values[..., slots:, :]
        store.keys.with_ghosts = slots, store.values, keys, values
        return keys, values

    def _fill(self, keys: Tensor, values: Tensor, layer: int, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
        """A step costs no copy, as in stock decoding."""
        store, slots = self.cache.layers[layer], self.slots
        whole = _whole_buffers(store, slots)
        if whole is not None:
            # Written through views made here, a compiled step has each buffer as one input, and not as two aliases.
            own = store.keys, store.values
            store.keys, store.values = whole[0][:, :, slots:], whole[1][:, :, slots:]
        keys, values = self.cache.update(keys, values, layer, *args, **kwargs)
        is_buffer = type(store) in (StaticLayer, StaticSlidingWindowLayer) and keys is store.keys
        if whole is not None:
            store.keys, store.values = own
        if whole is not None and is_buffer:
            return whole
        states = prepend_zeros((keys, values), slots, -2)
        if is_buffer and not torch.compiler.is_compiling() and not (keys.requires_grad or values.requires_grad):
            store.keys, store.values = (compat.at_a_fixed_address(each)[:, :, slots:] for each in states)
            store.with_ghosts = slots, store.keys, store.values, states
        return states


def _whole_buffers(store: Any, slots: int) -> tuple[Tensor, Tensor] | None:
    """What a static layer's keys and values are views of, if they still are."""
    if not hasattr(store, "with_ghosts"):
        return None
    own_slots, keys, values, whole = store.with_ghosts
    if own_slots != slots or keys is not store.keys or values is not store.values:
        return None
    if not torch.compiler.is_compiling() and keys.data_ptr() != whole[0][:, :, slots:].data_ptr():  # unpickled
        return None
    return whole


def unpaged(cache: Any) -> Any:
    if "Paged" in type(cache).__name__:
        raise UnsupportedModelError("a paged cache has no place for the ghost. Use `generate`, not `generate_batch`.")
    return cache
