"""Wrap a user's own model, and keep its record in its `state_dict`, since it has no config."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, UnsupportedModelError
from ..ghost.attaching import is_damaged
from ..ghost.counts import checked_n
from ..ghost.custom.attaching import (
    Findings,
    attach_own,
    has_own_code,
    inner_model,
    is_own,
    names_attention,
    own_hooks,
    remember,
    run_trial,
)
from ..ghost.custom.borrowing import Inputs
from ..ghost.hooks import hooks_in
from ..ghost.learned import learned_in
from ..ghost.transformers.anatomy import transformers_models_in
from ..internals import overriding
from ..options import Asked, Json
from .patches import Method
from .record import LOG_N, Record

log = logging.getLogger(__name__)
STATE_KEY = "ghostprefix_record"  # also an attribute, because torch's distributed checkpoints look each key up


def wrap_own(
    model: nn.Module, n: Asked, learn_n: bool | None, inputs: Inputs | None, is_attention: Mapping[str, bool]
) -> None:
    root = inner_model(model)
    found = None if inputs is None else run_trial(root, inputs, is_attention)
    has_stock_parts = not all(hooks.n for hooks in own_hooks(root).values())
    is_a_part = root in own_hooks(root) and STATE_KEY not in vars(root)
    if is_a_part and n is None and learn_n is None and not has_stock_parts:
        return remember(root, found or {})  # it keeps the n of the wrapped model that it is in
    current, record = own_record(root), _requested_record(root, n, learn_n)
    if record.learn_n and not (current and current.learn_n) and isinstance(model, nn.parallel.DistributedDataParallel):
        raise InputError("DDP would not average the gradient of a new parameter. Wrap first, and then apply DDP.")
    is_as_asked = record == current and STATE_KEY in vars(root) and not (is_damaged(root) or has_stock_parts)
    if is_as_asked and (found or {}).keys() <= own_hooks(root).keys():
        remember(root, found or {})
    else:
        attach_own(root, record.n, learn_n=record.learn_n, found=found)
        _start_recording(root, record)
    _say_where(found)


@contextmanager
def wrapping_own_parts(
    model: nn.Module, record: Record, inputs: Inputs | None, is_attention: Mapping[str, bool]
) -> Iterator[None]:
    """Wrap the user's modules beside a transformers model, after the block has wrapped that. Refusals come first."""
    root = inner_model(model)
    needs_a_trial = has_own_code(root) or is_attention
    found = run_trial(root, inputs, is_attention) if inputs is not None and needs_a_trial else None
    within = {module for inner in transformers_models_in(root) for module in inner.modules()}
    apart = {module for path in own_records(root) if path for module in root.get_submodule(path).modules()}
    attending = {module: hooks for module, hooks in (found or {}).items() if hooks.heads and module not in apart}
    if inside := next((hooks.name for module, hooks in attending.items() if module in within), None):
        raise UnsupportedModelError(
            f"{inside} attends within a transformers model, which would not reload with a ghost there. Wrap that "
            "module first, on its own, or leave it stock with `is_attention`."
        )
    is_open = not apart and root not in within  # to hooks on the whole, which judge each softmax as it first runs
    attends = bool(attending) or (found is None and is_open and names_attention(root))
    if attends and (record.learn_n or isinstance(record.n, tuple)):
        raise InputError("to learn n or give a list, wrap the transformers model and your own attention one by one.")
    yield
    if apart:
        remember(root, found or {})
    if attends or (is_open and names_attention(root, or_softmax=True)):
        attach_own(root, 1 if isinstance(record.n, tuple) else record.n, learn_n=False, found=found)
        if attends or STATE_KEY in vars(root):
            _start_recording(root, Record(record.n))
        _say_where(found if attends else None)


def _say_where(found: Findings | None) -> None:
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
    text = _encoded(record)
    # accelerate places and loads only parameters and buffers. A cast may spoil this one, so nothing reads it.
    model.register_buffer(STATE_KEY, text.to(next(model.parameters(), text).device, copy=True), persistent=False)
    vars(model)[STATE_KEY] = text
    handles = model.register_state_dict_post_hook(_write), model.register_load_state_dict_pre_hook(_compare)
    hooks_in(model, recurse=False)[0].handles += handles


def _encoded(record: Record) -> Tensor:
    return torch.tensor([*json.dumps(record.to_dict()).encode()], dtype=torch.float32, device="cpu")


def _as_it_stands(model: nn.Module) -> Record:
    """Return a wrapped module's record, with the parts in which the user's word or `unwrap` decided on the ghost."""
    words = {}
    for hooks in own_hooks(model).values():
        if said := sorted(set(hooks.settled.values()) if hooks.n else {False}):
            words[hooks.path] = said
    return replace(decoded(vars(model)[STATE_KEY]), is_attention=words or None)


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
    saved, own = decoded(entry), _as_it_stands(model)
    _require_same_words(saved, own, "these weights were")
    if saved.fixed_n != own.fixed_n:
        raise InputError(
            f"these weights were trained with {saved.formula}, and the model has {own.formula}. Wrap it with "
            f"{as_arguments(saved)}, or delete {key!r} from the state_dict if you mean to change it."
        )


