"""Make weights that are loaded into a model run with the ghost that they were trained with.

If the user has called `wrap`, stock weights get the base's ghost, and weights with another n are refused.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..ghost import LEARNED, learned_in
from ..ghost.hooks import BASE
from .folding import has_folded_refit, stock_softmax_refusal
from .installing import install_or_defer, remove_ghost
from .state import Ghost, Origin, State, an_adapted_layer, described, learning_attentions, record_of, snapshot, state_of


def require_place(model: nn.Module, ghost: Ghost | None, source: str, name: str = BASE) -> None:
    """Raise, before anything changes, if the model cannot run these weights with their ghost."""
    state, running = state_of(model), record_of(model)
    if name != BASE and has_folded_refit(model):
        if ghost and ghost.refit:
            raise InputError(f"{source} brings a refit, and this model has one in its weights. Use its own base.")
        if ghost is None and state and state.origin is not Origin.WRAP:
            raise stock_softmax_refusal(f"{source} was trained with stock softmax, but this model")
    if ghost is None or running is None:
        return
    if not running.needs_hooks:
        raise InputError(f"{source} brings a ghost, and this model is an export, which has one. Load it on its base.")
    if state is None or ghost.record.formula == running.formula:
        return
    others = set(getattr(model, "peft_config", ())) - {name}
    if state.origin is Origin.LOADER and not any(map(state.ghost_of, others)):
        return
    if (ghost.record.n, ghost.record.learn_n) == (running.n, True):  # the ghost that is there goes on to learn its n
        return
    kinds = [f"n={each.n} learned" if each.learn_n else f"n={each.n}" for each in (ghost.record, running)]
    raise InputError(
        f"{source} was trained with {kinds[0]}, and this model has {kinds[1]}. Load it into a model that is not "
        "wrapped, and it brings its own."
    )


def admit(model: Any, name: str, ghost: Ghost | None, *, trains: bool = False) -> None:
    """Make the base or adapter `name`, which has just been loaded, run with the ghost that it was saved with."""
    state = snapshot(model) or (State.new(model, ghost.record, None) if ghost else None)
    if state is None or not state.record.needs_hooks:
        return
    if ghost is None and state.origin is Origin.WRAP:
        ghost = state.ghosts[BASE]
    if an_adapted_layer(model) is None:  # prompt tuning leaves no layer to ask, so there is one ghost for all
        is_beside_others = name != BASE and len(getattr(model, "peft_config", ())) > 1
        if is_beside_others and described(ghost) != described(state.ghosts[BASE]):
            raise InputError(f"{[*model.peft_config]} differ in their ghost. Use them one at a time.")
        if ghost is None:
            return remove_ghost(model)
        name, state.ghosts, state.owner = BASE, {}, BASE
    if ghost and ghost.record.formula != state.record.formula:
        state.record, state.origin = ghost.record, Origin.LOADER
    owners_ghost = state.ghosts.get(state.owner) if state.owner != BASE else None
    state.ghosts[name] = ghost
    install_or_defer(model, state)
    if ghost and ghost.log_n:
        state.ghosts[name] = replace(ghost, log_n=_for_each_attention(model, [*ghost.log_n]))
        if trains or name == state.owner or not (owners_ghost and owners_ghost.log_n):
            state.give_parameters_to(model, name)


def _for_each_attention(model: nn.Module, rows: list[Tensor]) -> list[Tensor]:
    parameters = [getattr(attention, LEARNED) for attention in learning_attentions(model)]
    distinct = [*map(id, learned_in(model).values())]
    if len(rows) == len(distinct):  # replicated layers may share theirs
        rows = [rows[distinct.index(id(parameter))] for parameter in parameters]
    if [len(row) for row in rows] != [len(parameter) for parameter in parameters]:
        raise InputError("the adapter's learned n does not fit this model's heads.")
    return rows
