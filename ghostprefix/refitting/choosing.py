"""Make a refit: start from the closed form, fit its biases, and silence the neurons that still make a sink."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import disabled
from ..errors import UnsupportedModelError
from ..ghost import BOS, Refit, by_attention, find_backbones, ghost_count, layers_of
from ..internals import Tensors
from ..output.progress import progress
from ..running import largest_activations, last_states
from ..saving.installing import trying
from ..verification.reference.swap import implementation
from . import encoders
from .anatomy import find_attentions
from .closed_form import closed_form
from .decoders import fit
from .neurons import sink_neurons, with_earlier_culprits
from .texts import Texts, last_token

_MARK = "~"
_OPENINGS, _OPENING = 10, 24  # rows, and their tokens, to find sinks on
_PROBES, _PROBE = 96, 3  # more of them, because without a BOS any token may come first
_STILL_MASSIVE = 0.2  # of the stock model's largest activation
_HARMLESS, _HARMLESS_NEURON = 1.05, 1.02  # times the distance from the stock model, for a layer's neurons and for one


@dataclass
class Choice:
    refit: Refit
    token: int | None = None  # that the ghost stands for, in a decoder
    reaches: list[int] | None = None


def choose(model: Any, tokenizer: Any, window: int | None = None) -> Choice:
    """Return the refit of a wrapped transformers model, whose tokens look back `window` tokens at most."""
    texts, counts = Texts(tokenizer), by_attention(layers_of(model), ghost_count(model))
    attentions = [each for each in find_attentions(model, window) if counts[each.core]]
    span = max(attention.span for attention in attentions)
    openings = texts.openings(_OPENINGS, min(_OPENING, span)).to(model.device)
    with (
        progress("refitting", len(attentions), "layers") as advance,
        implementation(model, attn="eager", experts="eager"),
    ):
        with disabled(model):
            found = sink_neurons(model, {"input_ids": openings}, silences=False)
        # Which first tokens wake the strongest neurons after a refit is a matter of degree, so those always go.
        strongest = {name: found[name].neurons for name in sorted(found, key=lambda name: found[name].size)[-1:]}

        # The ghost takes a BOS's job. Without one it stands for a mark that says little, and starts few texts.
        token = texts.start[0] if texts.start else last_token(tokenizer, _MARK)
        refit = Refit(closed_form(model, attentions, token) | strongest)
        trial = _Trial(model, openings)
        if texts.start:
            # A BOS may also mark a chat's turns or a text's end, so it stays as it is if that is nearer to stock.
            words = [last_token(tokenizer, word) for word in ("\n", _MARK)]
            candidates = [refit.changed({BOS: torch.tensor([token, word])}) for word in words]
            refit = min([*candidates, refit], key=lambda candidate: trial.of(candidate).distance)
        refit = fit(model, attentions, refit, texts, token, advance)
        for rows in (openings, texts.beginnings(_PROBES, _PROBE)[:, :span]):
            with trying(model, refit):
                found = sink_neurons(model, {"input_ids": rows}, silences=True)
            for name, (neurons, *_) in found.items():
                quieter = refit.changed({name: torch.cat([refit.changes.get(name, neurons), neurons]).unique()})
                if trial.favours(quieter, over=refit):
                    refit = quieter
        refit = _sparing_useful_neurons(refit, trial)
    return Choice(refit, token, [attention.span for attention in attentions])


def choose_for_an_encoder(model: Any, inputs: Tensors) -> Choice:
    """Return the refit of a wrapped encoder, made on a batch of texts or images."""
    if len(find_backbones(model)) > 1:
        raise UnsupportedModelError("it has more than one encoder")
    counts = by_attention(layers_of(model), ghost_count(model))
    with implementation(model, attn="eager"):
        attentions = [each for each in find_attentions(model, images=inputs.get("pixel_values")) if counts[each.core]]
    with progress("looking for outliers"), disabled(model):
        found = sink_neurons(model, inputs, silences=True)
        if not found:
            raise UnsupportedModelError("it has no outliers that a few neurons make")
        silenced = with_earlier_culprits(model, inputs, {name: each.neurons for name, each in found.items()})
    is_sink = torch.stack([each.is_massive for each in found.values()]).any(0)
    with progress("refitting", len(attentions), "layers") as advance:
        return Choice(encoders.fit(model, attentions, silenced, inputs, is_sink, advance))


def _sparing_useful_neurons(refit: Refit, trial: "_Trial") -> Refit:
    """Wake each silenced neuron that also does other work, unless that would bring a sink back."""
    for name in [name for name in refit.changes if name.endswith("silenced")]:
        neurons = refit.changes[name]
        if not trial.is_harmless(refit, beside=refit.changed({name: neurons[:0]})):
            for neuron in neurons.repeat(2):  # two may cancel, so that waking one helps only once the other is awake
                spared = refit.changed({name: refit.changes[name][refit.changes[name] != neuron]})
                if not trial.favours(refit, over=spared, margin=_HARMLESS_NEURON):
                    refit = spared
    return Refit({name: values for name, values in refit.changes.items() if values.numel()})


class _Outcome(NamedTuple):
    distance: float  # of the last hidden states from the stock model's
    peak: float  # the largest activation, as a share of the stock model's


class _Trial:
    """Compares refits of a model with the stock model, on a few rows."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        self.model, self.ids = model, ids
        self.outcomes: dict[str, _Outcome] = {}
        with disabled(model):
            self.stock_states, self.stock_peak = self._run()

    def of(self, refit: Refit) -> _Outcome:
        if refit.digest not in self.outcomes:
            with trying(self.model, refit):
                states, peak = self._run()
            distance = (states - self.stock_states).norm(dim=-1).mean().nan_to_num(torch.inf).item()
            self.outcomes[refit.digest] = _Outcome(distance, peak / self.stock_peak)
        return self.outcomes[refit.digest]

    def is_harmless(self, refit: Refit, *, beside: Refit, margin: float = _HARMLESS) -> bool:
        return self.of(refit).distance <= margin * self.of(beside).distance

    def favours(self, quieter: Refit, *, over: Refit, margin: float = _HARMLESS) -> bool:
        """Say whether to silence more neurons: if that does no harm, or removes a sink of nearly the stock size."""
        before, after = self.of(over), self.of(quieter)
        removes_a_sink = before.peak > _STILL_MASSIVE and after.peak < before.peak / 2
        return removes_a_sink or self.is_harmless(quieter, beside=over, margin=margin)

    def _run(self) -> tuple[Tensor, float]:
        with largest_activations(self.model) as peaks:
            states = last_states(self.model, {"input_ids": self.ids})
        # Without the first tokens, which differ under any refit, and would drown the harm that lasts.
        return states[:, self.ids.shape[1] // 4 :].float(), max(peaks)
