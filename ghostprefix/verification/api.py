"""`verify`: prepare a model and its input for the checks, and leave the model as it was."""

from typing import Any

from torch import nn
from tqdm.auto import tqdm

from ..evaluation import evaluating
from ..ghost.anatomy import find_backbones, transformers_models_in
from ..ghost.hooks import unpaused
from ..ghost.support import check_support
from ..ghost.wrapping import ghost_attached, requested_record
from .checks import Checker
from .exported import verify_export
from .inputs import input_ids, require_plain_weights, require_room
from .report import Report


def verify(
    model: nn.Module, *, tokenizer: Any = None, text: str | None = None, n: int | None = None, progress: bool = False
) -> Report:
    """Compare `model` under the ghost with explicit softmax_n, in float64, and report whether it `.passed`.

    The model need not be wrapped, may be of an untested type, and is left as it was. With a `tokenizer` the
    input is `text` or a built-in sentence; without one it is seeded random tokens. `n` is as in `wrap`.
    An export is checked as a stock model, through the `tokenizer`.
    """
    check_support(model, find_backbones(model), allow_untested=True)
    require_plain_weights(model)
    record = requested_record(model, n)
    if record.token_id is not None:
        return verify_export(model, tokenizer, record, text)
    outermost = transformers_models_in(model)[0]
    ids = input_ids(outermost, tokenizer, text)
    require_room(model, len(ids), ids.device)
    with (
        tqdm(total=Checker.PASSES, desc="verify", unit="pass", leave=False, disable=None if progress else True) as bar,
        evaluating(model),
        unpaused(),
        ghost_attached(model, record.n),
    ):
        checks = Checker(_token_level(model), ids.clone(), record.n, bar.update).all_checks()
    return Report(outermost.config.name_or_path or outermost.config.model_type, record.n, tuple(checks))


def _token_level(model: nn.Module) -> nn.Module:
    """A head that pools tokens has no output per token to compare, so its backbone stands in for it."""
    outermost = transformers_models_in(model)[0]
    return model if outermost.get_output_embeddings() is not None else outermost.base_model
