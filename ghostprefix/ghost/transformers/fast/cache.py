"""Keep the ghost's zeros in the KV cache, so that a step copies nothing.

Each layer of the cache stores tensors that have the ghost's zeros in front, and shows its callers only the real tokens.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache, StaticLayer, StaticSlidingWindowLayer

from ....internals import IS_TRANSFORMERS_5, overriding
from ...slot import GhostCache, prepend_zeros


class _LayerWithGhosts(DynamicLayer):
    """Holds its keys and values behind `count` zeros. Asking for either makes it a stock layer again."""

    count: int
    with_ghosts: tuple[Tensor, Tensor]

    def get_seq_length(self) -> int:
        return self.keys.shape[-2] if "keys" in vars(self) else self.with_ghosts[0].shape[-2] - self.count

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        return getattr(self.as_stock(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_stock().__reduce_ex__(protocol)

    def as_stock(self: Any) -> Any:
        count = vars(self).pop("count")
        for name, states in zip(("keys", "values"), vars(self).pop("with_ghosts"), strict=True):
            vars(self).setdefault(name, states[..., count:, :].contiguous())
        self.__class__ = DynamicLayer
        return self


class CopyFreeCache(GhostCache):
    def store_and_add_ghost(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cache = self.cache
        if type(cache) in (DynamicCache, StaticCache) and not cache.offloading and args[0] < len(cache.layers):
            layer = cache.layers[args[0]]
            is_dynamic = type(layer) is _LayerWithGhosts or (type(layer) is DynamicLayer and layer.get_seq_length())
            if is_dynamic and not torch.compiler.is_compiling():
                return self._grow(layer, keys, values)
            if type(layer) in (StaticLayer, StaticSlidingWindowLayer):
                return self._fill(layer, keys, values, *args, **kwargs)
        return super().store_and_add_ghost(keys, values, *args, **kwargs)

    def _grow(self, layer: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append to a dynamic cache's layer with one copy, as stock decoding does."""
        own = vars(layer)
        if "keys" in own or "values" in own or layer.count != self.keys:  # it is a stock layer, or was written to
            if "keys" not in own or "values" not in own:
                layer.as_stock()
            key_zeros = keys.new_zeros((*keys.shape[:-2], self.keys, keys.shape[-1]))
            value_zeros = key_zeros
            if values.shape != keys.shape:  # as in latent attention
                value_zeros = values.new_zeros((*values.shape[:-2], self.keys, values.shape[-1]))
            old_keys, old_values = (key_zeros, own.pop("keys")), (value_zeros, own.pop("values"))
            layer.__class__, layer.count = _LayerWithGhosts, self.keys
        else:
            old_keys, old_values = layer.with_ghosts[:1], layer.with_ghosts[1:]
        layer.with_ghosts = torch.cat((*old_keys, keys), -2), torch.cat((*old_values, values), -2)
        return layer.with_ghosts

    def _fill(self, layer: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Write into a static cache's layer with no copy, as stock decoding does."""
        if not (torch.compiler.is_compiling() or keys.requires_grad or values.requires_grad or self._buffers(layer)):
            self._make_room(layer, keys, values)
        buffers = self._buffers(layer)
        if buffers is None:
            return super().store_and_add_ghost(keys, values, *args, **kwargs)
        # Written through views made here, a compiled step has each buffer as one input, and not as two aliases.
        own = layer.keys, layer.values
        layer.keys, layer.values = (buffer[:, :, self.keys :] for buffer in buffers)
        keys, values = self.cache.update(keys, values, *args, **kwargs)
        is_buffer, (layer.keys, layer.values) = keys is layer.keys, own
        # Past its window, a sliding layer returns more than it keeps.
        return buffers if is_buffer else prepend_zeros((keys, values), self.keys, -2)

    def _make_room(self, layer: Any, keys: Tensor, values: Tensor) -> None:
        if layer.is_initialized:
            buffers = prepend_zeros((layer.keys, layer.values), self.keys, -2)
        else:
            with overriding(layer, max_cache_len=layer.max_cache_len + self.keys):
                layer.lazy_initialization(*(keys, values) if IS_TRANSFORMERS_5 else (keys,))
            buffers = layer.keys, layer.values
        for buffer in buffers:  # CUDA graphs would otherwise copy it for every step, or give up
            torch._dynamo.mark_static_address(buffer)
        layer.keys, layer.values = (buffer[:, :, self.keys :] for buffer in buffers)
        layer.with_ghosts = self.keys, layer.keys, layer.values, buffers

    def _buffers(self, layer: Any) -> tuple[Tensor, Tensor] | None:
        """Return what a static layer's keys and values are views of, if they still are."""
        if not hasattr(layer, "with_ghosts"):
            return None
        count, keys, values, buffers = layer.with_ghosts
        if count != self.keys or keys is not layer.keys or values is not layer.values:
            return None
        was_unpickled = not torch.compiler.is_compiling() and keys.data_ptr() != buffers[0][:, :, count:].data_ptr()
        return None if was_unpickled else buffers
