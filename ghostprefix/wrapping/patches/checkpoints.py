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

from ...compat import find_file, version_of
from ...errors import InputError, UnsupportedModelError
from ...ghost import LEARNED
from ...output import cards
from ...processes import is_first_process
from .. import biases, mark, patches, portable
from ..api import is_wrapped, make_room_for_learned_n, require_whole, wrap_as_saved
from ..record import KEY, Record, drop_record, record_in
from ..refits import UNSAVED
from ..state import record_of, record_of_config
from . import Method

# The model whose `save_pretrained` is running, which knows better than its config whether it has the ghost.
saving: ContextVar[Any] = ContextVar("saving", default=None)
given_weights: ContextVar[Any] = ContextVar("given_weights", default=None)  # whole, where the model's own are sharded
HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download", "proxies")
on_load: ContextVar[Callable[[Any], None] | None] = ContextVar("on_load", default=None)
_is_loading = ContextVar("is_loading", default=False)
# They take a config from transformers, and run the weights on attention of their own.
_OTHER_ENGINES = {"vllm", "sglang", "lmdeploy", "tensorrt_llm"}
# It names the class by its first module, so that every release opens the folder.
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


class GhostConfig:
    """The config class that a saved folder names as its remote code.

    It defers to `AutoConfig`, which is patched by then.
    """

    @classmethod
    def register_for_auto_class(cls, *args: Any) -> None:
        """Do nothing. transformers calls this so that saving copies remote code, and we write the stub ourselves."""

    @classmethod
    def from_pretrained(cls, name: str, **options: Any) -> Any:
        return transformers.AutoConfig.from_pretrained(name, **options | {"trust_remote_code": True})


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def read_config(original: Method, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    config, unused = original(cls, *args, **kwargs)
    if is_marked := config.get("model_type") == mark.MODEL_TYPE:
        patches.require(patches.LOADING)
    elif isinstance(config.get(KEY), dict) and "stock_type" in config[KEY]:
        warnings.warn(
            "This model needs the ghost, and was last saved by a program that ran it without ghostprefix. If that "
            "program trained it, it trained on stock softmax.",
            stacklevel=2,
        )
    mark.unmark(config)
    if KEY in config and version_of(transformers) < (5,):  # an earlier release wrote only the new names
        portable.add_old_rotary_settings(config)
    if is_marked and _OTHER_ENGINES & sys.modules.keys():
        _keep_classes_marked(config)
    return config, unused


def _keep_classes_marked(config: dict[str, Any]) -> None:
    """Keep a config's class names marked, so that another engine finds none.

    TRL looks in transformers, and finds the stock class.
    """
    stock, config["architectures"] = config["architectures"] or (), []
    for name in stock:
        config["architectures"].append(name + mark.CLASS_SUFFIX)
        if hasattr(transformers, name):
            # On its class, because transformers replaces its own module object as it goes.
            setattr(type(transformers), name + mark.CLASS_SUFFIX, getattr(transformers, name))


def convert(original: Method, converter: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = original(converter, *args, **kwargs)
    if (record := record_of(model)) and record.needs_hooks:
        raise UnsupportedModelError("ctranslate2 would run this model without its ghost. Use `ghostprefix export`.")
    return model


def write_config(original: Method, config: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
    original(config, json_file_path, *args, **kwargs)
    path, model = Path(json_file_path), saving.get()
    record, stub = record_of_config(config) if model is None else record_of(model), path.with_name(f"{mark.STUB}.py")
    if record:
        fields = json.loads(path.read_text(encoding="utf-8"))
        mark.unmark(fields)
        portable.add_old_rotary_settings(fields)
        path.write_text(json.dumps(mark.marked(fields, record), indent=2, sort_keys=True) + "\n", encoding="utf-8")
    if record and record.needs_hooks:
        stub.write_text(_STUB, encoding="utf-8")
    elif path.name == "config.json":
        stub.unlink(missing_ok=True)
    if record and record.token_id is not None and not record.ghost_is_bos:
        path.with_name("tokenizer.model").write_text(_NO_SENTENCEPIECE, encoding="utf-8")


def build_model(original: Method, model: Any) -> None:
    original(model)
    biases.make_room_for_biases(model)
    if KEY in vars(model.config):
        make_room_for_learned_n(model)
        if not _is_loading.get():  # a loader has yet to replace modules and buffers
            wrap_as_saved(model)


def load_model(original: Method, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, config = args[0] if args else kwargs.get("pretrained_model_name_or_path"), kwargs.get("config")
    if name is not None and config is not None:
        kwargs["config"] = _with_own_record(config, str(name), cls, kwargs)
    with setting(_is_loading, True):
        model, info = original(cls, *args, **kwargs | {"output_loading_info": True})
    if any(key.endswith(LEARNED) for key in info["missing_keys"]) and not hasattr(model, "peft_config"):
        raise InputError(f"{name} learned its n, and its weights lack {LEARNED}.")
    lacking = [key for key in info["missing_keys"] if "att" in key and key.endswith("bias")]
    if lacking and biases.is_refitted(model) and not hasattr(model, "peft_config"):
        raise InputError(f"{name} was refitted, and its weights lack {min(lacking)}.")
    if KEY in vars(model.config) and not is_wrapped(model):
        patches.require(patches.LOADING)
        wrap_as_saved(model)
    if callback := on_load.get():
        callback(model)
    return (model, info) if kwargs.get("output_loading_info") else model


def _with_own_record(config: Any, name: str, cls: Any, options: dict[str, Any]) -> Any:
    """Return `config` with the record that is saved beside the weights, in place of any that it came with."""
    given = config if hasattr(config, "to_dict") else cls.config_class.from_pretrained(config)
    hub = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
    saved = None
    with suppress(OSError, ValueError):  # the loader says why
        file = find_file(
            name, "config.json", **hub | ({"local_files_only": True} if given.name_or_path == name else {})
        )
        saved = file and json.loads(file.read_text(encoding="utf-8"))
    if not saved:
        return config
    settings = biases.changed_settings(given, saved)
    if (saved.get(KEY) and Record.from_dict(saved[KEY])) == record_in(given) and not settings:
        return config
    drop_record(given := copy.deepcopy(given))
    biases.set_bias_settings(given.get_text_config(), settings)
    if KEY in saved:
        mark.unmark(saved)
        setattr(given, KEY, saved[KEY])
    return given


def save_model(original: Method, model: Any, /, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    require_whole(model)
    biases.require_savable(model)
    if record := record_of(model):
        patches.require(patches.saving_of(model))
    with setting(saving, model), setting(given_weights, kwargs.get("state_dict")):
        result = original(model, save_directory, *args, **kwargs)
    if vars(model).pop(UNSAVED, None):  # PEFT and TRL reload a model from its name
        model.name_or_path = model.config.name_or_path = str(Path(save_directory).resolve())
    if kwargs.get("is_main_process", True) and is_first_process() and Path(save_directory).is_dir():
        cards.set_note(Path(save_directory), needs_ghost=bool(record and record.needs_hooks))
    return result
