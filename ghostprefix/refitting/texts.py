"""The rows of tokens that a refit is made on. They come from text.txt, which mixes many kinds of writing."""

import math
from contextlib import suppress
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.chat import render_chat
from ..data.encoding import Encoder
from ..data.masking import MASKED_SHARE
from ..errors import InputError
from ..internals import Tensors

_ROWS, _LONGEST = 26, 64  # for an encoder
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
        self.text = _text()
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


def encoder_inputs(tokenizer: Any, context: int | None) -> Tensors:
    """Return a padded batch for an encoder: texts of many lengths, some in pairs and some partly masked."""
    words, rows = _text().split(), []
    for index, length in enumerate(torch.logspace(math.log10(5), math.log10(_LONGEST), _ROWS).int().tolist()):
        start = index * 7 % _ROWS * (len(words) - _LONGEST) // _ROWS  # so that long rows come from all over the text
        text = words[start : start + length]
        parts = [text[: length // 3], text[length // 3 :]] if index % 4 == 2 else [text]
        rows.append(
            tokenizer(*map(" ".join, parts), truncation=True, max_length=min(_LONGEST, (context or _LONGEST) - 2))
        )
    batch = {name: pad_sequence([torch.tensor(row[name]) for row in rows], True) for name in rows[0]}
    is_real = pad_sequence([torch.ones(len(row["input_ids"]), dtype=torch.long) for row in rows], True)
    ids = batch["input_ids"].masked_fill(is_real == 0, tokenizer.pad_token_id or 0)
    if tokenizer.mask_token_id is not None:
        is_hidden = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)) < MASKED_SHARE
        is_hidden[::2] = False
        ids[is_hidden & ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids)) & (is_real == 1)] = (
            tokenizer.mask_token_id
        )
    return batch | {"input_ids": ids, "attention_mask": is_real}


def _text() -> str:
    return files(__package__).joinpath("text.txt").read_text("utf-8")


def last_token(tokenizer: Any, word: str) -> int:
    """Return a word's id, without the space that SentencePiece puts before it. A word that has none gets 0."""
    return [0, *tokenizer(word, add_special_tokens=False)["input_ids"]][-1]
