"""Write a refit into the weights, for an engine that has no hooks.

The config then has the key `REFITTED`. It lists the biases that the architecture has no setting for.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError
from ..ghost import find_backbones, layers_of, transformers_models_in
from ..ghost.hooks import BASE
from ..ghost.refit import BOS, MAX_LENGTH, POSITIONS, Refit, position_path
from .record import REFITTED
from .state import snapshot


def is_folded(config: Any) -> bool:
    return REFITTED in vars(config.get_text_config())


def has_folded_refit(model: nn.Module) -> bool:
    return any(is_folded(inner.config) for inner in transformers_models_in(model)[:1])


def stock_softmax_refusal(name: str = "this model") -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} has a refit written into its weights, as exports and folders from before ghostprefix 0.2 do, so it is "
        "wrong under stock softmax. Use the model that it was made from."
    )


def extra_biases(config: Any) -> dict[str, list[int]]:
    """Return the shapes of the biases that the architecture has no setting for, by name."""
    return vars(config.get_text_config()).get(REFITTED, {}).get("biases", {})


@torch.no_grad()
def fold(model: Any) -> Any:
    """Write the refit of a model with no adapter into its weights, if it has one. Returns the model."""
    state = snapshot(model)
    ghost = state.ghosts[BASE] if state else None
    if not (state and ghost and ghost.refit):
        return model
    refit, layers = ghost.refit, layer_list(model)
    add_biases(model, bias_shapes(refit))
    for name, values in refit.changes.items():
        if name.endswith("bias"):
            layers.get_parameter(name).add_(values.to(model.device))
        elif name == POSITIONS:
            table = find_backbones(model)[0].module.get_submodule(*position_path(model)).weight
            table[:-1] = table[1:].clone()
        elif name == MAX_LENGTH:
            model.config.max_position_embeddings = int(values)
        elif name == BOS:
            untie(model)
            table = model.get_input_embeddings().weight
            table[int(values[0])] = table[int(values[1])]
        elif name.endswith(".act_fn.silenced"):  # of stacked experts
            experts: Any = layers.get_submodule(name.removesuffix(".act_fn.silenced"))
            down = experts.down_proj.mT if getattr(experts, "is_transposed", False) else experts.down_proj
            down[..., values.tolist()] = 0
        else:
            linear: Any = layers.get_submodule(name.removesuffix(".silenced"))
            by_input = linear.weight.T if isinstance(linear, nn.Linear) else linear.weight
            by_input[values.tolist()] = 0
    replace(state, ghosts={BASE: replace(ghost, refit=None)}).keep_on(model)
    return model


def untie(model: Any) -> None:
    """Give a model's head a weight of its own, so that a change of the embeddings does not reach it."""
    head = model.get_output_embeddings()
    head.weight, model.config.tie_word_embeddings = nn.Parameter(head.weight.detach().clone(), False), False


def bias_shapes(refit: Refit) -> dict[str, list[int]]:
    return {name: [*bias.shape] for name, bias in refit.changes.items() if name.endswith("bias")}


def add_biases(model: Any, shapes: dict[str, list[int]]) -> None:
    """Add each named bias that a model lacks, as zeros, and mark its config as having a refit in the weights."""
    config, layers = transformers_models_in(model)[0].config, layer_list(model)
    present = dict(layers.named_parameters())
    lacking = {name: shape for name, shape in shapes.items() if name not in present}
    for name, shape in lacking.items():
        _add_zeros(layers, name, shape)
    setattr(config.get_text_config(), REFITTED, {"biases": extra_biases(config) | lacking})


def layer_list(model: nn.Module) -> nn.ModuleList:
    """Return the model's layers in a list whose `get_submodule` takes a refit's names."""
    return nn.ModuleList(layer.module for layer in layers_of(model))


def _add_zeros(layers: nn.Module, name: str, shape: list[int]) -> None:
    path, _, kind = name.rpartition(".")
    module = layers.get_submodule(path)
    if kind == "input_bias":
        module.register_forward_pre_hook(_add_input_bias)
    elif kind == "output_bias":
        module.register_forward_hook(_add_output_bias, prepend=True)
    like = next(weight for weight in (*module.parameters(), *layers.parameters()) if weight.is_floating_point())
    module.register_parameter(kind, nn.Parameter(like.new_zeros(shape), like.requires_grad))


def _add_input_bias(norm: Any, args: Any) -> Any:
    return None if norm.input_bias is None else (args[0] + norm.input_bias.to(args[0].dtype), *args[1:])


def _add_output_bias(norm: Any, args: Any, output: Tensor) -> Tensor:
    return output if norm.output_bias is None else output + norm.output_bias.to(output.dtype)
