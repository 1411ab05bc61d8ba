"""Choose a refit's token and reach: those that keep a model's predictions nearest to the stock model's."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.chat import render_chat
from ..data.corpus import Corpus
from ..data.encoding import Encoder
from ..errors import InputError
from ..ghost import Refit, by_attention, context_of, ghost_count, layers_of
from ..models.evaluation import largest_activations
from ..output.progress import progress
from ..wrapping.api import disabled, trying
from .anatomy import find_attentions
from .closed_form import Sink
from .neurons import SinkNeurons
from .reach import choose_reaches, span_of

TOKENS = 192  # of text to choose on
_WORDS = ("\n", " the", ".")
_SMALL_LOSS = 1.5  # times the divergence
_OPENING = 16  # tokens, in which a sink forms
# Words and marks that often start a piece of text, whatever the data is like.
_COMMON = """In an old town, a man and his wife (who was a doctor) had to wait for it: "Is that all?" he said.
The road is not on this map; but we can go by train, or with them, as they do at night from 1 May.

    if x == 0 and y in [a, b]:
        return self.size - 2  # of the list
"""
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


def choose(model: Any, tokenizer: Any, corpus: Corpus, window: int | None = None) -> Choice:
    """Return the best refit of a wrapped transformers model, judged on the start of `corpus` and on a fixed text."""
    span = span_of(model.config.get_text_config(), window)
    search = _Search(model, Encoder(tokenizer), corpus, span)
    with progress("refitting", len(search.tokens), "tokens") as advance:
        sinks = [Sink(model, search.attentions, token) for token in search.tokens]
        reaches = choose_reaches(model, sinks[0], search.text, span)
        trials = []
        for sink in sinks:
            refit = Refit(sink.refit(reaches).changes | search.neurons.massive)
            trials.append(search.judged(Choice(refit, sink.token, reaches)))
            advance()
        best = search.best(trials)
        # A model may need its lesser neurons, so those are silenced only if that helps.
        calmed = search.judged(replace(best, refit=search.neurons.with_special_tokens_calmed(best.refit)))
        best = search.best([best, calmed])
        # The first tokens that do harm are rare, and may not be among the openings. So here a small loss is accepted.
        calmed = search.judged(replace(best, refit=search.neurons.with_first_tokens_calmed(best.refit)))
        return search.best([replace(best, divergence=_SMALL_LOSS * best.divergence), calmed])


def plain_sink_tokens(tokenizer: Any) -> list[int]:
    """Return the ordinary tokens that are worth trying as a sink, because they say next to nothing."""
    return [token for word in _WORDS for token in tokenizer(word, add_special_tokens=False)["input_ids"][-1:]]


class _Search:
    """The tokens to try, and the texts to judge them on."""

    def __init__(self, model: Any, encoder: Encoder, corpus: Corpus, span: int) -> None:
        self.model, counts = model, by_attention(layers_of(model), ghost_count(model))
        every = find_attentions(model, span)
        self.attentions = [each for each in every if counts[each.module]]
        special = [*encoder.tokenizer.all_special_ids, *encoder.tokenizer.added_tokens_decoder]
        self.text, chat = _plain_text(encoder, corpus, special), _chat(encoder)[: context_of(model.config)]
        openings = torch.tensor(_openings(encoder, self.text, chat), device=model.device)
        self.batches = [openings, *([openings.new_tensor([chat])] if chat else [])]
        with disabled(model), largest_activations(model) as self.stock_peaks:
            self.expected = [self._log_probabilities(ids) for ids in self.batches]
        self.neurons = SinkNeurons(model, openings, torch.isin(openings, openings.new_tensor(special)))
        # A model whose texts or chats all start alike has learned to make that token its sink.
        self.tokens = [*dict.fromkeys([*encoder.start[:1], *plain_sink_tokens(encoder.tokenizer), *chat[:1]])]

    def judged(self, trial: Choice) -> Choice:
        with trying(self.model, trial.refit), largest_activations(self.model) as peaks:
            each = [self._divergence(ids, stock) for ids, stock in zip(self.batches, self.expected, strict=True)]
        # In a product the chat counts as much as the openings, whose divergence is many times as large.
        return replace(trial, divergence=math.prod(each), largest_activation=max(peaks))

    def best(self, trials: list[Choice]) -> Choice:
        """Return the nearest to stock of those that leave no massive activation, which would be nearer still."""
        limit = max(2 * min(trial.largest_activation for trial in trials), max(self.stock_peaks) / 10)
        return min(trials, key=lambda trial: (not trial.largest_activation <= limit, trial.divergence))

    def _log_probabilities(self, ids: Tensor) -> Tensor:
        """Leave out the first predictions, which differ under any refit, and would drown the harm that lasts."""
        logits = self.model(input_ids=ids, use_cache=False).logits[:, ids.shape[1] // 4 :]
        return logits.flatten(0, 1).float().log_softmax(-1)

    def _divergence(self, ids: Tensor, stock: Tensor) -> float:
        return F.kl_div(self._log_probabilities(ids), stock, reduction="batchmean", log_target=True).item()


def _plain_text(encoder: Encoder, corpus: Corpus, special: list[int]) -> list[int]:
    """Return `TOKENS` ids or fewer, with no special one: common words, and then the start of `corpus`."""
    common = encoder.tokenizer(_COMMON, add_special_tokens=False)["input_ids"][: TOKENS // 2]
    own = (token for index in range(len(corpus)) for token in corpus[index]["input_ids"].tolist())
    return [*islice(chain(common, (token for token in own if token not in special)), TOKENS)]


def _chat(encoder: Encoder) -> list[int]:
    """Return the ids of a short chat, or none if the tokenizer has no template that takes it."""
    with suppress(InputError):
        return encoder.started(render_chat(encoder.tokenizer, _CHAT))
    return []


def _openings(encoder: Encoder, text: list[int], chat: list[int]) -> list[list[int]]:
    """Return short rows of one length, which hold each kind of token that may become a sink.

    Without a BOS, that is any token which happens to come first, so the text is cut into many rows.
    """
    pieces = [text[start : start + _OPENING] for start in range(0, len(text) - _OPENING, _OPENING)]
    first, last = pieces[0], pieces[-1]
    special = [encoder.end + first, encoder.start + last[: _OPENING // 2] + encoder.end + encoder.start + first, chat]
    rows = [*(encoder.start + piece for piece in pieces), *filter(None, special)]
    return [row[: min(_OPENING, *map(len, rows))] for row in rows]
