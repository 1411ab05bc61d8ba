"""Mark an adapter as it is saved, and give its base the ghost as it is loaded."""

import inspect
import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import metadata_load
from transformers import GenerationConfig

from ..compat import find_file, forget_adapter
from ..errors import InputError
from ..ghost import ghost_count, learned_in, transformers_models_in
from . import mark, patches
from .checkpoints import given_weights, saving
from .generation import add_end_tokens, end_tokens
from .patches import Method
from .record import KEY, UNSAVED, Record, fields_in_tags, is_by_loading, record_of
from .weights import origin_digest
from .wrapping import make_room_for_learned_n, wrap_as_saved

CONFIG_FILE = "adapter_config.json"
HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download", "proxies")
_LOG_N = "log_n"  # in an adapter's record, because PEFT saves no weight of the base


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
    elif record := record_of(model):
        fields = record.to_dict() | {"base_digest": origin_digest(transformers_models_in(model)[0])}
        if learned := learned_in(model):
            fields[_LOG_N] = [(given_weights.get() or {}).get(name, own).tolist() for name, own in learned.items()]
    original(config, save_directory, **kwargs)
    if fields:
        written = mark.marked_adapter(json.loads(path.read_text(encoding="utf-8")), fields)
        path.write_text(json.dumps(written, indent=2, sort_keys=True), encoding="utf-8")


def load_adapter(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give the base the adapter's ghost. Every loader of PEFT and transformers passes through here."""
    name = args[0] if args else kwargs.get(list(inspect.signature(original).parameters)[1])
    downloads = getattr(kwargs.get("load_config"), "download_kwargs", None) or {}
    given = {**downloads, **kwargs, **(kwargs.get("adapter_kwargs") or {})}
    hub = {key: value for key, value in given.items() if key in HUB_OPTIONS and value is not None}
    fields = None if name is None else saved_record(str(name), **hub)
    if fields is None:
        return original(model, *args, **kwargs)
    record, base, current = Record.from_dict(fields), transformers_models_in(model)[0], ghost_count(model)
    differs = current != record.n or (record.needs_hooks and record.learn_n != bool(learned_in(model)))
    if current not in (0, record.n) and not (is_by_loading(model) and len(getattr(model, "peft_config", ())) <= 1):
        raise InputError(f"the adapter in {name} was trained with n={record.n}, and this model has n={current}.")
    result = original(model, *args, **kwargs)
    if (then := fields.get("base_digest")) and origin_digest(base) not in (None, then):
        warnings.warn(
            f"The weights of {base.name_or_path} are not those that the adapter in {name} was trained on.", stacklevel=2
        )
    if settings := find_file(str(name), "generation_config.json", **hub):
        add_end_tokens(base, [*end_tokens(GenerationConfig.from_dict(json.loads(settings.read_bytes())))])
    if record.needs_hooks and differs:
        if len(model.peft_config) > 1 and fields["format"] > 1:
            warnings.warn(
                f"The adapter in {name} brings the ghost, which the other adapters now get too.", stacklevel=2
            )
        setattr(base.config, KEY, record.to_dict() | ({} if current else {"format": fields["format"]}))
        wrap_as_saved(model)
    if record.needs_hooks and record.learn_n:
        _restore_learned_n(model, base, fields, str(name))
    return result


def _restore_learned_n(model: Any, base: Any, fields: dict[str, Any], name: str) -> None:
    if not learned_in(model):  # the ghost was refused, which the caller may yet mend
        make_room_for_learned_n(base)
    own, saved = list(learned_in(model).values()), [torch.tensor(row) for row in fields.get(_LOG_N, ())]
    if [len(row) for row in saved] != [len(row) for row in own]:
        raise InputError(f"the learned n of the adapter in {name} does not fit this model's heads.")
    for parameter, values in zip(own, saved, strict=True):
        if len(model.peft_config) > 1 and not torch.allclose(parameter.detach().cpu().float(), values):
            warnings.warn(f"The adapter in {name} brings its learned n, which the others now get too.", stacklevel=3)
        parameter.data.copy_(values)


def add_adapter(original: Method, tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT freezes all but its own weights, and a learned n trains with them."""
    if any(UNSAVED in vars(inner) for inner in transformers_models_in(model)):
        forget_adapter(model)
        raise InputError(
            "this model was refitted in memory, and an adapter would be reloaded on the weights from before that. Call "
            "`model.save_pretrained(folder)` first, and keep that folder. Or add the adapter, and then call `refit`."
        )
    result = original(tuner, model, *args, **kwargs)
    for log_n in learned_in(model).values():
        log_n.requires_grad_()
    return result
