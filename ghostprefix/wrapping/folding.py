"""Write a refit into a model's weights, and take it out again when an adapter needs the published base."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ghost import transformers_models_in
from . import biases
from .adapter_ghosts import BASE
from .refits import UNSAVED, AdapterRefits, Refit, layer_list, position_table


@dataclass(eq=False)
class Folded:
    """A refit that is in the weights in memory and in no saved folder, with all that it overwrote."""

    refit: Refit
    settings: dict[str, Any]
    before: dict[str, Tensor]
    after: dict[str, Tensor]


def give_refit(model: nn.Module, refit: Refit) -> None:
    """Give all of a model's weights the refit: by hooks under an adapter or on quantized weights, and else for good."""
    if hasattr(model, "peft_config"):
        AdapterRefits.for_all_weights(model, refit).attach(model)
    else:
        fold(model, refit, is_as_published=True)


def fold(model: nn.Module, refit: Refit, *, is_as_published: bool) -> None:
    """Write a refit into the weights of a model that has no adapter. Quantized weights keep it as hooks.

    With `is_as_published`, what is overwritten is kept for `unfold`.
    """
    if hasattr((outermost := transformers_models_in(model)[0]).config, "quantization_config"):
        AdapterRefits({BASE: refit}).attach(model)
        return
    settings, before = biases.bias_settings(vars(biases.decoder_config(model))), _touched(model, refit)
    _write(model, refit)
    if is_as_published:
        vars(outermost)[UNSAVED] = Folded(refit, settings, before, _touched(model, refit))


def is_unsaved(model: nn.Module) -> bool:
    return any(UNSAVED in vars(inner) for inner in transformers_models_in(model))


@torch.no_grad()
def _write(model: nn.Module, refit: Refit) -> None:
    biases.adopt(model, biases.settings_for(model, refit.biases))
    layers = layer_list(model)
    for name, shift in refit.biases.items():
        bias = layers.get_parameter(name)
        bias.add_(shift.to(bias.device))
    for name, neurons in refit.silenced.items():
        _by_input(layers, name)[neurons.tolist()] = 0
    if refit.skips_first_position:
        table = position_table(model).weight
        table[:-1] = table[1:].clone()


@torch.no_grad()
def unfold(model: nn.Module) -> None:
    """Turn an unsaved refit back into hooks, so that an adapter can be saved with it, over the published weights."""
    holder = next((inner for inner in transformers_models_in(model) if UNSAVED in vars(inner)), None)
    if holder is None:
        return
    folded = vars(holder)[UNSAVED]
    if not isinstance(folded, Folded) or not _is_as_left(holder, folded):
        raise InputError(
            "this model has changed since it was refitted in memory, and an adapter would be reloaded on the weights "
            "from before that. Call `model.save_pretrained(folder)` first, and keep that folder."
        )
    layers = layer_list(holder)
    for name, values in folded.before.items():
        if name in folded.refit.silenced:
            weight = _by_input(layers, name)
            weight[folded.refit.silenced[name].tolist()] = values.to(weight)
        else:
            (layers.get_parameter(name) if name else position_table(holder).weight).copy_(values)
    biases.adopt(holder, folded.settings)
    del vars(holder)[UNSAVED]
    AdapterRefits({BASE: folded.refit}).attach(holder)


def _touched(model: nn.Module, refit: Refit) -> dict[str, Tensor]:
    """Return copies of the values that a refit changes. The table of positions has the name ""."""
    layers = layer_list(model)
    values: dict[str, Tensor] = {name: bias for name, bias in layers.named_parameters() if name in refit.biases}
    values |= {name: _by_input(layers, name)[neurons.tolist()] for name, neurons in refit.silenced.items()}
    values |= {"": position_table(model).weight} if refit.skips_first_position else {}
    return {name: value.detach().to("cpu", copy=True) for name, value in values.items()}


def _is_as_left(model: nn.Module, folded: Folded) -> bool:
    now = _touched(model, folded.refit)
    return all(name in now and now[name].equal(value.to(now[name].dtype)) for name, value in folded.after.items())


def _by_input(layers: nn.Module, name: str) -> Tensor:
    """Return a view of a linear map's weight, of shape [inputs, outputs]."""
    linear: Any = layers.get_submodule(name)
    return linear.weight.T if isinstance(linear, nn.Linear) else linear.weight
