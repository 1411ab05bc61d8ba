"""Give a model the biases that a refitted checkpoint's config asks for.

An architecture's own setting, such as `attention_bias`, is used where there is one. The other biases are listed in the
config under `REFITTED`, and get their parameters as the model is built.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError
from ..ghost import find_backbones, transformers_models_in
from .record import REFITTED, drop_record
from .refits import AdapterRefits, layer_list
from .state import record_of


def decoder_config(model: nn.Module) -> Any:
    return transformers_models_in(model)[0].config.get_text_config()


def is_refitted(model: nn.Module) -> bool:
    """Return whether a refit has been written into the model's weights."""
    return REFITTED in vars(decoder_config(model))


def extra_biases(model: nn.Module) -> dict[str, list[int]]:
    """Return the shapes of the biases that the architecture has no setting for, by name."""
    return vars(decoder_config(model)).get(REFITTED, {}).get("biases", {})


def bias_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a decoder's config that a refit may change."""
    switches = {name: value for name, value in config.items() if "bias" in name and isinstance(value, bool)}
    return switches | {REFITTED: config.get(REFITTED)}


def changed_settings(config: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the bias settings of a saved config if it and `config` differ in their refit, and else none."""
    own, other = bias_settings(vars(config.get_text_config())), bias_settings(saved.get("text_config") or saved)
    return other if own[REFITTED] != other[REFITTED] else {}


def set_bias_settings(config: Any, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        setattr(config, name, value)
    if settings.get(REFITTED, True) is None:
        delattr(config, REFITTED)


def settings_for(model: nn.Module, needed: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the bias settings under which the model has a parameter for each of the `needed` biases."""
    settings = bias_settings(vars(decoder_config(model)))
    lacking = needed.keys() - dict(layer_list(model).named_parameters()).keys()
    for name in [name for name, value in settings.items() if value is False]:
        if lacking and (brought := lacking & _names_with(model, name)):
            settings[name], lacking = True, lacking - brought
    return settings | {REFITTED: {"biases": {name: [*needed[name].shape] for name in needed if name in lacking}}}


def adopt(model: nn.Module, settings: dict[str, Any]) -> None:
    """Change a model's bias settings, and add zeros or remove biases until it has those that they call for."""
    outermost = transformers_models_in(model)[0]
    old, new = (_biases_in(_skeleton(model, each)) for each in ({}, settings))
    set_bias_settings(decoder_config(model), settings)
    for name in old.keys() - new.keys():
        path, _, kind = name.rpartition(".")
        outermost.get_submodule(path).register_parameter(kind, None)
    for name in (name for name in new if name not in old):
        _add_zeros(outermost, name, [*new[name].shape])


def follow(model: nn.Module, config: Mapping[str, Any]) -> None:
    """Give a model the biases of the weights that are about to be loaded into it, whose config this is."""
    if settings := changed_settings(transformers_models_in(model)[0].config, config):
        adopt(model, settings)


def make_room_for_biases(model: Any) -> None:
    """Add the extra biases to a saved model as it is built, so that its loader finds them."""
    if REFITTED in vars(model.config) and find_backbones(model):
        for name, shape in extra_biases(model).items():
            _add_zeros(layer_list(model), name, shape)


def require_savable(model: nn.Module) -> None:
    """Raise if `save_pretrained` would write a folder that opens without the model's refit."""
    if not transformers_models_in(model):
        return
    is_adapter, is_by_hooks = hasattr(model, "peft_config"), AdapterRefits.of(model).is_in_use
    if is_by_hooks and not is_adapter:
        raise UnsupportedModelError(
            "these quantized weights cannot hold their refit. Save it with an adapter, or refit before you quantize."
        )
    if (is_by_hooks if is_adapter else extra_biases(model)) and not record_of(model):
        raise UnsupportedModelError(
            f"this model was refitted, and a stock {'adapter' if is_adapter else decoder_config(model).model_type} has "
            "no place for the refit's biases. Keep its ghost, or start from the model as it was published."
        )


def _names_with(model: nn.Module, setting: str) -> set[str]:
    """Return the names in the model's layers if one more setting is on, or none if its config would refuse that."""
    try:
        skeleton = _skeleton(model, {setting: True})
        getattr(skeleton.config, "validate", bool)()
    except Exception:  # configs validate themselves with exception types of their own
        return set()
    return set(layer_list(skeleton).state_dict())


def _skeleton(model: nn.Module, settings: dict[str, Any]) -> Any:
    outermost = transformers_models_in(model)[0]
    drop_record(config := copy.deepcopy(outermost.config))
    set_bias_settings(config.get_text_config(), settings)
    # FSDP puts a subclass on top, whose constructor does not build one of its kind.
    stock = next(cls for cls in type(outermost).__mro__ if not cls.__module__.startswith("torch."))
    with torch.device("meta"):
        return stock(config)


def _biases_in(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if name.endswith("bias")}


def _add_zeros(root: nn.Module, name: str, shape: list[int]) -> None:
    path, _, kind = name.rpartition(".")
    module = root.get_submodule(path)
    if getattr(module, kind, None) is not None:
        return
    if kind != "bias" and not hasattr(module, kind):
        if kind == "input_bias":
            module.register_forward_pre_hook(_add_input_bias)
        else:
            module.register_forward_hook(_add_output_bias, prepend=True)
    neighbours = root.get_submodule(path.rpartition(".")[0]).parameters()
    like = next(
        weight for weight in (*module.parameters(), *neighbours, *root.parameters()) if weight.is_floating_point()
    )
    module.register_parameter(kind, nn.Parameter(like.new_zeros(shape), like.requires_grad))


def _add_input_bias(norm: Any, args: Any) -> Any:
    return None if norm.input_bias is None else (args[0] + norm.input_bias.to(args[0].dtype), *args[1:])


def _add_output_bias(norm: Any, args: Any, output: Tensor) -> Tensor:
    return output if norm.output_bias is None else output + norm.output_bias.to(output.dtype)