def _require_same_words(saved: Record, own: Record, subject: str) -> None:
    if saved.is_attention != own.is_attention:
        raise InputError(
            f"{subject} trained with the ghost given or denied by hand in {saved.is_attention or 'no module'}, and the "
            f"model has that in {own.is_attention or 'none'}. Give `wrap` the same `is_attention`, and `unwrap` the "
            "same parts."
        )


def adapter_fields(model: Any) -> Json | None:
    """Return the record to save with a PEFT adapter, with the learned n: PEFT saves no weight of the base."""
    record = own_record(model)
    if record is None:
        return None
    if not all(model.get_submodule(path) in (model, model.get_base_model()) for path in own_records(model)):
        raise UnsupportedModelError("only a part of this model has the ghost, and it would not reload so. Wrap it all.")
    record = _as_it_stands(model.get_submodule(next(iter(own_records(model)))))
    return record.to_dict() | ({LOG_N: [x.tolist() for x in learned_in(model).values()]} if record.learn_n else {})


def admit_own_adapter(model: Any, fields: Json, source: str) -> None:
    """Give the base of a PEFT model the ghost that an adapter was saved with."""
    saved, own = Record.from_dict(fields), own_record(model)
    if own is None and not _needs_inputs(saved):
        return wrap_own(model.get_base_model(), saved.n, False, None, {})
    rows, learned = fields.get(LOG_N, []), learned_in(model).values()
    if own is None or own.fixed_n != saved.fixed_n or [*map(len, rows)] != [*map(len, learned)]:
        raise InputError(f"{source} was trained with {saved.formula}. First wrap its base with {as_arguments(saved)}.")
    _require_same_words(saved, _as_it_stands(model.get_submodule(next(iter(own_records(model))))), f"{source} was")
    for log_n, row in zip(learned, rows, strict=True):
        log_n.data.copy_(log_n.new_tensor(row))


def _needs_inputs(record: Record) -> bool:
    return bool(record.learn_n or isinstance(record.n, tuple) or record.is_attention)


def _write(model: nn.Module, state: Json, prefix: str, metadata: Any) -> None:
    device = next((x.device for x in model.parameters() if not x.is_meta), None)  # loops mix it with the weights' like
    state[prefix + STATE_KEY] = _encoded(_as_it_stands(model)).to(device)


def _compare(model: nn.Module, state: Json, prefix: str, *_: Any) -> None:
    key, own_keys = prefix + STATE_KEY, {f"{prefix}{path}.{STATE_KEY}" for path in own_records(model)}
    for part in [each for each in state if each.startswith(prefix) and each.endswith(f".{STATE_KEY}")]:
        if part != key and part not in own_keys and not is_own(model):  # it was wrapped beside a transformers model
            require_same_softmax(model, state.pop(part), part)
    if key in state:
        require_same_softmax(model, state.pop(key), key)
    else:  # stock weights, which the user has chosen to give the ghost
        state |= {prefix + name: log_n for name, log_n in learned_in(model).items() if prefix + name not in state}


def load_state_dict(original: Method, model: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap the model, or else raise, if a load that is not strict has brought in weights that need the ghost."""
    result = original(model, state_dict, *args, **kwargs)
    for key in [key for key in getattr(result, "unexpected_keys", ()) if key.endswith(STATE_KEY)]:
        saved, owner = decoded(state_dict[key]), dict(model.named_modules()).get(key.rpartition(".")[0])
        if owner is None or hooks_in(owner) or not is_own(owner) or _needs_inputs(saved):
            raise _missing_ghost(model, key, saved)
        wrap_own(owner, saved.n, False, None, {})
        result.unexpected_keys.remove(key)
    return result


def load_checkpoint(original: Method, /, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Raise if accelerate's loader reads weights that need a ghost which the model lacks. It would skip the record."""
    loader = sys.modules[original.__module__]
    read = loader.load_state_dict

    def read_and_check(*args: Any, **kwargs: Any) -> Any:
        state, wrapped = read(*args, **kwargs), own_records(model)
        for key in (key for key in state if key.endswith(STATE_KEY) and key.rpartition(".")[0] not in wrapped):
            raise _missing_ghost(model, key, decoded(state[key]))
        return state

    with overriding(loader, load_state_dict=read_and_check):
        return original(model, *args, **kwargs)


def _missing_ghost(model: nn.Module, key: str, saved: Record) -> InputError:
    return InputError(
        f"these weights were trained with the ghost, as {key!r} says, and this {type(model).__name__} does not have it "
        f"there. Build the model, call `ghostprefix.wrap(model, {as_arguments(saved)}, inputs=...)` as for training, "
        "and then load them."
    )


def set_tensor(original: Method, model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Check the record where accelerate's loader would store it."""
    if name.endswith(STATE_KEY) and (entry := kwargs.get("value")) is not None:
        owner = model.get_submodule(name.rpartition(".")[0])
        require_same_softmax(owner, entry, name)
        kwargs["value"] = vars(owner)[STATE_KEY]
    return original(model, name, *args, **kwargs)
