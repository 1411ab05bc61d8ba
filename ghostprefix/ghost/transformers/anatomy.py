"""Find a model's layers and their attention, from its structure and not from its name."""

import inspect
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.models.auto import modeling_auto as names

CACHE_NAMES = ("cache", "past_key_values", "layer_past", "past_key_value", "cache_params")
_SOFTMAX_NAMES = {"softmax", "scaled_dot_product_attention", "eager_attention_forward"}


@dataclass
class Layer:
    name: str
    module: nn.Module
    attentions: dict[str, nn.Module]  # by their path within the layer


@dataclass
class Backbone:
    """A transformers model that runs layers, and the paths of the lists that hold them."""

    module: PreTrainedModel
    stacks: dict[str, list[Layer]]

    @property
    def layers(self) -> list[Layer]:
        return [layer for stack in self.stacks.values() for layer in stack]


@cache
def _parameters(cls: Any) -> list[str]:
    return list(inspect.signature(cls.forward).parameters)[1:]


def parameters_of(module: nn.Module) -> list[str]:
    return _parameters(cast(Hashable, type(module)))


def cache_name_of(module: nn.Module) -> str | None:
    return next((name for name in CACHE_NAMES if name in parameters_of(module)), None)


@cache
def _computes_softmax(cls: Any) -> bool:
    methods = (inspect.unwrap(m) for base in cls.__mro__ for m in vars(base).values() if inspect.isfunction(m))
    return any(_SOFTMAX_NAMES.intersection(method.__code__.co_names) for method in methods)


def _is_attention(module: nn.Module) -> bool:
    named = re.search("Attention|Attn|MLA", type(module).__name__)
    return bool(named) and _computes_softmax(cast(Hashable, type(module)))


def _attentions_in(layer: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in layer.named_modules() if path and _is_attention(module)}


def find_backbones(model: nn.Module) -> list[Backbone]:
    """Look through heads and wrappers (PEFT, DDP, `torch.compile`) for lists of layers that attend.

    Where a language decoder has towers for images or sound, it alone counts.
    """
    stacks = list(_stacks_in(model, "", None, ""))
    if stacks and (config := transformers_models_in(model)[0].config).sub_configs:
        language = type(config.get_text_config())
        stacks = [stack for stack in stacks if type(stack[0].config) is language and _caches(stack[2])] or stacks
    backbones: dict[int, Backbone] = {}
    for owner, path, layers in stacks:
        backbones.setdefault(id(owner), Backbone(owner, {})).stacks[path] = layers
    return list(backbones.values())


def _caches(layers: list[Layer]) -> bool:
    return any(cache_name_of(attention) for layer in layers for attention in layer.attentions.values())


def towers_of(config: Any) -> list[str]:
    """Return the kinds of tower that a model has beside its language decoder, such as "vision"."""
    parts = (name for name in config.sub_configs if getattr(config, name, None) is not None)
    kinds = (re.search("vision|visual|image|video|audio|speech", name) for name in parts)
    return [] if is_encoder(config) else list(dict.fromkeys(kind[0] for kind in kinds if kind))


def is_encoder(config: Any) -> bool:
    """Return whether every token sees every other, so that the model cannot continue a text."""
    kind = config.model_type
    lists = names.MODEL_FOR_MASKED_LM_MAPPING_NAMES, names.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    is_listed = any(kind in each for each in lists)
    return is_listed and not getattr(config, "is_decoder", False)


def _stacks_in(
    module: nn.Module, name: str, owner: PreTrainedModel | None, path: str
) -> Iterator[tuple[PreTrainedModel, str, list[Layer]]]:
    if isinstance(module, PreTrainedModel):
        owner, path = module, ""
    if isinstance(module, nn.ModuleList) and owner is not None:
        layers = [Layer(f"{name}.{i}", layer, _attentions_in(layer)) for i, layer in enumerate(module)]
        if any(layer.attentions for layer in layers):
            yield owner, path, layers
        return
    for child_name, child in module.named_children():
        yield from _stacks_in(child, f"{name}.{child_name}".lstrip("."), owner, f"{path}.{child_name}".lstrip("."))


def layers_of(model: nn.Module) -> list[Layer]:
    return [layer for backbone in find_backbones(model) for layer in backbone.layers]


def context_of(config: Any) -> int | None:
    """Return the most tokens that the model takes, or None if it states no limit."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def transformers_models_in(model: nn.Module) -> list[PreTrainedModel]:
    """Return the transformers models among a model's modules, outermost first."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def follow(module: Any, path: list[str]) -> Any:
    """Return the module at a path, through any wrappers on the way, or None if there is none."""
    for name in path:
        child = None if module is None else module._modules.get(name)
        module = getattr(module, name, None) if child is None else child
    return module


def home_of(function: Any) -> str:
    """Return the module whose code a callable runs. `functools.wraps` can fake `__module__`, but not this."""
    function = getattr(function, "func", function)
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def has_values(weight: Tensor) -> bool:
    """Return whether a weight holds values, which it does not on the meta device or under DeepSpeed's ZeRO-3."""
    return not weight.is_meta and weight.numel() > 0


def has_position_table(model: nn.Module) -> bool:
    """Return whether a model adds learned or fixed positions to its embeddings."""
    return any(re.search(r"wpe|embed_positions|position_embed", name) for name, _ in model.named_modules())


def windows_in(config: Any, window: int) -> list[int]:
    """Return each layer's window, which is its own where that is shorter."""
    return [min(window, getattr(layer, "sliding_window", window)) for layer in DynamicCache(config=config).layers]


def is_decoder(model: nn.Module) -> bool:
    """Return whether a model continues text, and so has a cache."""
    return any(x.main_input_name == "input_ids" and not is_encoder(x.config) for x in transformers_models_in(model)[:1])
