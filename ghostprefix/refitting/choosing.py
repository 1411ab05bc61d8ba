"""Make a refit: start from the closed form, fit its biases, and silence the neurons that still make a sink."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ghost import BOS, Refit, by_attention, ghost_count, layers_of
from ..output.progress import progress
from ..reference.swap import implementation
from ..wrapping.api import disabled, trying
from .anatomy import find_attentions
from .closed_form import closed_form
from .fitting import fit
from .neurons import sink_neurons
from .texts import Texts, last_token

_MARK = "~"
_OPENINGS, _OPENING = 10, 24  # rows, and their tokens, to find sinks on
_PROBES, _PROBE = 96, 3  # more of them, because without a BOS any token may come first


@dataclass
class Choice:
    refit: Refit
    token: int
    reaches: list[int]


def choose(model: Any, tokenizer: Any, window: int | None = None) -> Choice:
    """Return the refit of a wrapped transformers model, whose tokens look back `window` tokens at most."""
    texts, counts = Texts(tokenizer), by_attention(layers_of(model), ghost_count(model))
    attentions = [each for each in find_attentions(model, window) if counts[each.module]]
    span = max(attention.span for attention in attentions)
    openings = texts.openings(_OPENINGS, min(_OPENING, span)).to(model.device)
    with (
        progress("refitting", len(attentions), "layers") as advance,
        implementation(model, attn="eager", experts="eager"),
    ):
        with disabled(model):
            found = sink_neurons(model, openings, silences=False)
        # Which first tokens wake the strongest neurons after a refit is a matter of degree, so those always go.
        strongest = {name: found[name][0] for name in sorted(found, key=lambda name: found[name][1])[-1:]}

        # The ghost takes a BOS's job. Without one it stands for a mark that says little, and starts few texts.
        token = texts.start[0] if texts.start else last_token(tokenizer, _MARK)
        refit = Refit(closed_form(model, attentions, token) | strongest)
        if texts.start:
            refit = _with_plain_bos(model, refit, texts, openings)
        refit = fit(model, attentions, refit, texts, token, advance)
        for rows in (openings, texts.beginnings(_PROBES, _PROBE)[:, :span]):
            with trying(model, refit):
                found = sink_neurons(model, rows, silences=True)
            for name, (neurons, _) in found.items():
                refit.changes[name] = torch.cat([refit.changes.get(name, neurons), neurons]).unique()
    return Choice(Refit(refit.changes), token, [attention.span for attention in attentions])


def _with_plain_bos(model: Any, refit: Refit, texts: Texts, openings: Tensor) -> Refit:
    """Return the refit with the plain word that the BOS is best read as.

    A BOS may also mark a chat's turns or a text's end, so it stays as it is if that is nearer to the stock model.
    """

    def last_states() -> Tensor:
        # Without the first tokens, which differ under any refit, and would drown the harm that lasts.
        return model.base_model(input_ids=openings, use_cache=False)[0][:, openings.shape[1] // 4 :].float()

    def distance(candidate: Refit) -> float:
        with trying(model, candidate):
            return (last_states() - expected).norm(dim=-1).mean().nan_to_num(torch.inf).item()

    with disabled(model):
        expected = last_states()
    readings = [torch.tensor([texts.start[0], last_token(texts.tokenizer, word)]) for word in ("\n", _MARK)]
    return min([*(Refit(refit.changes | {BOS: reading}) for reading in readings), refit], key=distance)
