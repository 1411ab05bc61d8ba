"""Choose a refit's token and reach: those that keep a model's predictions nearest to the stock model's."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.chat import render_chat
from ..data.corpus import Corpus
from ..data.encoding import Encoder
from ..errors import InputError
from ..ghost import by_attention, context_of, ghost_count, layers_of
from ..models.evaluation import largest_activations
from ..output.progress import progress
from ..saved.refits import Refit, trying
from ..saved.wrapping import disabled
from .anatomy import find_attentions
from .closed_form import Sink
from .neurons import massive_neurons, remaining_neurons
from .reach import choose_reaches, span_of

TOKENS = 192  # of text to choose on
_WORDS = ("\n", " the", ".")
_OPENING = 16  # tokens, in which a sink forms
_QUESTION = "Why does bread go stale, and what can I do about it?"
_ANSWER = """Bread goes stale because its starch slowly forms crystals and lets go of water. Here are two tips:

1. Keep it at room temperature, in a paper bag or a bread box.
2. Freeze what you won't eat within a few days."""
_CHAT = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]


@dataclass
class Choice:
    refit: Refit
    token: int
    reaches: list[int]
    divergence: float = 0.0  # from the stock model's predictions
    largest_activation: float = 0.0


def choose(model: Any, tokenizer: Any, corpus: Corpus) -> Choice:
    """Return the best refit of a wrapped transformers model, judged on the start of `corpus` and on one chat."""
    search = _Search(model, Encoder(tokenizer), corpus)
    with progress("refitting", len(search.tokens), "tokens") as advance:
        reaches = choose_reaches(model, Sink(model, search.attentions, search.tokens[0]), search.longest)
        trials = []
        for token in search.tokens:
            trials.append(search.trial(token, reaches))
            advance()
    return _best(trials)


def _best(trials: list[Choice]) -> Choice:
    """Return the nearest to stock of those that leave no sink behind, which would be nearer still."""
    least = min(trial.largest_activation for trial in trials)
    return min(trials, key=lambda trial: (not trial.largest_activation <= 2 * least, trial.divergence))


class _Search:
    def __init__(self, model: Any, encoder: Encoder, corpus: Corpus) -> None:
        self.model, counts = model, by_attention(layers_of(model), ghost_count(model))
        every = find_attentions(model, span_of(model.config.get_text_config()))
        self.attentions = [each for each in every if counts[each.module]]
        texts, chat = _first_rows(corpus), _chat(encoder)[: context_of(model.config)]
        self.longest = max(texts, key=len)
        self.openings = torch.tensor(_openings(encoder, texts, chat), device=model.device)
        self.batches = [self.openings, *([self.openings.new_tensor([chat])] if chat else [])]
        with disabled(model):
            self.expected = [self._log_probabilities(ids) for ids in self.batches]
        # A model whose texts or chats all start alike has learned to make that token its sink.
        words = [encoder.tokenizer(word, add_special_tokens=False)["input_ids"][-1] for word in _WORDS]
        self.tokens = [*dict.fromkeys([*encoder.start[:1], *chat[:1], *words])]
        special = [*encoder.tokenizer.all_special_ids, *encoder.tokenizer.added_tokens_decoder]
        self.may_be_sink = torch.isin(self.openings, self.openings.new_tensor(special))
        self.may_be_sink[:, 0] = True
        self.massive = massive_neurons(model, self.openings, self.may_be_sink)

    def trial(self, token: int, reaches: list[int]) -> Choice:
        refit = Sink(self.model, self.attentions, token).refit(reaches)
        refit.silenced = dict(self.massive)
        with trying(self.model, refit):
            remaining = remaining_neurons(self.model, self.openings, self.may_be_sink)
        for name, neurons in remaining.items():
            refit.silenced[name] = torch.cat([self.massive.get(name, neurons), neurons]).unique()
        with trying(self.model, refit), largest_activations(self.model) as peaks:
            by_token = [self._divergence(ids, stock) for ids, stock in zip(self.batches, self.expected, strict=True)]
        return Choice(refit, token, reaches, torch.cat(by_token).mean().item(), max(peaks))

    def _log_probabilities(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, use_cache=False).logits.flatten(0, 1).float().log_softmax(-1)

    def _divergence(self, ids: Tensor, stock: Tensor) -> Tensor:
        return F.kl_div(self._log_probabilities(ids), stock, reduction="none", log_target=True).sum(-1)


def _first_rows(corpus: Corpus) -> list[list[int]]:
    rows: list[list[int]] = []
    while len(rows) < len(corpus) and (room := TOKENS - sum(map(len, rows))) > _OPENING:
        rows.append(corpus[len(rows)]["input_ids"][:room].tolist())
    return rows


def _chat(encoder: Encoder) -> list[int]:
    """Return the ids of a short chat, or none if the tokenizer has no template that takes it."""
    with suppress(InputError):
        return encoder.started(render_chat(encoder.tokenizer, _CHAT))
    return []


def _openings(encoder: Encoder, texts: list[list[int]], chat: list[int]) -> list[list[int]]:
    """Return short rows of one length, which hold each kind of token that may become a sink.

    Without a BOS, that is any token which happens to come first, so the texts are cut into many rows.
    """
    words = [token for text in texts for token in text[len(encoder.start) :]]
    pieces = [words[start : start + _OPENING] for start in range(0, max(len(words) - _OPENING, 1), _OPENING)]
    first, last = pieces[0], pieces[-1]
    special = [encoder.end + first, encoder.start + last[: _OPENING // 2] + encoder.end + encoder.start + first, chat]
    rows = [*(encoder.start + piece for piece in pieces), *filter(None, special)]
    return [row[: min(_OPENING, *map(len, rows))] for row in rows]
