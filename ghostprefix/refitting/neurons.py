"""Find the few MLP neurons that give a token massive activations, wherever that token stands."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ghost import is_decoder, layers_of
from ..internals import Tensors
from ..running import capturing, last_states, watching
from .anatomy import Neurons, neurons_by_layer

_SELECTIVE = 4  # times more than a neuron fires on other tokens
_TRACED_DOWN_TO = 3  # times the usual norm of a token
_ROUNDS, _NEURONS_A_ROUND, _ROWS_TRACED = 5, 8, 3


class _Limits(NamedTuple):
    """When an MLP's output is massive, and which neurons are to blame. Sizes are over the usual norm of a token."""

    massive: float
    notable: float  # what one neuron adds to that
    quiet_share: float  # of the other tokens, on which it must be nearly silent


_OF_DECODERS = _Limits(10, 2, 1)
_OF_ENCODERS = _Limits(4, 0.25, 0.98)  # they have many sinks, of all sizes


class Found(NamedTuple):
    neurons: Tensor
    size: float  # the most that their MLP writes
    is_massive: Tensor  # by token


def sink_neurons(model: Any, inputs: Tensors, *, silences: bool) -> dict[str, Found]:
    """Run a model on `inputs`, and return its sink neurons by their name in a refit.

    With `silences`, each is silenced as soon as it is found, which spares those that only echo it.
    """
    found: dict[str, Found] = {}
    layers, limits = [layer.module for layer in layers_of(model)], _OF_DECODERS if is_decoder(model) else _OF_ENCODERS
    is_rerunning = False

    def see(layer: nn.Module, neurons: Neurons, writer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Any:
        nonlocal is_rerunning
        if is_rerunning:
            return None
        written = _norms(output)
        usual = _usual_norm(streams[layer][0], written)
        is_massive = written > limits.massive * usual
        if not is_massive.any():
            return None
        is_rerunning, rerun = True, partial(writer, *args, **kwargs)
        (parts,) = _parts([neurons], lambda: (_norms(rerun()[is_massive]).sum(), None), limits)
        culprits = (parts.amax(0) > limits.notable * usual).nonzero().flatten()
        if len(culprits):
            found[f"{neurons.name}.silenced"] = Found(culprits, written.max().item() / usual, is_massive)
        if silences:
            with watching([neurons.module], partial(_silenced, culprits), inputs=True):
                output = rerun()
        is_rerunning = False
        return output

    with ExitStack() as hooks:
        streams = hooks.enter_context(capturing(layers, _norms, inputs=True))
        for layer, every in zip(layers[:-1], neurons_by_layer(model), strict=False):  # the last feeds no attention
            for neurons in every:
                hook = partial(see, layer, neurons)
                hooks.enter_context(neurons.writer.register_forward_hook(hook, with_kwargs=True))
        last_states(model, inputs)
    return found


def with_earlier_culprits(model: Any, inputs: Tensors, silenced: Tensors) -> Tensors:
    """Return the `silenced` neurons, and those of earlier layers that are most to blame for any sink that is left.

    In RoBERTa, hundreds of ordinary neurons each add a little to a sink that a few have begun some layers before.
    """
    every, silenced = [neurons for each in neurons_by_layer(model) for neurons in each], dict(silenced)

    def size_and_sinks(rows: Tensor) -> tuple[Tensor, Tensor]:
        sizes = _written(model, {name: tensor[rows] for name, tensor in inputs.items()}, silenced)
        return (sizes - _TRACED_DOWN_TO).relu().sum(), sizes.amax(0) > _TRACED_DOWN_TO

    for done in range(_ROUNDS):
        by_row = _written(model, inputs, silenced).amax((0, 2)).cpu()
        if by_row.max() <= (_TRACED_DOWN_TO if done else _OF_DECODERS.massive):
            break
        rows = by_row.topk(min(_ROWS_TRACED, len(by_row))).indices
        blame = [parts.sum(0) for parts in _parts(every, partial(size_and_sinks, rows), _OF_ENCODERS)]
        worst = torch.cat(blame).topk(_NEURONS_A_ROUND).values.tolist()
        for neurons, each in zip(every, blame, strict=True):
            name, culprits = f"{neurons.name}.silenced", (each >= max(worst[-1], worst[0] / 4, 1e-9)).nonzero()[:, 0]
            if len(culprits):
                silenced[name] = torch.cat([silenced.get(name, culprits), culprits]).unique()
    return silenced


def _written(model: Any, inputs: Tensors, silenced: Tensors) -> Tensor:
    """Return what each MLP writes on each token, over the usual norm of a token: [MLPs, B, T]."""
    layers = zip(layers_of(model), neurons_by_layer(model), strict=True)
    writers = {neurons.writer: layer.module for layer, every in layers for neurons in every}
    with (
        silencing(model, silenced),
        capturing(set(writers.values()), _norms, inputs=True) as streams,
        capturing(writers, _norms) as outputs,
    ):
        last_states(model, inputs)
    return torch.stack([x[0].cpu() / _usual_norm(streams[writers[each]][0], x[0]) for each, x in outputs.items()])


@contextmanager
def silencing(model: Any, silenced: Tensors) -> Iterator[None]:
    """Silence neurons for the block, as a refit with these changes would under the ghost."""
    with ExitStack() as hooks:
        for neurons in (each for layer in neurons_by_layer(model) for each in layer):
            if (chosen := silenced.get(f"{neurons.name}.silenced")) is not None:
                hooks.enter_context(watching([neurons.module], partial(_silenced, chosen), inputs=True))
        yield


def _silenced(neurons: Tensor, module: nn.Module, values: Tensor) -> Tensor:
    return values.index_fill(-1, neurons.to(values.device), 0)


def _norms(states: Tensor) -> Tensor:
    return states.float().norm(dim=-1)


def _usual_norm(stream: Tensor, written: Tensor) -> float:
    is_an_experts_few = written.numel() != stream.numel()  # which may all be sinks
    return max(stream.median().item(), 0 if is_an_experts_few else written.median().item())


@torch.enable_grad()
def _parts(every: list[Neurons], run: Callable[[], tuple[Tensor, Tensor | None]], limits: _Limits) -> list[Tensor]:
    """Return each neuron's part in a size, by token. It is zero unless the neuron is nearly silent but on sinks.

    `run` gives the size, and the sinks unless they are the tokens that it depends on. A neuron's part is its value
    times the size's gradient, which serves in an expert too.
    """
    calls: dict[nn.Module, list[Tensor]] = {neurons.module: [] for neurons in every}

    def keep(module: nn.Module, values: Tensor) -> Tensor:
        calls[module].append(values if values.requires_grad else values.detach().requires_grad_())
        return calls[module][-1]

    with watching(calls, keep, inputs=True):
        size, sinks = run()
    found = iter(
        torch.autograd.grad(size, [values for each in calls.values() for values in each], materialize_grads=True)
    )
    parts = []
    for each in calls.values():
        gradients = torch.cat([next(found).flatten(0, -2) for _ in each]).float()
        values = torch.cat([values.detach().flatten(0, -2) for values in each]).float()
        on_sinks = gradients.any(-1, keepdim=True) if sinks is None else sinks.reshape(-1, 1).to(values.device)
        elsewhere = (values * ~on_sinks).abs().kthvalue(math.ceil(limits.quiet_share * len(values)), 0).values
        parts.append(values * gradients * ((values * on_sinks).abs().amax(0) > _SELECTIVE * elsewhere))
    return parts
