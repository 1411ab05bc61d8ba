"""Every method of another library that importing ghostprefix wraps. docs/saving.md shows the same list.

Each is wrapped as soon as its module is imported, before or after ghostprefix. None is on the path of a model's call,
and for a model without the ghost a wrapper only looks for the record. Nothing here imports torch.
"""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from ...errors import UnsupportedModelError

Method = Callable[..., Any]
LOADING, SAVING = "loading a checkpoint", "saving a checkpoint"
LOADING_ADAPTERS, SAVING_ADAPTERS = "loading an adapter", "saving an adapter"
GENERATING = "generating"
LOADING_OWN = "loading a model of one's own"
TRAINING, REFERENCES = "training", "training beside a reference model"


class Patch(NamedTuple):
    feature: str
    module: str
    method: str
    handler: str  # relative to this folder; it takes the original method, and then its arguments


_CONFIGS, _MODELS = "transformers.configuration_utils", "transformers.modeling_utils"
_GENERATION, _TUNERS = "transformers.generation.utils", "peft.tuners.tuners_utils"
PATCHES = [
    Patch(LOADING, _CONFIGS, "PretrainedConfig.get_config_dict", ".checkpoints.read_config"),
    Patch(LOADING, _MODELS, "PreTrainedModel.post_init", ".checkpoints.build_model"),
    Patch(LOADING, _MODELS, "PreTrainedModel.from_pretrained", ".checkpoints.load_model"),
    Patch(LOADING, _MODELS, "PreTrainedModel.__setstate__", "..migrations.unpickle"),
    Patch(LOADING, "ctranslate2.converters.transformers", "TransformersConverter.load_model", ".checkpoints.convert"),
    Patch(LOADING_OWN, "torch", "nn.Module.load_state_dict", "..own_models.load_state_dict"),
    # After the whole package, so that its hooks keep the original, which they call in every forward pass.
    Patch(LOADING_OWN, "accelerate", "utils.modeling.set_module_tensor_to_device", "..own_models.set_tensor"),
    Patch(LOADING_OWN, "accelerate", "load_checkpoint_in_model", "..own_models.load_checkpoint"),
    Patch(LOADING_OWN, "accelerate", "utils.load_checkpoint_in_model", "..own_models.load_checkpoint"),
    Patch(LOADING_OWN, "accelerate", "big_modeling.load_checkpoint_in_model", "..own_models.load_checkpoint"),
    Patch(SAVING, _CONFIGS, "PretrainedConfig.to_json_file", ".checkpoints.write_config"),
    Patch(SAVING, _MODELS, "PreTrainedModel.save_pretrained", ".checkpoints.save_model"),
    Patch(LOADING_ADAPTERS, _MODELS, "PreTrainedModel.load_adapter", ".adapters.load_adapter"),
    Patch(LOADING_ADAPTERS, "peft.config", "PeftConfigMixin.from_json_file", ".adapters.read_config"),
    Patch(LOADING_ADAPTERS, "peft.peft_model", "PeftModel.load_adapter", ".adapters.load_adapter"),
    Patch(LOADING_ADAPTERS, "peft.utils.save_and_load", "safe_load_file", ".adapters.read_weights"),
    Patch(LOADING_ADAPTERS, "peft.utils.save_and_load", "torch_load", ".adapters.read_weights"),
    Patch(LOADING_ADAPTERS, _MODELS, "PreTrainedModel.load_state_dict", ".adapters.load_weights"),
    Patch(LOADING_ADAPTERS, "peft.peft_model", "PeftModel.load_state_dict", ".adapters.load_weights"),
    Patch(LOADING_ADAPTERS, "peft.utils.hotswap", "hotswap_adapter_from_state_dict", ".adapters.load_weights"),
    Patch(LOADING_ADAPTERS, _TUNERS, "BaseTuner.unload", ".adapters.unload"),
    Patch(LOADING_ADAPTERS, _TUNERS, "BaseTuner.merge_and_unload", ".adapters.unload"),
    Patch(SAVING_ADAPTERS, "peft.config", "PeftConfigMixin.save_pretrained", ".adapters.write_config"),
    Patch(SAVING_ADAPTERS, "peft.peft_model", "PeftModel.save_pretrained", ".checkpoints.save_model"),
    Patch(
        GENERATING,
        _GENERATION,
        "GenerationMixin.init_continuous_batching",
        ".checkpoints.start_batching",
    ),
    Patch(TRAINING, _TUNERS, "BaseTuner.inject_adapter", ".adapters.add_adapter"),
    Patch(TRAINING, "transformers.trainer", "Trainer.__init__", ".trainers.build"),
    Patch(TRAINING, "transformers.trainer", "Trainer.train", ".trainers.train"),
    Patch(TRAINING, "transformers.trainer", "Trainer.get_decay_parameter_names", ".trainers.names_to_decay"),
    *(
        Patch(REFERENCES, f"trl.{folder}.{name.lower()}_trainer", f"{name}Trainer.__init__", ".trainers.build_in_trl")
        for folder, name in [
            *(("trainer", name) for name in ("DPO", "KTO", "GRPO", "RLOO")),
            *((f"experimental.{name.lower()}", name) for name in ("SDPO", "SDFT")),
        ]
    ),
]
_not_found: list[Patch] = []


def install() -> None:
    for patch in PATCHES:
        wrapt.register_post_import_hook(functools.partial(_apply, patch), patch.module)


def require(*features: str) -> None:
    """Refuse to go on with the ghost if a library has renamed a method that one of `features` depends on."""
    for patch in _not_found:
        if patch.feature in features:
            raise UnsupportedModelError(
                f"{patch.feature} with the ghost needs {patch.module}.{patch.method}, which this version of "
                f"{patch.module.partition('.')[0]} does not have. Install an earlier one, or upgrade ghostprefix."
            )


def saving_of(model: Any) -> str:
    return SAVING_ADAPTERS if hasattr(model, "peft_config") else SAVING


def _apply(patch: Patch, module: ModuleType) -> None:
    (*path, name), (home, handler) = patch.method.split("."), patch.handler.rsplit(".", 1)
    try:
        owner = functools.reduce(getattr, path, module)
        method = inspect.getattr_static(owner, name)
    except AttributeError:
        _not_found.append(patch)
        return
    original = method.__func__ if isinstance(method, classmethod) else method

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return getattr(import_module(home, __package__), handler)(original, *args, **kwargs)

    setattr(owner, name, classmethod(patched) if isinstance(method, classmethod) else patched)
