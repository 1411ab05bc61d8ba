"""Mark a checkpoint as it is saved, and wrap it as it is loaded."""

import json
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ..errors import UnsupportedModelError
from ..ghost import KEY, is_wrapped, make_room_for_learned_n, mark, record_of, record_of_config, wrap_as_saved
from ..processes import is_first_process
from . import cards

Method = Callable[..., Any]
# The model whose `save_pretrained` is running, which knows better than its config whether it has the ghost.
saving: ContextVar[Any] = ContextVar("saving", default=None)
given_weights: ContextVar[Any] = ContextVar("given_weights", default=None)  # whole, where the model's own are sharded
# They take a config from transformers, and run the weights on attention of their own.
_OTHER_ENGINES = {"vllm", "sglang", "ctranslate2", "lmdeploy", "tensorrt_llm"}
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
    """Saved folders import this name. By the time that they do, `read_config` is in place."""

    @classmethod
    def register_for_auto_class(cls, *args: Any) -> None:
        """transformers asks this of remote code, so that saving copies it. We write the stub ourselves."""

    @classmethod
    def from_pretrained(cls, name: str, **options: Any) -> Any:
        return AutoConfig.from_pretrained(name, **options | {"trust_remote_code": True})


def read_config(original: Method, cls: Any, *args: Any, **kwargs: Any) -> Any:
    config, unused = original(cls, *args, **kwargs)
    if config.get("model_type") == mark.MODEL_TYPE:
        callers = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(None)}
        for engine in callers & _OTHER_ENGINES:
            raise UnsupportedModelError(f"{engine} would run this model without its ghost. Use `ghostprefix export`.")
    elif isinstance(config.get(KEY), dict) and "stock_type" in config[KEY]:
        warnings.warn(
            "This model needs the ghost, and was last saved by a program that ran it without ghostprefix. If that "
            "program trained it, it trained on stock softmax.",
            stacklevel=2,
        )
    mark.unmark(config)
    return config, unused


def write_config(original: Method, config: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
    original(config, json_file_path, *args, **kwargs)
    path, model = Path(json_file_path), saving.get()
    record, stub = record_of_config(config) if model is None else record_of(model), path.with_name(f"{mark.STUB}.py")
    if record:
        fields = json.loads(path.read_text(encoding="utf-8"))
        mark.unmark(fields)
        path.write_text(json.dumps(mark.marked(fields, record), indent=2, sort_keys=True) + "\n", encoding="utf-8")
    if record and record.needs_hooks:
        stub.write_text(_STUB, encoding="utf-8")
    elif path.name == "config.json":
        stub.unlink(missing_ok=True)
    if record and record.token_id is not None and not record.ghost_is_bos:
        path.with_name("tokenizer.model").write_text(_NO_SENTENCEPIECE, encoding="utf-8")


def build_model(original: Method, model: Any) -> None:
    original(model)
    make_room_for_learned_n(model)


def load_model(original: Method, cls: Any, *args: Any, **kwargs: Any) -> Any:
    loaded = original(cls, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    # The caller may yet mend a refusal, with `allow_untested` or another back end. If not, its first call raises.
    with suppress(UnsupportedModelError):
        if KEY in vars(model.config) and not is_wrapped(model):
            wrap_as_saved(model)
    return loaded


def save_model(original: Method, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    token, weights_token = saving.set(model), given_weights.set(kwargs.get("state_dict"))
    try:
        result = original(model, save_directory, *args, **kwargs)
    finally:
        saving.reset(token)
        given_weights.reset(weights_token)
    if kwargs.get("is_main_process", True) and is_first_process() and Path(save_directory).is_dir():
        record = record_of(model)
        cards.set_note(Path(save_directory, "README.md"), needs_ghost=bool(record and record.needs_hooks))
    return result
