"""The mechanism, and nothing about files. Start with slot.py."""

from functools import partial

from .. import moved
from . import projections, slot
from .anatomy import (
    CACHE_NAMES,
    Backbone,
    Layer,
    cache_name_of,
    context_of,
    find_backbones,
    is_encoder,
    layers_of,
    towers_of,
    transformers_models_in,
)
from .attaching import attach, ghost_count, zero_tokens_in
from .counts import LEARNED, Asked, N, by_attention, checked_n, learned_in
from .hooks import hooks_in, paused, unpaused
from .support import check_n, check_support

__all__ = [
    "CACHE_NAMES",
    "LEARNED",
    "Asked",
    "Backbone",
    "Layer",
    "N",
    "attach",
    "by_attention",
    "cache_name_of",
    "check_n",
    "check_support",
    "checked_n",
    "context_of",
    "find_backbones",
    "ghost_count",
    "hooks_in",
    "is_encoder",
    "layers_of",
    "learned_in",
    "paused",
    "towers_of",
    "transformers_models_in",
    "unpaused",
    "zero_tokens_in",
]

for _names in (globals(), vars(projections), vars(slot)):
    _names["__getattr__"] = partial(moved.find, _names["__name__"])
