"""The mechanism, and nothing about files. Start with slot.py. These names are its front door."""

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
from .attaching import attach, ghost_count, zero_tokens_by_name, zero_tokens_in
from .counts import LEARNED, Asked, N, by_attention, checked_n, learned_in
from .hooks import hooks_in, paused, unpaused
from .support import check_n, check_support

for _names in (globals(), vars(projections), vars(slot)):
    _names["__getattr__"] = partial(moved.find, _names["__name__"])
