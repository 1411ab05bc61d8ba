"""Fold an adapter into the weights, without touching a weight that another module shares."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import nn

from ..errors import UnsupportedModelError, first_line
from ..ghost import lift_hooks, place_refit


def merged(model: Any, *, may_add_biases: bool = False) -> Any:
    """Return the model under a PEFT model, with its adapter folded in. Any other model comes back as it is."""
    if not hasattr(model, "peft_config") or not hasattr(model.base_model, "merge_and_unload"):
        return model
    for _, name, module in _adapted_modules(model):
        if _lacks_bias(module) and not may_add_biases:
            raise UnsupportedModelError(
                f"the adapter adds a bias to {name}, which the model has no place for, so it cannot be merged. "
                "Train it on with --lora, or export it with --sinks."
            )
        _add_lacking_bias(module)
    _untie_if_adapted(model.get_base_model())
    try:
        return model.merge_and_unload()
    except NotImplementedError as error:
        raise UnsupportedModelError(f"the adapter cannot be merged into the weights: {first_line(error)}") from error


def _lacks_bias(module: Any) -> bool:
    return any(getattr(module, "lora_bias", {}).values()) and getattr(module.base_layer, "bias", False) is None


def _add_lacking_bias(module: Any) -> None:
    if _lacks_bias(module):
        module.base_layer.bias = nn.Parameter(module.base_layer.weight.new_zeros(module.out_features), False)


def _untie_if_adapted(model: Any) -> None:
    """Untie the head from the embeddings if either has an adapter, which must change that one alone."""
    tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
    if any(any(table.children()) for table in tables):
        for module in tables[-1].modules():
            if isinstance(module, nn.Linear):
                module.weight = nn.Parameter(module.weight.detach().clone(), module.weight.requires_grad)
        model.config.tie_word_embeddings = False


@contextmanager
def merging(model: nn.Module) -> Iterator[nn.Module]:
    """Replace each adapted module with a merged copy, for the block. Yields the model to run."""
    with ExitStack() as undo:
        undo.callback(place_refit, model)
        lift_hooks(model)  # or each copy would take the whole state with it
        for parent, name, adapted in list(_adapted_modules(model)):
            with suppress(NotImplementedError):  # some adapters are no change of weights
                setattr(parent, name, _plain(adapted if adapted.disable_adapters else copy.deepcopy(adapted)))
                undo.callback(setattr, parent, name, adapted)
        place_refit(model)
        holder: Any = model
        is_in_the_weights = hasattr(holder, "get_base_model") and not holder.active_peft_config.is_prompt_learning
        yield holder.get_base_model() if is_in_the_weights else model


def _adapted_modules(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, child in parent.named_children():
        yield from [(parent, name, child)] if hasattr(child, "base_layer") else _adapted_modules(child)


def _plain(module: Any) -> nn.Module:
    while hasattr(module, "base_layer"):
        if not module.disable_adapters and not module.merged:
            _add_lacking_bias(module)
            module.merge()
        module = module.base_layer
    return module
