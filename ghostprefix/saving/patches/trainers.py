"""Keep what a Trainer runs beside its model, such as TRL's reference and rollouts, on the model's own softmax."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers.trainer_utils import get_last_checkpoint

from ...errors import InputError, UnsupportedModelError
from ...ghost import BASE, LEARNED, ghost_count, learned_in, transformers_models_in
from ...output.files import read_json
from .. import migrations, patches
from ..admitting import admit, require_place
from ..folding import has_folded_refit
from ..installing import install, remove_ghost, require_whole
from ..own_models import STATE_KEY, own_record
from ..record import KEY, REFITTED
from ..state import State, active_ghost, described, needs_hooks
from ..stored import read_ghost
from . import Method
from .checkpoints import on_load, setting

_IS_RELOADED = "_ghostprefix_is_reloaded"
_GHOST_AT_FIRST = "_ghostprefix_ghost_at_first"


def build(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    _require_support(trainer)
    setattr(trainer, _GHOST_AT_FIRST, described(active_ghost(trainer.model)))


def build_in_trl(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Give the model's ghost to the reference that TRL loads from the model's path."""
    with setting(on_load, partial(_match_if_reloaded, trainer)):
        original(trainer, *args, **kwargs)


def train(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Check the model before a Trainer starts, and match its checkpoint and reference model to its ghost."""
    if checkpoint := args[0] if args else kwargs.get("resume_from_checkpoint"):
        folder = get_last_checkpoint(trainer.args.output_dir) if checkpoint is True else checkpoint
        _admit_checkpoint(trainer.model, Path(folder or trainer.args.output_dir))
    _require_support(trainer)
    n = ghost_count(trainer.model)
    has_scores = getattr(trainer.args, "precompute_ref_log_probs", False)
    if has_scores and described(active_ghost(trainer.model)) != getattr(trainer, _GHOST_AT_FIRST):
        raise UnsupportedModelError(
            "the reference's scores are from before `wrap` or `refit`. Wrap first, then build the trainer."
        )
    for companion in (getattr(trainer, name, None) for name in ("ref_model", "teacher_model")):
        if isinstance(companion, nn.Module) and any(_IS_RELOADED in vars(part) for part in companion.modules()):
            _match(companion, trainer.model)
    reference = getattr(trainer, "ref_model", None)
    if isinstance(reference, nn.Module) and ghost_count(reference) != n:
        patches.require(patches.REFERENCES)
        warnings.warn(
            f"The model has {n} ghosts, and the `ref_model` given has {ghost_count(reference)}.", stacklevel=3
        )
    monitors = [each for each in trainer.callback_handler.callbacks if hasattr(each, "adds_to_logs")]
    for monitor in monitors:
        monitor.order(trainer.callback_handler.callbacks)
    try:
        return original(trainer, *args, **kwargs)
    finally:  # a step that fails does not end, and would leave a monitor's hooks behind
        for monitor in monitors:
            monitor.on_step_end()


def _admit_checkpoint(model: nn.Module, folder: Path) -> None:
    """Wrap or unwrap the model to match the checkpoint that a Trainer resumes from.

    The Trainer reads only its weights, and not strictly.
    """
    if (folder / "config.json").is_file() and transformers_models_in(model):
        config = read_json(folder / "config.json")
        ghost = read_ghost(config.get(KEY), str(folder))
        require_place(model, ghost, str(folder))
        if REFITTED in (config.get("text_config") or config):
            migrations.add_biases_of(model, folder)
        elif has_folded_refit(model):
            raise InputError(f"this model has a refit in its weights, and {folder} has none. Load that checkpoint.")
        admit(model, BASE, ghost)
    elif (folder / "model.safetensors").is_file() and not own_record(model):
        with safe_open(folder / "model.safetensors", "pt") as weights:
            if any(key.endswith(STATE_KEY) for key in weights.keys()):  # noqa: SIM118
                raise InputError(f"{folder} was trained with the ghost. Wrap the model as it was, and resume again.")


def names_to_decay(original: Method, /, *args: Any, **kwargs: Any) -> list[str]:
    """Leave a learned n out of weight decay. It is a bias on one score, and a Trainer decays no bias."""
    return [name for name in original(*args, **kwargs) if not name.endswith(LEARNED)]


def _match_if_reloaded(trainer: Any, loaded: Any) -> None:
    # Until `build` has run, TRL loads the model itself and its reward models.
    models = transformers_models_in(trainer.model) if hasattr(trainer, _GHOST_AT_FIRST) else []
    if models and models[0].config.name_or_path == loaded.config.name_or_path:
        vars(loaded)[_IS_RELOADED] = True
        _match(loaded, trainer.model)


def _match(companion: nn.Module, model: nn.Module) -> None:
    """Give a reference the ghost that the model has now, with a learned n frozen."""
    ghost = active_ghost(model)
    if described(ghost) == described(active_ghost(companion)):
        return
    remove_ghost(companion)
    if ghost:
        state = State.new(companion, ghost.record, ghost)
        install(companion, state)
        state.give_parameters_to(companion, state.owner)
    for log_n in learned_in(companion).values():
        log_n.requires_grad_(False)


def _require_support(trainer: Any) -> None:
    if not needs_hooks(trainer.model):
        return
    require_whole(trainer.model)
    patches.require(patches.TRAINING, patches.saving_of(trainer.model))  # now, and not after the training
    # TRL's asynchronous trainers always use a server, and so have no switch.
    if getattr(trainer.args, "use_vllm", hasattr(trainer.args, "vllm_server_base_url")):
        raise UnsupportedModelError("vLLM would sample the rollouts without the ghost. Set use_vllm=False.")
