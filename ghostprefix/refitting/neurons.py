"""Find the few MLP neurons that turn a token into a sink. They fire on that token, and hardly on any other."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from ..ghost import layers_of
from ..models.activations import capturing, watching
from ..saved.wrapping import disabled
from .anatomy import Part, output_maps

_SELECTIVE = 10  # times more on a possible sink than on any other token
_NOTABLE, _MASSIVE = 0.5, 10  # what a neuron writes there, over the usual norm of a token
_MOST = 32  # neurons of one layer


def massive_neurons(model: Any, ids: Tensor, may_be_sink: Tensor) -> dict[str, Tensor]:
    """Return the neurons that write the stock model's largest activations, by linear map, if those are massive.

    Which first tokens wake them after a refit is a matter of degree, so they are always silenced.
    """
    with disabled(model):
        found = _sink_neurons(model, ids, may_be_sink, silences=False)
    name = max(found, key=lambda name: found[name][1].max().item(), default=None)
    neurons = None if name is None else found[name][0][found[name][1] > _MASSIVE]
    return {name: neurons} if name and neurons is not None and len(neurons) else {}


def remaining_neurons(model: Any, ids: Tensor, may_be_sink: Tensor) -> dict[str, Tensor]:
    """Return the neurons that still make a sink in a model that has the refit's biases, by linear map.

    Each is silenced as soon as it is found, so that those which only echo it are spared.
    """
    return {name: neurons for name, (neurons, _) in _sink_neurons(model, ids, may_be_sink, silences=True).items()}


def _sink_neurons(model: Any, ids: Tensor, may_be_sink: Tensor, *, silences: bool) -> dict[str, tuple[Tensor, Tensor]]:
    """Run the rows `ids`, and return each linear map's selective neurons with the sizes of what they write."""
    found: dict[str, tuple[Tensor, Tensor]] = {}
    layers = [layer.module for layer in layers_of(model)]

    def inspect(part: Part, layer: Any, module: Any, activations: Tensor) -> Tensor | None:
        sizes, is_marked = activations.abs().reshape(ids.numel(), -1), may_be_sink.flatten().to(activations.device)
        peaks, others = ((sizes * tokens[:, None]).amax(0) for tokens in (is_marked, ~is_marked))
        peaks, suspects = (peaks * (peaks > _SELECTIVE * others)).topk(min(_MOST, len(peaks)))
        each_alone = sizes.new_zeros(len(suspects), sizes.shape[1]).scatter(1, suspects[:, None], peaks[:, None])
        usual_norm = max(_median_norm(streams[layer][0]), _median_norm(part.product(activations)))
        writes = part.product(each_alone).norm(dim=1) / usual_norm
        if not (is_notable := writes > _NOTABLE).any():
            return None
        found[part.name] = suspects[is_notable], writes[is_notable]
        return activations.index_fill(-1, suspects[is_notable], 0) if silences else None

    with ExitStack() as hooks:
        streams = hooks.enter_context(capturing(layers, inputs=True))
        for layer, parts in zip(layers[:-1], output_maps(model), strict=False):  # the last MLP feeds no attention
            for part in parts:
                hooks.enter_context(watching([part.module], partial(inspect, part, layer), inputs=True))
        model.base_model(input_ids=ids, use_cache=False)
    return found


def _median_norm(states: Tensor) -> float:
    return states.float().norm(dim=-1).median().item()
