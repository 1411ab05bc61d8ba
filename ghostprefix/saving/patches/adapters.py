"""Mark an adapter as it is saved, and pass its record to admitting.py wherever its weights enter a model."""

import inspect
import json
import warnings
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ...errors import InputError
from ...ghost import BASE, LEARNED, ghost_count, learned_in, lift_hooks, transformers_models_in
from ...options import Json
from ...output.files import read_json
from .. import patches
from ..admitting import admit, require_place
from ..installing import wrap_as_saved
from ..migrations import record_in_card
from ..own_models import adapter_fields, admit_own_adapter
from ..portable import add_end_tokens, end_tokens
from ..record import KEY, LOG_N, marked_adapter, unmarked_adapter
from ..state import Ghost, Origin, active_weights, learning_attentions, record_of, snapshot, state_of
from ..stored import read_ghost, write_refit
from ..weights import Sample, find_file, origin_digest
from . import Method
from .checkpoints import HUB_OPTIONS as HUB_OPTIONS
from .checkpoints import given_weights, loading_from, saving, setting

CONFIG_FILE = "adapter_config.json"
OTHER_BASE = "The base weights are not those"  # how the warning starts, which a load by name turns into an error
_FOLDER = "ghostprefix_folder"  # on each tensor that PEFT reads, so that its record can be found when it is put to use
_is_loading = ContextVar("is_loading_an_adapter", default=False)


def saved_record(name: str, **hub: Any) -> Json | None:
    """Return the fields of an adapter's record, if it has one."""
    try:
        config = find_file(name, CONFIG_FILE, **hub)
    except OSError:  # whoever loads the adapter says why
        return None
    if config and (fields := read_json(config).get(KEY)) is not None:
        return fields
    return record_in_card(config and find_file(name, "README.md", **hub))


