"""The rows of tokens that a refit is made on. They come from text.txt, which mixes many kinds of writing."""

from contextlib import suppress
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from ..data.chat import render_chat
from ..data.encoding import Encoder
from ..errors import InputError

_QUESTION = "Why does bread go stale, and what can I do about it?"
_ANSWER = """Bread goes stale because its starch slowly forms crystals and lets go of water. Here are two tips:

1. Keep it at room temperature, in a paper bag or a bread box.
2. Freeze what you won't eat within a few days."""
_CHAT = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]


class Texts:
    """Cuts rows from the text. Each starts with the tokenizer's BOS, if it adds one."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.encoder = tokenizer, Encoder(tokenizer)
        self.start, self.end = self.encoder.start, self.encoder.end
        self.text = files(__package__).joinpath("text.txt").read_text("utf-8")
        self.plain = self.encoder.started(self.text)[len(self.start) :]
        self.chat: list[int] = []
        with suppress(InputError):  # there may be no template that takes it
            self.chat = self.encoder.started(render_chat(tokenizer, _CHAT))

    def rows(self, count: int, length: int) -> Tensor:
        """Return rows from all over the text. The last one starts with a chat, if there is one."""
        offsets = torch.linspace(0, len(self.plain) - length, count).long().tolist()
        rows = [self.start + self.plain[offset : offset + length] for offset in offsets]
        rows[-1] = self.chat + rows[-1]
        return torch.tensor([row[:length] for row in rows])

    def beginnings(self, count: int, length: int) -> Tensor:
        """Return the first `length` tokens of texts. Half start with a capital, as a prompt does, and half anywhere."""
        length += len(self.start)
        words = self.text.split()
        firsts = [*{word.capitalize(): index for index, word in enumerate(words[:-length]) if word.isalpha()}.items()]
        chosen = firsts[:: len(firsts) // (count // 2)][: count // 2]
        prompts = (" ".join([first, *words[index + 1 : index + length]]) for first, index in chosen)
        capitalised = torch.tensor([self.encoder.started(prompt)[:length] for prompt in prompts])
        return torch.cat([capitalised, self.rows(count - len(chosen), length)])

    def openings(self, count: int, length: int) -> Tensor:
        """Return `rows`, and more in which one text ends and another begins."""
        rows = self.rows(count, length).tolist()
        first, second = rows[:2]
        ends = [self.start + self.end + first[len(self.start) :], second[: length // 2] + self.end + first]
        return torch.tensor([row[:length] for row in (*rows, *ends)])


def last_token(tokenizer: Any, word: str) -> int:
    """Return a word's id, without the space that SentencePiece puts before it. A word that has none gets 0."""
    return [0, *tokenizer(word, add_special_tokens=False)["input_ids"]][-1]
