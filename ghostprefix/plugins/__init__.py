"""Teach transformers and PEFT to save, load and train a model that has the ghost.

Each method below is wrapped as soon as its module is imported, before or after ghostprefix. For a model without a
ghost, a wrapper only looks for the record. Its handler is imported on first use, so nothing here imports torch.
"""

import functools
import inspect
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

# module -> {method: handler}. A handler takes the original method, and then its arguments.
_PATCHES = {
    "transformers.configuration_utils": {
        "PretrainedConfig.get_config_dict": "checkpoints.read_config",
        "PretrainedConfig.to_json_file": "checkpoints.write_config",
    },
    "transformers.modeling_utils": {
        "PreTrainedModel.post_init": "checkpoints.build_model",
        "PreTrainedModel.from_pretrained": "checkpoints.load_model",
        "PreTrainedModel.save_pretrained": "checkpoints.save_model",
        "PreTrainedModel.load_adapter": "adapters.load_adapter",
    },
    "peft.config": {
        "PeftConfigMixin.from_json_file": "adapters.read_config",
        "PeftConfigMixin.save_pretrained": "adapters.write_config",
    },
    "peft.peft_model": {
        "PeftModel.load_adapter": "adapters.load_adapter",
        "PeftModel.save_pretrained": "checkpoints.save_model",
    },
    "peft.tuners.tuners_utils": {"BaseTuner.inject_adapter": "adapters.add_adapter"},
    "transformers.trainer": {"Trainer.__init__": "trainers.build", "Trainer.train": "trainers.train"},
}


def install() -> None:
    for module in _PATCHES:
        wrapt.register_post_import_hook(_patch_module, module)


def _patch_module(module: ModuleType) -> None:
    for target, handler in _PATCHES[module.__name__].items():
        owner, name = target.split(".")
        _patch(getattr(module, owner), name, *handler.split("."))


def _patch(owner: type, name: str, home: str, handler: str) -> None:
    method = inspect.getattr_static(owner, name)
    original = method.__func__ if isinstance(method, classmethod) else method

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return getattr(import_module(f".{home}", __name__), handler)(original, *args, **kwargs)

    setattr(owner, name, classmethod(patched) if isinstance(method, classmethod) else patched)