def read_config(original: Method, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    config = original(cls, *args, **kwargs)
    if KEY in config:
        patches.require(patches.LOADING_ADAPTERS)
    return unmarked_adapter(config)


def write_config(original: Method, config: Any, save_directory: Any, **kwargs: Any) -> None:
    path, model, fields, ghost = Path(save_directory, CONFIG_FILE), saving.get(), None, None
    if model is None:  # saved on its own, so the weights beside it stay what they were
        with suppress(OSError, ValueError):
            fields = read_json(path).get(KEY)
    elif record := record_of(model):
        name = next((name for name, each in getattr(model, "peft_config", {}).items() if each is config), BASE)
        state = snapshot(model)
        ghost = state.ghost_of(name) if state else Ghost(record)
        fields = _fields_to_save(model, name, ghost) if ghost else None
    elif not transformers_models_in(model):
        fields = adapter_fields(model)
    original(config, save_directory, **kwargs)
    if ghost and ghost.refit:
        write_refit(ghost.refit, path.parent)
    if fields:
        written = marked_adapter(read_json(path), fields)
        path.write_text(json.dumps(written, indent=2, sort_keys=True), encoding="utf-8")


def _fields_to_save(model: Any, name: str, ghost: Ghost) -> Json:
    state = state_of(model)
    fields = ghost.record_to_save.to_dict() | {"base_digest": origin_digest(transformers_models_in(model)[0])}
    if state and state.base_sample.has_changed:
        fields["base_changed"] = True
    if state and ghost.log_n:
        log_n = ghost.log_n
        if name == state.owner or name not in state.ghosts:  # under FSDP the parameters are only shards
            whole = {id(own): (given_weights.get() or {}).get(path, own) for path, own in learned_in(model).items()}
            log_n = [whole[id(getattr(attention, LEARNED))] for attention in learning_attentions(model)]
        fields[LOG_N] = [row.tolist() for row in log_n]
    return fields


def load_adapter(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Load an adapter with the softmax that it was saved with.

    Every loader of PEFT and transformers passes through here.
    """
    given = dict(zip(list(inspect.signature(original).parameters)[1:], args, strict=False)) | kwargs
    given |= (getattr(given.get("load_config"), "download_kwargs", None) or {}) | (given.get("adapter_kwargs") or {})
    hub = {key: value for key, value in given.items() if key in HUB_OPTIONS and value is not None}
    place = given.get("model_id") or given.get("peft_model_id") or _folder_of(given.get("adapter_state_dict") or {})
    if place is not None and not transformers_models_in(model) and (fields := saved_record(str(place), **hub)):
        admit_own_adapter(model, fields, f"the adapter in {place}")
    if place is None or not transformers_models_in(model):
        return original(model, *args, **kwargs)
    name, trains = given.get("adapter_name") or "default", bool(given.get("is_trainable"))
    return _admitted(lambda: original(model, *args, **kwargs), model, name, str(place), trains=trains, **hub)


def read_weights(original: Method, file: Any, /, *args: Any, **kwargs: Any) -> Any:
    weights, folder = original(file, *args, **kwargs), str(Path(str(file)).absolute().parent)
    for tensor in weights.values() if str(file).endswith((".safetensors", ".bin")) else ():
        setattr(tensor, _FOLDER, folder)
    return weights


def load_weights(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Load weights into an existing adapter, with the softmax that they were saved with."""
    given = dict(zip(("model", "state_dict"), args, strict=False)) | kwargs
    model, weights = given["model"], given.get("state_dict", {})
    parts = {part for key, tensor in weights.items() if hasattr(tensor, _FOLDER) for part in key.split(".")}
    name = next((name for name in getattr(model, "peft_config", ()) if name in parts), None)
    if name is None or _is_loading.get() or not transformers_models_in(model):
        return original(*args, **kwargs)
    return _admitted(lambda: original(*args, **kwargs), model, name, str(_folder_of(weights)))


def _folder_of(weights: Json) -> str | None:
    return next((getattr(tensor, _FOLDER) for tensor in weights.values() if hasattr(tensor, _FOLDER)), None)


def _admitted(load: Method, model: Any, name: str, place: str, *, trains: bool = False, **hub: Any) -> Any:
    fields, source = saved_record(place, **hub), f"the adapter in {place}"
    if fields is None and not record_of(model):
        return load()
    if not state_of(model):  # `from_pretrained` loads an adapter before it returns the base
        wrap_as_saved(model, **loading_from.get() or {})
    has_lost_config = Path(place).is_dir() and not Path(place, hub.get("subfolder", ""), CONFIG_FILE).exists()
    if has_lost_config and not _may_lack(model):
        raise InputError(f"{source} has no {CONFIG_FILE}, which holds its softmax and any learned n. Put it back.")
    ghost = read_ghost(fields, place, **hub)
    if ghost and ghost.record.learn_n and not ghost.log_n:
        raise InputError(f"{source} learned its n, and its record lacks {LOG_N}.")
    require_place(model, ghost, source, name)
    with setting(_is_loading, True):
        result = load()
    if fields:
        _honour_the_rest(transformers_models_in(model)[0], fields, place, hub)
    admit(model, name, ghost, trains=trains)
    return result


def _may_lack(model: Any) -> bool:
    """Return whether an adapter can be loaded without its config, because the user has fixed the model's ghost."""
    state = state_of(model)
    return state is None or not state.record.needs_hooks or (state.origin is Origin.WRAP and not learned_in(model))


def _honour_the_rest(base: Any, fields: Json, place: str, hub: Json) -> None:
    """Warn if an adapter is on other base weights than it was trained on, and give the base its end tokens."""
    state, then, had_changed = state_of(base), fields.get("base_digest"), bool(fields.get("base_changed"))
    now = origin_digest(base) if then and not (state and state.base_sample.has_changed) else None
    if now and (now != then) != had_changed:
        how = "they had been trained or merged in memory" if had_changed else f"{base.name_or_path} has other files"
        warnings.warn(
            f"{OTHER_BASE} that the adapter in {place} was trained on: {how}. Put the right base's name in its "
            f"{CONFIG_FILE}, or delete `base_digest` there to use this one.",
            stacklevel=2,
        )
    if settings := find_file(place, "generation_config.json", **hub):
        add_end_tokens(base, [*end_tokens(GenerationConfig.from_dict(read_json(settings)))])


def add_adapter(original: Method, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """Give a new adapter the ghost of the active adapter or base. A learned n trains with the first adapter."""
    state = state_of(model)
    if state is None or not state.record.needs_hooks:
        original(tuner, model, adapter_name, *args, **kwargs)
        return _unfreeze_learned_n(model)
    others = [name for name in getattr(model, "peft_config", ()) if name in state.ghosts and name != adapter_name]
    try:
        is_by_layer = isinstance(ghost_count(model), tuple) or learned_in(model)
        replicates = getattr(tuner.peft_config[adapter_name], "layer_replication", None)
        if replicates and is_by_layer and state.origin is Origin.WRAP:
            raise InputError("`layer_replication` would move layers under their n. Add the adapter, and then `wrap`.")
        if others and not _is_loading.get():  # it may be about to be filled from any of them
            state.one_of(others)
    except InputError:
        if len(tuner.peft_config) == 1:
            vars(model).pop("_hf_peft_config_loaded", None)  # set already, and it would stop `save_pretrained`
        raise
    parent = next((name for name in active_weights(state.layer) if name in others), next(iter(others), BASE))
    if not others and state.base_sample.differs_from(model):  # now, because some adapters start by changing the base
        state.base_sample = Sample({}, has_changed=True)
    lift_hooks(model)  # or a copy of a module would take them along
    original(tuner, model, adapter_name, *args, **kwargs)
    if state := snapshot(model):
        state.ghosts[adapter_name] = state.ghosts[parent]
        if state.owner not in others:
            state.give_parameters_to(model, adapter_name)
        state.keep_on(model)
    _unfreeze_learned_n(model)


def _unfreeze_learned_n(model: Any) -> None:
    for log_n in learned_in(model).values():  # PEFT froze all but its own weights
        log_n.requires_grad_()


def unload(original: Method, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unload or merge adapters, and give the base the ghost of the weights that it then holds."""
    state = snapshot(tuner)
    if state is None or not state.record.needs_hooks:
        return original(tuner, *args, **kwargs)
    names = [name for module in tuner.modules() for name in vars(module).get("merged_adapters", ())]
    if original.__name__ == "merge_and_unload":
        asked = inspect.signature(original).bind(tuner, *args, **kwargs).arguments.get("adapter_names")
        names += tuner.active_adapters if asked is None else asked
    names = [*dict.fromkeys(names)] or [BASE]
    ghost = state.ghosts[state.one_of(names)]
    if ghost and ghost.log_n and len(names) > 1:
        raise InputError(f"each of {names} has a learned n of its own, so they cannot be merged together.")
    model = original(tuner, *args, **kwargs)
    admit(model, BASE, ghost)
    return model
