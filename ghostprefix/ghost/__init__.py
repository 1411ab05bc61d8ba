"""The mechanism. Start with slot.py. The rest of the package imports from here alone."""

from .anatomy import CACHE_NAMES, Backbone, Layer, context_of, find_backbones, layers_of, transformers_models_in
from .baked import TOKEN, without_ghosts
from .hooks import hooks_in, paused, unpaused
from .record import KEY, Record, record_in
from .support import check_support
from .wrapping import attach, disabled, ghost_attached, is_wrapped, requested_record, require_count, unwrap, wrap

__all__ = [
    "CACHE_NAMES",
    "KEY",
    "TOKEN",
    "Backbone",
    "Layer",
    "Record",
    "attach",
    "check_support",
    "context_of",
    "disabled",
    "find_backbones",
    "ghost_attached",
    "hooks_in",
    "is_wrapped",
    "layers_of",
    "paused",
    "record_in",
    "requested_record",
    "require_count",
    "transformers_models_in",
    "unpaused",
    "unwrap",
    "without_ghosts",
    "wrap",
]
