"""Mark an adapter as it is saved, and pass its record to admitting.py wherever its weights enter a model."""

import inspect
import json
import warnings
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from transformers import GenerationConfig

from ...compat import find_file, forget_adapter
from ...errors import InputError
from ...ghost import LEARNED, ghost_count, learned_in, transformers_models_in
from .. import folding, mark, patches
from ..adapter_ghosts import BASE, AdapterGhosts, learning_attentions, running_record
from ..admitting import admit_adapter, admit_refit, require_place, require_stock_base, settle_on
from ..generation import add_end_tokens, end_tokens
from ..own_models import adapter_fields, admit_own_adapter
from ..record import KEY, LOG_N, fields_in_tags
from ..refits import FILE as REFIT_FILE
from ..refits import AdapterRefits, Refit
from ..state import adapter_ghosts_of, record_of, was_wrapped_by_user
from ..weights import origin_digest
from . import Method
from .checkpoints import HUB_OPTIONS as HUB_OPTIONS
from .checkpoints import given_weights, saving, setting

CONFIG_FILE = "adapter_config.json"
REFIT_DIGEST = "refit_digest"  # in the record of an adapter that has a refit
_FOLDER = "ghostprefix_folder"  # on each tensor that PEFT reads, so that its record can be found when it is put to use
_is_loading = ContextVar("is_loading_an_adapter", default=False)


def saved_record(name: str, **hub: Any) -> dict[str, Any] | None:
    """Return the fields of an adapter's record, if it has one."""
    try:
        config = find_file(name, CONFIG_FILE, **hub)
    except OSError:  # whoever loads the adapter says why
        return None
    if config and (fields := json.loads(config.read_text(encoding="utf-8")).get(KEY)) is not None:
        return fields
    card = config and find_file(name, "README.md", **hub)
    if not card or KEY.encode() not in card.read_bytes():
        return None
    return fields_in_tags((metadata_load(card) or {}).get("tags") or [])


