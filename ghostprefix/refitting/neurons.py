"""Find the few MLP neurons that turn a token into a sink. They fire on a first or special token alone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ghost import Refit, layers_of
from ..models.activations import capturing, watching
from ..wrapping.api import disabled, trying
from .anatomy import Part, output_maps

_SELECTIVE = 4  # times more on a possible sink than on any ordinary token
_NOTABLE, _MASSIVE = 0.5, 10  # what a neuron writes there, over the usual norm of a token
_MOST = 32  # neurons of one layer


class SinkNeurons:
    """Learns from the stock model how each neuron fires on ordinary tokens, and finds those that stand out from that.

    Args:
        model: A wrapped transformers model.
        rows: Token ids, of shape [rows, tokens].
        is_special: Which of them are special tokens.
    """

    def __init__(self, model: Any, rows: Tensor, is_special: Tensor) -> None:
        self.model = model
        self.ordinary_peaks: dict[str, Tensor] = {}
        self.usual_norms: dict[str, float] = {}
        may_be_sink = is_special.clone()
        may_be_sink[:, 0] = True
        is_ordinary, found = ~may_be_sink, {}
        self.ordinary_tokens = rows[is_ordinary].unique()[:, None]
        self.special_rows = rows[is_special.any(1)], is_special[is_special.any(1)]

        def learn(part: Part, activations: Tensor, stream: Tensor) -> None:
            written = part.product(activations).norm(dim=-1).view(rows.shape).to(rows.device)
            self.usual_norms[part.name] = usual = max(x.median().item() for x in (stream.norm(dim=-1), written))
            is_ordinary[written > _MASSIVE * usual] = False  # a later token can be a sink too, such as a repeated one
            self.ordinary_peaks[part.name] = _peaks(activations, is_ordinary)
            found[part.name] = self._selective(part, _peaks(activations, may_be_sink))

        with disabled(model):
            self._run(rows, learn)
        # Which first tokens wake the strongest neurons after a refit is a matter of degree, so those always go.
        strongest = sorted(found, key=lambda name: found[name][1].max().item())[-1:]
        massive = {name: found[name][0][found[name][1] > _MASSIVE] for name in strongest}
        self.massive = {f"{name}.silenced": neurons for name, neurons in massive.items() if len(neurons)}

    def with_first_tokens_calmed(self, refit: Refit) -> Refit:
        """Add the neurons that an ordinary token still wakes under `refit` when it comes first."""
        return self._calmed(refit, self.ordinary_tokens, self.ordinary_tokens >= 0)

    def with_special_tokens_calmed(self, refit: Refit) -> Refit:
        """Add the neurons that a special token still wakes under `refit`."""
        return self._calmed(refit, *self.special_rows)

    def _calmed(self, refit: Refit, ids: Tensor, may_be_sink: Tensor) -> Refit:
        refit = Refit(dict(refit.changes))

        def silence(part: Part, activations: Tensor, stream: Tensor) -> Tensor | None:
            """Silence each neuron as soon as it is found, so that those which only echo it are spared."""
            neurons, writes = self._selective(part, _peaks(activations, may_be_sink))
            if not len(neurons := neurons[writes > _NOTABLE]):
                return None
            name = f"{part.name}.silenced"
            refit.changes[name] = torch.cat([refit.changes.get(name, neurons), neurons]).unique()
            return activations.index_fill(-1, neurons, 0)

        if len(ids):
            with trying(self.model, refit):
                self._run(ids, silence)
        return refit

    def _selective(self, part: Part, peaks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the neurons whose peaks are far above their ordinary ones, and the size of what each writes."""
        is_selective = peaks > _SELECTIVE * self.ordinary_peaks[part.name]
        sizes, neurons = (peaks * is_selective).topk(min(_MOST, len(peaks)))
        each_alone = peaks.new_zeros(len(neurons), len(peaks)).scatter(1, neurons[:, None], sizes[:, None])
        return neurons, part.product(each_alone).norm(dim=1) / self.usual_norms[part.name]

    def _run(self, ids: Tensor, see: Callable[[Part, Tensor, Tensor], Tensor | None]) -> None:
        """Call `see` with each MLP's neurons and its layer's input. What it returns replaces the neurons."""
        layers = [layer.module for layer in layers_of(self.model)]

        def on_input(part: Part, layer: Any, module: Any, activations: Tensor) -> Tensor | None:
            return see(part, activations, streams[layer][0].float())

        with ExitStack() as hooks:
            streams = hooks.enter_context(capturing(layers, inputs=True))
            for layer, parts in zip(layers[:-1], output_maps(self.model), strict=False):  # the last feeds no attention
                for part in parts:
                    hooks.enter_context(watching([part.module], partial(on_input, part, layer), inputs=True))
            self.model.base_model(input_ids=ids, use_cache=False)


def _peaks(activations: Tensor, among: Tensor) -> Tensor:
    """Return each neuron's largest magnitude on the tokens where `among` is true."""
    return (activations.abs().reshape(among.numel(), -1) * among.to(activations.device).view(-1, 1)).amax(0)
