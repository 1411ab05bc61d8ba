"""The mechanism, and nothing about files. Start with slot.py. These names are its front door."""

from .. import moved
from . import slot
from .attaching import attach, ghost_count, zero_tokens_by_name, zero_tokens_in
from .counts import LEARNED, Asked, N, by_attention, checked_n, learned_in
from .custom.attaching import inner_model, is_own, own_counts
from .custom.borrowing import Inputs, borrowed, call, copy_of
from .hooks import BASE, hooks_in, paused, unpaused
from .refit import BOS, MAX_LENGTH, POSITIONS, Refit, lift_hooks, position_path
from .sdpa import WIDEST
from .sdpa import attend as attend_with_ghost
from .transformers.anatomy import (
    CACHE_NAMES,
    Backbone,
    Layer,
    cache_name_of,
    context_of,
    find_backbones,
    is_encoder,
    layers_of,
    parameters_of,
    towers_of,
    transformers_models_in,
)
from .transformers.guard import place_refit
from .transformers.support import check_n, check_support

vars(slot)["__getattr__"] = moved.gone_class
