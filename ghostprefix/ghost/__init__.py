"""Add the zero token to a model in memory. Start with slot.py. The other folders import the names below."""

from .attaching import attach, ghost_count, zero_tokens_by_name, zero_tokens_in
from .compiler import allow_modes_in_checkpoints, never_compiled_alone, pass_on, run_while_tracing
from .counts import N, by_attention, checked_n
from .custom.attaching import (
    detach_own,
    has_own_code,
    inner_model,
    is_own,
    names_attention,
    own_counts,
    own_hooks,
    own_modules,
)
from .custom.borrowing import Inputs, borrowed, call, copy_of
from .hooks import BASE, hooks_in, paused, unpaused
from .learned import LEARNED, learned_in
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
    has_position_table,
    is_decoder,
    is_encoder,
    layers_of,
    parameters_of,
    towers_of,
    transformers_models_in,
    windows_in,
)
from .transformers.backends import attention_backend
from .transformers.guard import place_refit
from .transformers.support import check_n, check_support
from .transformers.window import LONGEST_TEXT, require_window_support, set_window, window_of
