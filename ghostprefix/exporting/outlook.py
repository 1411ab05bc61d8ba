"""Tell from a model's structure, without its weights, which stock export it will have."""

import copy
from typing import Any

from transformers import DynamicCache

from ..errors import UnsupportedModelError
from ..ghost import Refit
from ..saving.folding import add_biases, bias_shapes, extra_biases
from ..saving.record import Record
from . import sinks, token

SINKS, TOKEN = "sinks", "token"


def stock_export_of(skeleton: Any, record: Record, refit: Refit | None) -> str:
    """Return SINKS, or else TOKEN, or raise with the reasons why there is neither."""
    if hasattr(skeleton.config, "quantization_config"):
        raise UnsupportedModelError("it is quantized")
    if refit:
        skeleton = copy.deepcopy(skeleton)
        add_biases(skeleton, bias_shapes(refit))
    require_no_bias_at_a_norm(skeleton.config)
    try:
        slides = any(DynamicCache(config=skeleton.config).is_sliding)
        sinks.laid_out(skeleton, None, has_own_window=slides)
    except UnsupportedModelError as error:
        not_by_sinks = error
    else:
        return SINKS
    try:
        token.require_whole_n(record)
        token.require_layout(skeleton)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"for sinks, {not_by_sinks}; and for a ghost token, {error}") from None
    return TOKEN


def require_no_bias_at_a_norm(config: Any) -> None:
    if on_norms := [name for name in extra_biases(config) if not name.endswith(".bias")]:
        raise UnsupportedModelError(
            f"its refit has a bias at a norm ({on_norms[0]}), and no stock architecture has a place for that"
        )


def what_is_left(skeleton: Any, record: Record) -> str:
    """Return the advice for a model that has no stock export as it is. `skeleton` has no refit."""
    try:
        stock_export_of(skeleton, record, None)
    except UnsupportedModelError:
        return "`export --merge` writes a checkpoint that needs ghostprefix."
    return "`export --merge` takes it. A stock export needs --no-refit, in `finetune` or on a stock model."
