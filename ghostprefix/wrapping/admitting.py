"""The one rule for weights that enter a model: they bring the softmax that they were trained with.

If the user has called `wrap`, stock weights get that ghost, and weights with another n are refused.
"""

from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..ghost import LEARNED, learned_in, transformers_models_in
from . import adapter_ghosts, biases, folding
from .adapter_ghosts import BASE, AdapterGhosts, an_adapted_layer, described, learning_attentions, running_record
from .api import make_room_for_learned_n, unwrap, wrap_as_saved
from .record import KEY, LOG_N, Record
from .refits import AdapterRefits, Refit
from .state import is_by_loading, was_wrapped_by_user

Fields = dict[str, Any] | None  # of a record as it was saved; None for stock weights


def require_place(model: nn.Module, fields: Fields, source: str, name: str = BASE) -> None:
    """Raise, before anything changes, if the hooks cannot serve these weights."""
    record, running = _hooked(fields), running_record(model)
    if record is None or running is None or described(record) == described(running):
        return
    others = set(getattr(model, "peft_config", ())) - {name}
    if is_by_loading(model) and not any(AdapterGhosts.of(model).records.get(other) for other in others):
        return
    if (record.n, record.learn_n) == (running.n, True):  # the ghost that is there goes on to learn its n
        return
    kinds = [f"n={each.n}{' learned' * each.learn_n}" for each in (record, running)]
    raise InputError(
        f"{source} was trained with {kinds[0]}, and this model has {kinds[1]}. Load it into a model that is not "
        "wrapped, and it brings its own."
    )


def admit_base(model: Any, fields: Fields) -> None:
    """Give the model the softmax of the weights that replace all of its own."""
    record = _hooked(fields)
    if described(record) == described(running_record(model)) or (record is None and was_wrapped_by_user(model)):
        return
    unwrap(model)
    if fields:
        _give_ghost(model, fields)


def admit_adapter(model: Any, name: str, fields: Fields, source: str, *, trains: bool = False) -> None:
    known, record, running = AdapterGhosts.of(model), _hooked(fields), running_record(model)
    known.freeze(model, [known.owner])
    known.records[name] = running if record is None and was_wrapped_by_user(model) else record
    if fields and record and described(record) != described(running):
        _give_ghost(model, record.to_dict() | ({} if running else {"format": fields["format"]}))
    if fields and record and record.learn_n:
        known.log_n[name] = _learned_n(model, fields, source)
    holder = known.records.get(known.owner) if known.owner in getattr(model, "peft_config", ()) else None
    if name in known.log_n and (trains or name == known.owner or not (holder and holder.learn_n)):
        known.give_parameters_to(model, name)
    known.keep_on(model)
    if known.layer is None:  # prompt tuning leaves no layer to ask
        known.formula_of([*model.peft_config])


def require_stock_base(model: nn.Module, source: str) -> None:
    """Raise if an adapter that brings a refit would add it to weights that hold one."""
    folding.unfold(model)
    if biases.is_refitted(model):
        raise InputError(f"{source} brings a refit, and this model has one in its weights. Load it on its own base.")


def admit_refit(model: Any, name: str, refit: Refit | None, *, has_record: bool) -> None:
    """Have an adapter run with the refit that it was saved with. After `wrap`, a stock one gets the base's."""
    refits = AdapterRefits.of(model)
    refits.by_name[name] = refits.by_name.get(BASE) if not has_record and was_wrapped_by_user(model) else refit
    if an_adapted_layer(model) is None:  # prompt tuning leaves no layer to ask
        refits.by_name[BASE] = refits.shared_by([*model.peft_config])
    refits.attach(model)


def settle_on(model: Any, known: AdapterGhosts, names: list[str]) -> None:
    """Give a base that has lost its adapters the softmax of the weights `names`, which it now holds."""
    record = known.records.get(names[0], running_record(model))
    known.freeze(model, [known.owner])
    adapter_ghosts.forget(model)
    admit_base(model, record.to_dict() if record else None)
    known.give_parameters_to(model, names[0])


def _hooked(fields: Fields) -> Record | None:
    """Return the record if it needs hooks. An export's does not, since its ghost is among its weights."""
    record = None if fields is None else Record.from_dict(fields)
    return record if record and record.needs_hooks else None


def _give_ghost(model: Any, fields: dict[str, Any]) -> None:
    base = transformers_models_in(model)[0]
    setattr(base.config, KEY, fields)
    wrap_as_saved(model)
    make_room_for_learned_n(base)  # also if the ghost was refused, which the caller may yet mend


def _learned_n(model: nn.Module, fields: dict[str, Any], source: str) -> list[Tensor]:
    own, rows = [getattr(each, LEARNED) for each in learning_attentions(model)], fields.get(LOG_N, ())
    if len(rows) == len(distinct := [*map(id, learned_in(model).values())]):  # replicated layers may share theirs
        rows = [rows[distinct.index(id(parameter))] for parameter in own]
    if [len(row) for row in rows] != [len(parameter) for parameter in own]:
        raise InputError(f"the learned n of {source} does not fit this model's heads.")
    return [Tensor(row) for row in rows]
