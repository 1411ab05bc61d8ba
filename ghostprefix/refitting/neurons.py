"""Find the few MLP neurons that give a token massive activations, wherever that token stands."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..ghost import layers_of
from ..running import capturing, watching
from .anatomy import Neurons, neurons_by_layer

_MASSIVE = 10  # what an MLP writes on a sink, over the usual norm of a token
_NOTABLE = 2  # what one neuron adds to that, in the same unit
_SELECTIVE = 4  # times more than it fires on any other token


def sink_neurons(model: Any, ids: Tensor, *, silences: bool) -> dict[str, tuple[Tensor, float]]:
    """Run a model on `ids`, and return its sink neurons by their name in a refit, with the most that they write.

    With `silences`, each is silenced as soon as it is found, which spares those that only echo it.
    """
    found: dict[str, tuple[Tensor, float]] = {}
    layers = [layer.module for layer in layers_of(model)]
    is_rerunning = False

    def see(layer: nn.Module, neurons: Neurons, writer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Any:
        nonlocal is_rerunning
        if is_rerunning:
            return None
        written = output.float().norm(dim=-1)
        usual = streams[layer][0].float().norm(dim=-1).median().item()
        if written.numel() == ids.numel():  # and not an expert's few tokens, which may all be sinks
            usual = max(usual, written.median().item())
        is_massive = written > _MASSIVE * usual
        if not is_massive.any():
            return None
        is_rerunning, rerun = True, partial(writer, *args, **kwargs)
        culprits = _culprits(neurons, rerun, is_massive, _NOTABLE * usual)
        if len(culprits):
            found[f"{neurons.name}.silenced"] = culprits, written.max().item() / usual
        if silences:
            with watching([neurons.module], lambda _, values: values.index_fill(-1, culprits, 0), inputs=True):
                output = rerun()
        is_rerunning = False
        return output

    with ExitStack() as hooks:
        streams = hooks.enter_context(capturing(layers, inputs=True))
        for layer, every in zip(layers[:-1], neurons_by_layer(model), strict=False):  # the last feeds no attention
            for neurons in every:
                hook = partial(see, layer, neurons)
                hooks.enter_context(neurons.writer.register_forward_hook(hook, with_kwargs=True))
        model.base_model(input_ids=ids.to(model.device), use_cache=False)
    return found


@torch.enable_grad()
def _culprits(neurons: Neurons, run: Any, is_massive: Tensor, notable: float) -> Tensor:
    """Return the neurons that write much of the massive outputs, and are nearly silent on all other tokens.

    A neuron's part in an output is its value times the gradient of that output's norm, which serves in an expert too.
    """
    calls: list[Tensor] = []

    def keep(module: nn.Module, values: Tensor) -> Tensor:
        calls.append(values.detach().requires_grad_())
        return calls[-1]

    with watching([neurons.module], keep, inputs=True):
        size = run()[is_massive].float().norm(dim=-1).sum()
    gradients = torch.cat([each.flatten(0, -2) for each in torch.autograd.grad(size, calls)]).float()
    values = torch.cat([each.detach().flatten(0, -2) for each in calls]).float()
    on_sinks = gradients.any(-1, keepdim=True)
    is_selective = (values * on_sinks).abs().amax(0) > _SELECTIVE * (values * ~on_sinks).abs().amax(0)
    return (is_selective & ((values * gradients).amax(0) > notable)).nonzero().flatten()
