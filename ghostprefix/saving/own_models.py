"""Wrap a user's own model, and keep its record in its `state_dict`, since it has no config."""

import json
import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, UnsupportedModelError
from ..ghost.attaching import is_damaged
from ..ghost.counts import checked_n
from ..ghost.custom.attaching import attach_own, inner_model, own_hooks, remember, run_trial
from ..ghost.custom.borrowing import Inputs
from ..ghost.hooks import hooks_in
from ..ghost.learned import learned_in
from ..options import Asked, Json
from .patches import Method
from .record import LOG_N, Record

log = logging.getLogger(__name__)
STATE_KEY = "ghostprefix_record"  # also an attribute, because torch's distributed checkpoints look each key up


def wrap_own(model: nn.Module, n: Asked, learn_n: bool | None, inputs: Inputs | None) -> None:
    root = inner_model(model)
    found = None if inputs is None else run_trial(root, inputs)
    if root in own_hooks(root) and STATE_KEY not in vars(root) and n is None and learn_n is None:
        return remember(root, found or {})  # it is a part of a wrapped model, whose n it keeps
    current, record = own_record(root), _requested_record(root, n, learn_n)
    if record.learn_n and not (current and current.learn_n) and isinstance(model, nn.parallel.DistributedDataParallel):
        raise InputError("DDP would not average the gradient of a new parameter. Wrap first, and then apply DDP.")
    is_as_asked = record == current and STATE_KEY in vars(root) and not is_damaged(root)
    if is_as_asked and (found or {}).keys() <= own_hooks(root).keys():
        remember(root, found or {})
    else:
        attach_own(root, record.n, learn_n=record.learn_n, found=found)
        _start_recording(root, record)
    if found:
        log.info("The ghost is in %s.", ", ".join(hooks.name for hooks in found.values() if hooks.heads))


def _requested_record(model: nn.Module, n: Asked, learn_n: bool | None) -> Record:
    """Return the record that `wrap` would give the model, or raise if it conflicts with its own or its parts'."""
    records = own_records(model)
    known = next(iter(records.values()), Record())
    record = Record(known.n if n is None else checked_n(n), learn_n=known.learn_n if learn_n is None else learn_n)
    for path, each in records.items():
        if each.n != record.n or (each.learn_n and not record.learn_n):
            raise InputError(
                f"{path or 'the model'} already has {each.formula}. Unwrap it before you ask for {record.formula}"
                f"{', or wrap the other parts one by one' if path else ''}."
            )
    return record


def own_records(model: nn.Module) -> dict[str, Record]:
    """Return the record of each module that was given to `wrap`, by its path."""
    return {path: decoded(vars(part)[STATE_KEY]) for path, part in model.named_modules() if STATE_KEY in vars(part)}


def own_record(model: nn.Module) -> Record | None:
    return next(iter(own_records(model).values()), None)


def forget_own_record(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop(STATE_KEY, None) is not None:
            module._buffers.pop(STATE_KEY, None)
            module._non_persistent_buffers_set.discard(STATE_KEY)


def _start_recording(model: nn.Module, record: Record) -> None:
    forget_own_record(model)
    text = torch.tensor([*json.dumps(record.to_dict()).encode()], dtype=torch.float32, device="cpu")
    # accelerate places and loads only parameters and buffers. A cast may spoil this one, so nothing reads it.
    model.register_buffer(STATE_KEY, text.to(next(model.parameters(), text).device, copy=True), persistent=False)
    vars(model)[STATE_KEY] = text
    handles = model.register_state_dict_post_hook(_write), model.register_load_state_dict_pre_hook(_compare)
    hooks_in(model, recurse=False)[0].handles += handles


def decoded(text: Tensor) -> Record:
    """Return the record in an entry of a `state_dict`, which may have been cast, summed or averaged with its like."""
    values = text.cpu().double().flatten()
    try:
        fields = json.loads(bytes((values * ord("{") / values[0]).round().int().tolist()))
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"the entry {STATE_KEY!r} of this state_dict is damaged, or mixes models that differ in their n. Delete it "
            "if you know that the weights fit the model's softmax."
        ) from error
    return Record.from_dict(fields)


