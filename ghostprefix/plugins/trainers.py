"""Keep what a Trainer runs beside its model, such as TRL's reference and rollouts, on the model's own softmax."""

import inspect
import warnings
from typing import Any

from torch import nn
from transformers import Trainer

from ..errors import UnsupportedModelError
from ..ghost import ghost_count, record_of, transformers_models_in, unwrap, wrap
from .checkpoints import Method

_RELOADED = "_ghostprefix_reloaded"
_GHOSTS_AT_FIRST = "_ghostprefix_ghosts_at_first"


class _Companion:
    """An attribute for a second model. One that TRL reloads from the first's path gets the first's ghost."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type) -> Any:
        if trainer is None or self.name not in vars(trainer):
            raise AttributeError(self.name)
        return vars(trainer)[self.name]

    def __set__(self, trainer: Any, model: Any) -> None:
        is_first = vars(trainer).get(self.name) is None  # later ones are the same model, prepared for its device
        vars(trainer)[self.name] = model
        if is_first and _path_of(model) and _path_of(model) == _path_of(vars(trainer).get("model")):
            # A model that the user chose is an argument of whatever sets it, or is not set by TRL.
            caller = inspect.stack(0)[1].frame
            is_given = any(model is value for value in caller.f_locals.values())
            if caller.f_globals.get("__name__", "").startswith("trl.") and not is_given:
                vars(trainer).setdefault(_RELOADED, set()).add(self.name)
                _match(model, trainer.model)

    def __delete__(self, trainer: Any) -> None:
        del vars(trainer)[self.name]


for _name in ("ref_model", "teacher_model"):
    setattr(Trainer, _name, _Companion(_name))


def build(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    _refuse_stock_rollouts(trainer)
    setattr(trainer, _GHOSTS_AT_FIRST, ghost_count(trainer.model))


def train(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The model may have been wrapped since the trainer was built."""
    _refuse_stock_rollouts(trainer)
    n = ghost_count(trainer.model)
    if getattr(trainer.args, "precompute_ref_log_probs", False) and n != getattr(trainer, _GHOSTS_AT_FIRST, n):
        raise UnsupportedModelError(
            "the reference's scores are from before `wrap`. Wrap first, then build the trainer."
        )
    for name in getattr(trainer, _RELOADED, ()):
        if (reloaded := getattr(trainer, name, None)) is not None:
            _match(reloaded, trainer.model)
    if isinstance(reference := getattr(trainer, "ref_model", None), nn.Module) and ghost_count(reference) != n:
        warnings.warn(
            f"The model has {n} ghosts, and the `ref_model` given has {ghost_count(reference)}.", stacklevel=3
        )
    return original(trainer, *args, **kwargs)


def _path_of(model: Any) -> str | None:
    inner = transformers_models_in(model) if isinstance(model, nn.Module) else []
    return inner[0].config.name_or_path if inner else None


def _match(companion: nn.Module, model: nn.Module) -> None:
    if ghost_count(companion) != (n := ghost_count(model)):
        unwrap(companion)
        if n:
            wrap(companion, n=n, allow_untested=True)  # it is of the model's own type


def _refuse_stock_rollouts(trainer: Any) -> None:
    # TRL's asynchronous trainers always use a server, and so have no switch.
    uses_vllm = getattr(trainer.args, "use_vllm", hasattr(trainer.args, "vllm_server_base_url"))
    if uses_vllm and (record := record_of(trainer.model)) and record.needs_hooks:
        raise UnsupportedModelError("vLLM would sample the rollouts without the ghost. Set use_vllm=False.")
