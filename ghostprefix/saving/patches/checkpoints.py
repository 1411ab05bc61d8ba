"""Mark a checkpoint as it is saved, and wrap it as it is loaded."""

import copy
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import transformers

from ...errors import InputError, UnsupportedModelError
from ...ghost import BASE, LEARNED, find_backbones
from ...internals import IS_TRANSFORMERS_5
from ...options import Json
from ...output import cards
from ...output.files import read_json
from ...output.progress import is_first_process
from .. import folding, patches, portable
from ..installing import make_room_for_learned_n, require_whole, wrap_as_saved
from ..record import CLASS_SUFFIX, KEY, MODEL_TYPE, REFITTED, STUB, Record, drop_record, marked, record_in, unmark
from ..state import ghost_of_config, needs_hooks, record_of, snapshot, state_of
from ..stored import write_refit
from ..weights import Sample, find_file
from . import Method

# The model whose `save_pretrained` is running, which knows better than its config whether it has the ghost.
saving: ContextVar[Any] = ContextVar("saving", default=None)
given_weights: ContextVar[Any] = ContextVar("given_weights", default=None)  # whole, where the model's own are sharded
HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download", "proxies")
on_load: ContextVar[Callable[[Any], None] | None] = ContextVar("on_load", default=None)
loading_from: ContextVar[Json | None] = ContextVar("loading_from", default=None)  # the hub's options
# They take a config from transformers, and run the weights on attention of their own.
_OTHER_ENGINES = {"vllm", "sglang", "lmdeploy", "tensorrt_llm"}
_STUB = '''\
"""This model needs ghostprefix's zero token. With `trust_remote_code=True`, this hands it to ghostprefix."""

try:
    from ghostprefix.plugins.checkpoints import GhostConfig
except ModuleNotFoundError as error:
    raise ImportError("This model needs the ghostprefix package, and would be wrong without it.") from error
'''
_NO_SENTENCEPIECE = """\
This is no SentencePiece model, on purpose. A tool that reads it, such as llama.cpp's converter, would drop the ghost.
Export the source with `ghostprefix export --sinks` or `--for-llama-cpp`. transformers reads tokenizer.json.
"""


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def read_config(original: Method, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    config, unused = original(cls, *args, **kwargs)
    if is_marked := config.get("model_type") == MODEL_TYPE:
        patches.require(patches.LOADING)
    elif isinstance(config.get(KEY), dict) and "stock_type" in config[KEY]:
        warnings.warn(
            "This model needs the ghost, and was last saved by a program that ran it without ghostprefix. If that "
            "program trained it, it trained on stock softmax.",
            stacklevel=2,
        )
    unmark(config)
    if KEY in config and not IS_TRANSFORMERS_5:  # an earlier release wrote only the new names
        portable.add_old_rotary_settings(config)
    if is_marked and _OTHER_ENGINES & sys.modules.keys():
        _keep_classes_marked(config)
    return config, unused


def _keep_classes_marked(config: Json) -> None:
    """Keep a config's class names marked, so that another engine finds none.

    TRL looks in transformers, and finds the stock class.
    """
    stock, config["architectures"] = config["architectures"] or (), []
    for name in stock:
        config["architectures"].append(name + CLASS_SUFFIX)
        if hasattr(transformers, name):
            # On its class, because transformers replaces its own module object as it goes.
            setattr(type(transformers), name + CLASS_SUFFIX, getattr(transformers, name))


def convert(original: Method, converter: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = original(converter, *args, **kwargs)
    if needs_hooks(model):
        raise UnsupportedModelError("ctranslate2 would run this model without its ghost. Use `ghostprefix export`.")
    return model


def start_batching(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse continuous batching now. Its own thread would only log the refusal, and return empty texts."""
    if needs_hooks(model):
        raise UnsupportedModelError("continuous batching has a paged cache, with no place for the ghost. Turn it off.")
    return original(model, *args, **kwargs)


def write_config(original: Method, config: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
    original(config, json_file_path, *args, **kwargs)
    path, model = Path(json_file_path), saving.get()
    if model is None:
        ghost, record = ghost_of_config(config), record_in(config)
    else:
        state, record = snapshot(model), record_of(model)
        ghost = state.ghosts[BASE] if state else None
    record, stub = ghost.record_to_save if ghost else record, path.with_name(f"{STUB}.py")
    if ghost or (record is None and path.name == "config.json"):
        write_refit(ghost.refit if ghost else None, path.parent)
    if record:
        fields = read_json(path)
        unmark(fields)
        portable.add_old_rotary_settings(fields)
        path.write_text(json.dumps(marked(fields, record), indent=2, sort_keys=True) + "\n", encoding="utf-8")
    if record and record.needs_hooks:
        stub.write_text(_STUB, encoding="utf-8")
    elif path.name == "config.json":
        stub.unlink(missing_ok=True)
    if record and record.token_id is not None and not record.ghost_is_bos:
        path.with_name("tokenizer.model").write_text(_NO_SENTENCEPIECE, encoding="utf-8")


def build_model(original: Method, model: Any) -> None:
    original(model)
    if REFITTED in vars(model.config) and find_backbones(model):
        folding.add_biases(model, folding.extra_biases(model.config))  # so that the loader finds them
    if KEY in vars(model.config):
        make_room_for_learned_n(model, record_in(model.config))
        if loading_from.get() is None:  # a loader has yet to replace modules and buffers
            wrap_as_saved(model)


def load_model(original: Method, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, config = args[0] if args else kwargs.get("pretrained_model_name_or_path"), kwargs.get("config")
    hub = {key: kwargs[key] for key in HUB_OPTIONS if kwargs.get(key) is not None}
    if name is not None and config is not None:
        kwargs["config"] = _with_own_record(config, str(name), cls, hub)
    with setting(loading_from, hub):
        model, info = original(cls, *args, **kwargs | {"output_loading_info": True})
    missing = [] if hasattr(model, "peft_config") else info["missing_keys"]
    if any(key.endswith(LEARNED) for key in missing):
        raise InputError(f"{name} learned its n, and its weights lack {LEARNED}.")
    lacking = [key for key in missing if "att" in key and key.endswith("bias")]
    if lacking and folding.has_folded_refit(model):
        raise InputError(f"{name} was refitted, and its weights lack {min(lacking)}.")
    if KEY in vars(model.config) and not state_of(model):
        patches.require(patches.LOADING)
        wrap_as_saved(model, **hub)
    if callback := on_load.get():
        callback(model)
    return (model, info) if kwargs.get("output_loading_info") else model


def _with_own_record(config: Any, name: str, cls: Any, hub: Json) -> Any:
    """Return `config` with the record that is saved beside the weights, in place of any that it came with."""
    given = config if hasattr(config, "to_dict") else cls.config_class.from_pretrained(config)
    saved = None
    with suppress(OSError, ValueError):  # the loader says why
        file = find_file(
            name, "config.json", **hub | ({"local_files_only": True} if given.name_or_path == name else {})
        )
        saved = file and read_json(file)
    if not saved:
        return config
    if (REFITTED in (saved.get("text_config") or saved)) != folding.is_folded(given):
        raise InputError(f"{name} and the `config` given differ in the refit in their weights. Use its own config.")
    if saved.get(KEY) is None and record_in(given) is None:
        return config
    given = copy.deepcopy(given)
    unmark(vars(given))
    drop_record(given)
    if saved.get(KEY) is not None:
        setattr(given, KEY, Record.from_dict(saved[KEY]).to_dict())
    return given


def save_model(original: Method, model: Any, /, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    require_whole(model)
    if record_of(model):
        patches.require(patches.saving_of(model))
    with setting(saving, model), setting(given_weights, kwargs.get("state_dict")):
        result = original(model, save_directory, *args, **kwargs)
    state = state_of(model)
    is_whole_and_refitted = state and not hasattr(model, "peft_config") and getattr(state.ghosts[BASE], "refit", None)
    if state and is_whole_and_refitted and state.base_sample.differs_from(model):
        # PEFT and TRL reload a model from its name.
        model.name_or_path = model.config.name_or_path = str(Path(save_directory).resolve())
        state.base_sample = Sample.of(model)
    if kwargs.get("is_main_process", True) and is_first_process() and Path(save_directory).is_dir():
        cards.set_note(Path(save_directory), needs_ghost=needs_hooks(model))
    return result