def as_arguments(record: Record) -> str:
    return f"n={record.to_dict()['n']}" + (", learn_n=True" if record.learn_n else "")


def require_same_softmax(model: nn.Module, entry: Tensor, key: str) -> None:
    saved, own = decoded(entry), decoded(vars(model)[STATE_KEY])
    if saved.fixed_n != own.fixed_n:
        raise InputError(
            f"these weights were trained with {saved.formula}, and the model has {own.formula}. Wrap it with "
            f"{as_arguments(saved)}, or delete {key!r} from the state_dict if you mean to change it."
        )


def adapter_fields(model: Any) -> Json | None:
    """Return the record to save with a PEFT adapter, with the learned n: PEFT saves no weight of the base."""
    record = own_record(model)
    if record is None:
        return None
    if not all(model.get_submodule(path) in (model, model.get_base_model()) for path in own_records(model)):
        raise UnsupportedModelError("only a part of this model has the ghost, and it would not reload so. Wrap it all.")
    return record.to_dict() | ({LOG_N: [x.tolist() for x in learned_in(model).values()]} if record.learn_n else {})


def admit_own_adapter(model: Any, fields: Json, source: str) -> None:
    """Give the base of a PEFT model the ghost that an adapter was saved with."""
    saved, own = Record.from_dict(fields), own_record(model)
    if own is None and not (saved.learn_n or isinstance(saved.n, tuple)):
        return wrap_own(model.get_base_model(), saved.n, False, None)
    rows, learned = fields.get(LOG_N, []), learned_in(model).values()
    if own is None or own.fixed_n != saved.fixed_n or [*map(len, rows)] != [*map(len, learned)]:
        raise InputError(f"{source} was trained with {saved.formula}. First wrap its base with {as_arguments(saved)}.")
    for log_n, row in zip(learned, rows, strict=True):
        log_n.data.copy_(log_n.new_tensor(row))


def _write(model: nn.Module, state: Json, prefix: str, metadata: Any) -> None:
    device = next((x.device for x in model.parameters() if not x.is_meta), None)  # loops mix it with the weights' like
    state[prefix + STATE_KEY] = vars(model)[STATE_KEY].to(device, torch.float32, copy=True)


def _compare(model: nn.Module, state: Json, prefix: str, *_: Any) -> None:
    key = prefix + STATE_KEY
    if key in state:
        require_same_softmax(model, state.pop(key), key)
    else:  # stock weights, which the user has chosen to give the ghost
        state |= {prefix + name: log_n for name, log_n in learned_in(model).items() if prefix + name not in state}


def load_state_dict(original: Method, model: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Warn if a load that is not strict, as in a class's own `from_pretrained`, leaves the ghost behind."""
    result = original(model, state_dict, *args, **kwargs)
    for key in getattr(result, "unexpected_keys", ()):
        if key.endswith(STATE_KEY) and not hooks_in(model):
            saved = decoded(state_dict[key])
            warnings.warn(
                f"These weights were trained with the ghost, and this {type(model).__name__} runs stock softmax. Call "
                f"`ghostprefix.wrap(model, {as_arguments(saved)}, inputs=...)`"
                f"{', and load them again for their learned n' if saved.learn_n else ''}.",
                stacklevel=3,
            )
    return result


def set_tensor(original: Method, model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Check the record where accelerate's loader would store it."""
    if name.endswith(STATE_KEY) and (entry := kwargs.get("value")) is not None:
        owner = model.get_submodule(name.rpartition(".")[0])
        require_same_softmax(owner, entry, name)
        kwargs["value"] = vars(owner)[STATE_KEY]
    return original(model, name, *args, **kwargs)
