"""The earlier names of modules and classes, which programs, pickles and saved folders may still use."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

_LEAST_SQUARES = [
    "",
    *(f".{x}" for x in "adapters attempt block layers method neurons offsets regression shares".split()),
]
_FOR_TRANSFORMERS = """anatomy attention backends bypass guard projections support tested weighting fast fast.cache
fast.flash fast.flex fast.memo""".split()
_IN_WRAPPING = "admitting generation mark own_models patches portable record sink_export token_export weights".split()
_IN_STATE = "RecordHolder SaveWithRecord holders_in is_by_loading record_of record_of_config".split()

# A module that is gone -> where it went, which may be gone too.
MODULES = {
    **{f"ghost.{name}": f"ghost.transformers.{name}" for name in _FOR_TRANSFORMERS},
    **{f"ghost.{name}": f"ghost.custom.{name}" for name in ("handwritten", "multihead")},
    "ghost.custom.handwritten": "ghost.custom.flow",
    "ghost.own": "ghost.custom.hooks",
    "ghost.own_attaching": "ghost.custom.attaching",
    "reference.own": "reference.swap",
    "saved": "wrapping",
    **{f"saved.{name}": f"wrapping.{name}" for name in _IN_WRAPPING},
    **{f"saved.{name}": f"wrapping.patches.{name}" for name in ("adapters", "checkpoints", "trainers")},
    "saved.softmaxes": "wrapping.adapter_ghosts",
    "saved.wrapping": "wrapping.api",
    "checkpoint": "models.source",
    "distillation": "recipes.handover",
    "exporting": "recipes.export",
    "measurement": "recipes.outliers",
    "verification": "recipes.verify",
    "verification.report": "recipes.verify.report",
    "plugins": "saved.patches",
    **{f"plugins.{name}": f"saved.{name}" for name in ("adapters", "checkpoints", "trainers")},
    "plugins.cards": "output.cards",
    "recipes.quantize.structure": "models.structure",
    "ghost.sharding": "ghost.backends",
    **{f"training.refit{name}": "moved" for name in _LEAST_SQUARES},
    **{f"ghost.{name}": f"saved.{name}" for name in ("mark", "record", "wrapping")},
    **{f"ghost.{name}": f"ghost.fast.{name}" for name in ("cache", "flash", "flex")},
    **{f"models.{name}": f"saved.{name}" for name in ("generation", "weights")},
    "ghost.baked": "saved.token_export",
    "ghost.sinks": "saved.sink_export",
    "ghost.witness": "ghost.bypass",
}
_LEFT_GHOST = {
    "record": "KEY Record drop_record fields_in_tags formula is_by_loading record_in record_of record_of_config",
    "sink_export": "sink_error sink_limit sink_logit sinks_at",
    "token_export": "TOKEN lost_record without_ghosts",
    "wrapping": """disabled ghost_attached is_wrapped make_room_for_learned_n requested_record stock_softmax unwrap wrap
        wrap_as_saved""",
}
_OF_LEAST_SQUARES = "weight_of Outcome UndoDecay first_matrices obstacle refit_if_better set_aside".split()
# A name that left its module -> where it went.
NAMES = {
    **{f"saved.record.{name}": f"wrapping.state.{name}" for name in _IN_STATE},
    "saved.record.is_imposed": "wrapping.state.was_wrapped_by_user",
    "saved.softmaxes.Softmaxes": "wrapping.adapter_ghosts.AdapterGhosts",
    "saved.wrapping.GhostIsDue": "wrapping.api.WrapOnFirstCall",
    **{f"ghost.{name}": f"saved.{home}.{name}" for home, names in _LEFT_GHOST.items() for name in names.split()},
    "training.refit.weight_of": "models.structure.weight_of",
    "training.refit.__all__": "moved._OF_LEAST_SQUARES",
    **{f"training.refit.{name}": "moved.least_squares" for name in _OF_LEAST_SQUARES[1:]},
    "ghost.projections.SlotWithoutCache": "ghost.projections.CachelessAttentionHooks",
    "ghost.projections.Strip": "ghost.projections.ZeroGhostRows",
    "ghost.record.Kept": "saved.record.RecordHolder",
    "ghost.slot.Rows": "ghost.hooks.Hooks",
    "ghost.slot.Slot": "ghost.attention.AttentionHooks",
    "ghost.witness.Tally": "ghost.bypass.CountCalls",
    "ghost.witness.Witness": "ghost.bypass.RequireCalls",
}


def least_squares(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands for the package's own helpers of a refit that it no longer has, so that importing them still works."""
    raise NotImplementedError(
        "ghostprefix no longer refits by least squares. Call `ghostprefix.refit(model, tokenizer)`."
    )


def find(module: str, name: str) -> Any:
    """Return what `name` in `module` used to be. Modules use this as their `__getattr__`."""
    old = f"{module}.{name}".removeprefix(f"{__package__}.")
    if old in MODULES:
        return sys.modules[f"{module}.{name}"]
    is_gone = (owner := old.rpartition(".")[0]) in MODULES
    # Tools that inspect every module must not import torch.
    if old not in NAMES and not (is_gone and (name == "__all__" or not name.startswith("__"))):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, name = (NAMES.get(old) or f"{MODULES[owner]}.{name}").rpartition(".")
    return getattr(import_module(f".{home}", __package__), name)


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return find(self.__name__, name)


def install() -> None:
    sys.modules.update({f"{__package__}.{old}": _MovedModule(f"{__package__}.{old}") for old in MODULES})