def read_config(original: Method, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if KEY in (config := original(cls, *args, **kwargs)):
        patches.require(patches.LOADING_ADAPTERS)
    return mark.unmarked_adapter(config)


def write_config(original: Method, config: Any, save_directory: Any, **kwargs: Any) -> None:
    path, model, fields = Path(save_directory, CONFIG_FILE), saving.get(), None
    if model is None:  # saved on its own, so the weights beside it stay what they were
        with suppress(OSError, ValueError):
            fields = json.loads(path.read_text(encoding="utf-8")).get(KEY)
    elif record_of(model):
        fields = _fields_to_save(model, config)
    elif not transformers_models_in(model):
        fields = adapter_fields(model)
    original(config, save_directory, **kwargs)
    if model is not None and fields and record_of(model):
        fields |= _write_refit(model, _name_of(model, config), Path(save_directory))
    if fields:
        written = mark.marked_adapter(json.loads(path.read_text(encoding="utf-8")), fields)
        path.write_text(json.dumps(written, indent=2, sort_keys=True), encoding="utf-8")


def _name_of(model: Any, config: Any) -> str:
    return next((name for name, each in getattr(model, "peft_config", {}).items() if each is config), "")


def _write_refit(model: Any, name: str, folder: Path) -> dict[str, Any]:
    """Save an adapter's refit beside it, if it has one, and return the fields that say so in its record."""
    folding.unfold(model)  # prompt tuning adds no layers, and so has not done that yet
    by_name = AdapterRefits.of(model).by_name
    if (refit := by_name.get(name, by_name.get(BASE))) is None:
        return {}
    (folder / REFIT_FILE).write_bytes(refit.to_bytes())
    return {"format": 4, REFIT_DIGEST: refit.digest}


def _fields_to_save(model: Any, config: Any) -> dict[str, Any] | None:
    known, base = adapter_ghosts_of(model), transformers_models_in(model)[0]
    name = _name_of(model, config)
    record = known.records[name] if known and running_record(model) and name in known.records else record_of(model)
    if record is None:
        return None
    fields = record.to_dict() | {"base_digest": origin_digest(base)}
    if known and record.learn_n and name != known.owner and name in known.log_n:
        fields[LOG_N] = [row.tolist() for row in known.log_n[name]]
    elif learned := learned_in(model):
        whole = {id(own): (given_weights.get() or {}).get(path, own) for path, own in learned.items()}
        fields[LOG_N] = [whole[id(getattr(attention, LEARNED))].tolist() for attention in learning_attentions(model)]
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


def _folder_of(weights: dict[str, Any]) -> str | None:
    return next((getattr(tensor, _FOLDER) for tensor in weights.values() if hasattr(tensor, _FOLDER)), None)


def _admitted(load: Method, model: Any, name: str, place: str, *, trains: bool = False, **hub: Any) -> Any:
    fields, source = saved_record(place, **hub), f"the adapter in {place}"
    if fields is None and not record_of(model):
        return load()
    if (
        Path(place).is_dir()
        and not Path(place, hub.get("subfolder", ""), CONFIG_FILE).exists()
        and not _may_lack(model)
    ):
        raise InputError(f"{source} has no {CONFIG_FILE}, which holds its softmax and any learned n. Put it back.")
    require_place(model, fields, source, name)
    refit = None
    if fields and (digest := fields.get(REFIT_DIGEST)):
        refit = Refit.read(find_file(place, REFIT_FILE, **hub), digest, source)
        require_stock_base(model, source)
    with setting(_is_loading, True):
        result = load()
    if fields:
        _honour_the_rest(transformers_models_in(model)[0], fields, place, hub)
    if fields or running_record(model):
        admit_adapter(model, name, fields, source, trains=trains)
    admit_refit(model, name, refit, has_record=fields is not None)
    return result


def _may_lack(model: Any) -> bool:
    """Return whether the model's softmax is settled, whatever an adapter's config would have said."""
    return not running_record(model) or (was_wrapped_by_user(model) and not learned_in(model))


def _honour_the_rest(base: Any, fields: dict[str, Any], place: str, hub: dict[str, Any]) -> None:
    if (then := fields.get("base_digest")) and origin_digest(base) not in (None, then):
        warnings.warn(
            f"The weights of {base.name_or_path} are not those that the adapter in {place} was trained on.",
            stacklevel=2,
        )
    if settings := find_file(place, "generation_config.json", **hub):
        add_end_tokens(base, [*end_tokens(GenerationConfig.from_dict(json.loads(settings.read_bytes())))])


def add_adapter(original: Method, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Give a new adapter the softmax and the refit of the active weights. A learned n trains with the first one."""
    known = AdapterGhosts.of(model) if transformers_models_in(model) and running_record(model) else None
    try:
        _require_addable(model, tuner.peft_config[adapter_name])
        folding.unfold(model)
        refit = (refits := AdapterRefits.of(model)).active()
        if known and not _is_loading.get():  # it may be about to be filled from any of them
            known.formula_of([name for name in getattr(model, "peft_config", ()) if name in known.formulas] or [BASE])
            refits.shared_by([name for name in getattr(model, "peft_config", ()) if name != adapter_name])
    except InputError:
        if len(tuner.peft_config) == 1:
            forget_adapter(model)
        raise
    result = original(tuner, model, adapter_name, *args, **kwargs)
    refits.by_name[adapter_name] = refit
    refits.attach(model)
    if known:
        others = [name for name in known.records if name in tuner.peft_config and name not in (adapter_name, BASE)]
        parent = next((name for name in known.active() if name in others), next(iter(others), BASE))
        known.freeze(model, [known.owner])
        known.records[adapter_name] = known.records[parent]
        known.log_n[adapter_name] = known.log_n.get(parent, [])
        if known.owner not in others:
            known.give_parameters_to(model, adapter_name)
        known.keep_on(model)
    for log_n in learned_in(model).values():  # PEFT froze all but its own weights
        log_n.requires_grad_()
    return result


def _require_addable(model: Any, config: Any) -> None:
    if not getattr(config, "layer_replication", None):
        return
    if (isinstance(ghost_count(model), tuple) or learned_in(model)) and was_wrapped_by_user(model):
        raise InputError("`layer_replication` would move the layers under their n. Add the adapter, and then `wrap`.")
    if folding.is_unsaved(model) or AdapterRefits.of(model).is_in_use:
        raise InputError("`layer_replication` would move the layers under their refit. Add the adapter, then `refit`.")


def unload(original: Method, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leave the base with the softmax and the refit of the weights that it now holds."""
    known, refits = adapter_ghosts_of(tuner) if running_record(tuner) else None, AdapterRefits.of(tuner)
    if known is None and not refits.is_in_use:
        return original(tuner, *args, **kwargs)
    names = [name for module in tuner.modules() for name in vars(module).get("merged_adapters", ())]
    if original.__name__ == "merge_and_unload":
        asked = inspect.signature(original).bind(tuner, *args, **kwargs).arguments.get("adapter_names")
        names += tuner.active_adapters if asked is None else asked
    names = [*dict.fromkeys(names)] or [BASE]
    if known and "learned" in known.formula_of(names) and len(names) > 1:
        raise InputError(f"each of {names} has a learned n of its own, so they cannot be merged together.")
    refit = refits.shared_by(names)
    model = original(tuner, *args, **kwargs)
    if known:
        settle_on(model, known, names)
    refits.detach(model)
    if refit:
        folding.fold(model, refit, is_as_published=names == [BASE])
    return model
