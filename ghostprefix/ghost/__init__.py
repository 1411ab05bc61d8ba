"""The mechanism, and nothing about files. Start with slot.py. These names are its front door."""

from functools import partial

from .. import moved
from . import slot
from .attaching import attach, ghost_count, zero_tokens_by_name, zero_tokens_in
from .counts import LEARNED, Asked, N, by_attention, checked_n, learned_in
from .custom.attaching import inner_model, is_own, own_counts
from .custom.borrowing import Inputs, borrowed, call, copy_of
from .hooks import hooks_in, paused, unpaused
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
from .transformers.support import check_n, check_support

for _names in (globals(), vars(slot)):
    _names["__getattr__"] = partial(moved.find, _names["__name__"])
# What `from ghostprefix.ghost import *` has always given. moved.py finds those that now live in wrapping/.
__all__ = """CACHE_NAMES KEY LEARNED TOKEN Asked Backbone Layer N Record attach by_attention cache_name_of check_n
check_support checked_n context_of disabled drop_record fields_in_tags find_backbones formula ghost_attached ghost_count
hooks_in is_by_loading is_encoder is_wrapped layers_of learned_in lost_record make_room_for_learned_n mark paused
record_in record_of record_of_config requested_record sink_error sink_limit sink_logit sinks_at stock_softmax towers_of
transformers_models_in unpaused unwrap without_ghosts wrap wrap_as_saved zero_tokens_in""".split()
