"""A model of one's own has no config, so its record goes in its `state_dict`. docs/saving.md has the format."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ghost.attaching import is_damaged
from ..ghost.counts import Asked, checked_n
from ..ghost.custom.attaching import Inputs, attach_own, heads_by_attention, inner_model
from ..ghost.hooks import hooks_in
from ..ghost.learned import learned_in
from .record import Record

STATE_KEY = "ghostprefix_record"  # also an attribute, because torch's distributed checkpoints look each key up


def wrap_own(model: nn.Module, n: Asked, learn_n: bool | None, inputs: Inputs | None) -> None:
    root, current = inner_model(model), own_record(model)
    known = current or Record()
    record = Record(known.n if n is None else checked_n(n), learn_n=known.learn_n if learn_n is None else learn_n)
    if current and (record.n != current.n or current.learn_n > record.learn_n):
        raise InputError(f"the model already has {current.formula}. Unwrap it before you ask for {record.formula}.")
    if record.learn_n > known.learn_n and isinstance(model, nn.parallel.DistributedDataParallel):
        raise InputError("DDP would not average the gradient of a new parameter. Wrap first, and then apply DDP.")
    if record == current and STATE_KEY in vars(root) and not is_damaged(root):
        if inputs is not None:
            heads_by_attention(root, inputs)
        return
    attach_own(root, record.n, learn_n=record.learn_n, inputs=inputs)
    forget_own_record(root)
    vars(root)[STATE_KEY] = torch.tensor([*json.dumps(record.to_dict()).encode()], dtype=torch.uint8, device="cpu")
    handles = root.register_state_dict_post_hook(_write), root.register_load_state_dict_pre_hook(_compare)
    hooks_in(root, recurse=False)[0].handles += handles


def own_record(model: nn.Module) -> Record | None:
    return next((_decoded(vars(each)[STATE_KEY]) for each in model.modules() if STATE_KEY in vars(each)), None)


def forget_own_record(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(STATE_KEY, None)


def _decoded(text: Tensor) -> Record:
    try:  # a tool may have cast every entry to a float
        fields = json.loads(bytes(text.double().round().int().tolist()))
    except (ValueError, TypeError) as error:
        raise InputError(f"the entry {STATE_KEY!r} of this state_dict is damaged.") from error
    return Record.from_dict(fields)


def _write(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state[prefix + STATE_KEY] = vars(model)[STATE_KEY].clone()


def _compare(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + STATE_KEY not in state:  # stock weights, which the user has chosen to give the ghost
        state |= {prefix + name: log_n for name, log_n in learned_in(model).items() if prefix + name not in state}
        return
    saved, own = _decoded(state.pop(prefix + STATE_KEY)), _decoded(vars(model)[STATE_KEY])
    if saved.fixed_n != own.fixed_n:
        asked = f"n={saved.to_dict()['n']}" + ", learn_n=True" * saved.learn_n
        raise InputError(
            f"these weights were trained with {saved.formula}, and the model has {own.formula}. Wrap it with {asked}, "
            f"or delete {prefix + STATE_KEY!r} from the state_dict if you mean to change it."
        )
