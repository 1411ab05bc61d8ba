"""The mechanism. Start with slot.py. The rest of the package imports from here alone."""

from . import mark
from .anatomy import CACHE_NAMES, Backbone, Layer, context_of, find_backbones, layers_of, transformers_models_in
from .baked import TOKEN, lost_record, without_ghosts
from .hooks import hooks_in, paused, unpaused
from .record import KEY, Record, fields_in_tags, is_by_loading, record_in, record_of, record_of_config
from .sinks import sink_error, sink_limit, sinks_at
from .support import check_support
from .wrapping import (
    attach,
    disabled,
    ghost_attached,
    ghost_count,
    is_wrapped,
    requested_record,
    require_count,
    stock_softmax,
    unwrap,
    wrap,
    wrap_as_saved,
)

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
    "fields_in_tags",
    "find_backbones",
    "ghost_attached",
    "ghost_count",
    "hooks_in",
    "is_by_loading",
    "is_wrapped",
    "layers_of",
    "lost_record",
    "mark",
    "paused",
    "record_in",
    "record_of",
    "record_of_config",
    "requested_record",
    "require_count",
    "sink_error",
    "sink_limit",
    "sinks_at",
    "stock_softmax",
    "transformers_models_in",
    "unpaused",
    "unwrap",
    "without_ghosts",
    "wrap",
    "wrap_as_saved",
]
