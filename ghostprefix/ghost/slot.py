"""The trick: a zero token in front of every sequence turns stock softmax into softmax_1.

Its key scores 0 against every query, which adds exp(0) = 1 to the denominator, and its value adds nothing.
`Slot` puts the token in front of attention's input, keeps its key and value zero and visible, and drops its output.
It keeps no state between calls, so checkpointing, threads and copies need no care.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError
from . import backends, weighting
from .cache import GhostCache, prepend_zeros
from .counts import LEARNED
from .hooks import Args, Hooks, Kwargs, once

# Attention's inputs that hold one entry per token, and the axis of the tokens.
PER_TOKEN = {"position_embeddings": -2, "position_ids": -1, "attention_scaling": -2}


class Slot(Hooks):
    """With `n` zero tokens. Or with one, whose score is `log_n`, or else the attention's own learned ln n."""

    log_n: float | None = None
    learns = False

    def __init__(self, n: float, *, learns: bool, parameters: list[str], cache_name: str) -> None:
        super().__init__(n if isinstance(n, int) and not learns else 1)
        if learns or n != self.n:
            self.log_n, self.learns = math.log(n), learns
        self.positions = {name: index for index, name in enumerate(parameters)}
        self.cache_name = cache_name

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if len(args) > 1:
            args, kwargs = self.by_keyword(args, kwargs)
        ghost = kwargs[self.cache_name] = GhostCache(kwargs.get(self.cache_name), self.n)
        # A single token needs no ghost row to line up with the causal mask, only the ghost's key and value.
        if (args[0] if args else kwargs["hidden_states"]).shape[1] > 1:
            ghost.rows = self.n
        elif kwargs.get("attention_mask") is None and self.log_n is None and backends.is_dense(module):
            return args, kwargs
        return self.with_ghost(module, args, kwargs, ghost)

    def by_keyword(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return args[:1], dict(zip(list(self.positions)[1:], args[1:], strict=False), **kwargs)

    def with_ghost(self, module: nn.Module, args: Args, kwargs: Kwargs, ghost: GhostCache) -> tuple[Args, Kwargs]:
        hidden = args[0] if args else kwargs["hidden_states"]
        if self.log_n is not None:
            kwargs["attention_mask"] = weighting.float_mask(module, hidden, kwargs, ghost)
        backends.reveal_ghost(module, hidden, kwargs, ghost, may_add_a_token=bool(self.cache_name))
        if self.log_n is not None:
            log_n = getattr(module, LEARNED) if self.learns else self.log_n
            kwargs["attention_mask"] = weighting.weighted(kwargs["attention_mask"], log_n, ghost.slots - 1)
        if not ghost.rows:
            return args, kwargs
        for name, axis in PER_TOKEN.items():
            if kwargs.get(name) is not None:
                kwargs[name] = once(prepend_zeros, kwargs[name], ghost.rows, axis)
        hidden = prepend_zeros(hidden, ghost.rows, 1)  # [B, T, D] -> [B, n + T, D]
        return ((hidden,), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        cache = kwargs[self.cache_name]
        # A layer that shares an earlier layer's keys and values gets the ghost's with them.
        if not cache.used and not getattr(module, "is_kv_shared_layer", False):
            raise UnsupportedModelError(
                f"{type(module).__name__} did not pass its keys and values through the cache's `update`, "
                "so the ghost cannot reach them."
            )
        return (
            None
            if not cache.rows and output[-1] is None and len(output) == 2
            else without_ghost(output, cache.rows, cache.slots)
        )


def without_ghost(output: Any, rows: int, slots: int) -> Any:
    """Attention's output, and its weights if it returned them."""
    if type(output) is not tuple:
        return output[:, rows:].contiguous() if isinstance(output, Tensor) else without_ghost((*output,), rows, slots)
    if len(output) > 1 and (weights := output[1]) is not None:
        if not torch.compiler.is_compiling():
            weights.ghosts = rows, slots  # transformers 4 records weights before any hook runs
        output = (output[0], real_weights(weights, rows, slots), *output[2:])
    return (output[0][:, rows:].contiguous(), *output[1:]) if rows else output


def real_weights(weights: Tensor, rows: int, slots: int) -> Tensor:
    """Flex attention returns each row's log-sum-exp in place of its weights."""
    return weights[..., rows:] if weights.ndim == 3 else weights[..., rows:, slots:]


class Rows(Hooks):
    """Older pickles hold these beside their slots, which need none."""
