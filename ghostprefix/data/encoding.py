"""Turn a document into token ids. A token that is read but not learned is stored as `~id`."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from ..ghost import without_ghosts
from .chat import render_chat
from .documents import Chat, Exchange, Messages, Text

_ANCHOR = "a"


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.anchor = self._ids(_ANCHOR)
        with_special = without_ghosts(tokenizer, tokenizer(_ANCHOR)["input_ids"])
        self.start = with_special[: with_special.index(self.anchor[0])]  # BOS, if the tokenizer adds one
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def text(self, document: Text) -> Iterator[list[int]]:
        """The document's ids, a piece at a time, with one BOS and one EOS."""
        ids: list[int] = []
        for index, piece in enumerate(document.pieces):
            ids = self._continuation(piece) if index else self._started(self._ids(piece))
            yield ids
        if ids[-1:] != self.end:
            yield self.end

    def dialogue(self, document: Chat | Exchange) -> list[int]:
        if isinstance(document, Chat):
            return self._chat(document.place, document.messages)
        prompt, completion = document.prompt, document.completion
        if isinstance(prompt, str) or isinstance(completion, str):
            prompt_ids, ids = self._plain_exchange(str(prompt), str(completion))
        elif document.is_instruction and not self.tokenizer.chat_template:
            request = "".join(f"{message['content']}\n\n" for message in prompt)
            prompt_ids, ids = self._plain_exchange(request, completion[0]["content"])
        else:
            prompt_ids = self._chat(document.place, prompt, add_generation_prompt=True)
            ids = self._chat(document.place, prompt + completion)
        # The prompt's last token may merge with the completion's first.
        shared = next((i for i, (a, b) in enumerate(zip_longest(prompt_ids, ids)) if a != b), len(ids))
        return [~token for token in ids[:shared]] + ids[shared:]

    def _plain_exchange(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        ids = self._started(self._ids(prompt + completion))
        return self._started(self._ids(prompt)), ids if ids[-1:] == self.end else ids + self.end

    def _chat(self, place: str, messages: Messages, **options: Any) -> list[int]:
        return self._ids(render_chat(self.tokenizer, messages, place, **options))

    def _ids(self, text: str) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return without_ghosts(self.tokenizer, ids)

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def _continuation(self, text: str) -> list[int]:
        """SentencePiece would treat the piece as the start of a text, and put a space in front."""
        ids = self._ids(_ANCHOR + text)
        return ids[len(self.anchor) :] if ids[: len(self.anchor)] == self.anchor else self._ids(text)
