"""Turn a document into token ids. A token that is read but not learned is stored as `~id`."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

from ..errors import InputError
from ..saving.exports import without_ghosts
from .chat import Rendered
from .documents import Chat, Exchange, Text
from .files import pieces
from .messages import LEARNED, Messages

_ANCHOR = "a"
_LONGEST = 2**17  # characters to tokenize at once. A tokenizer takes some 250 bytes for each.


@dataclass
class Dialogue:
    ids: list[int]
    answers: Callable[[], list[range]]  # their places in `ids`, which cost more to find than most dialogues need


@dataclass
class Encoder:
    """Encodes documents. `notes` counts what it leaves out, and `unused` the fields that the chat template does."""

    tokenizer: Any
    notes: Counter[str] = field(default_factory=Counter)
    unused: Counter[str] = field(default_factory=Counter)
    assistant_only: bool = False

    def __post_init__(self) -> None:
        tokenizer = self.tokenizer
        self.anchor = tokenizer(_ANCHOR, add_special_tokens=False)["input_ids"][-1:]
        with_special = without_ghosts(tokenizer, tokenizer(_ANCHOR)["input_ids"])
        self.start = with_special[: with_special.index(self.anchor[0])]  # BOS, if the tokenizer adds one
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def text(self, document: Text) -> Iterator[list[int]]:
        """Yield a document's ids, a piece at a time, with one BOS and one EOS."""
        if self.assistant_only:
            self.notes["plain texts, which have no assistant, learned whole"] += 1
        ids: list[int] = []
        for index, piece in enumerate(document.pieces):
            ids = self.encoded(piece, continues=True)[0] if index else self.started(piece)
            yield ids
        if ids[-1:] != self.end:
            yield self.end

    def dialogue(self, document: Chat | Exchange) -> Dialogue:
        if isinstance(document, Chat):
            return self.chat(document, document.messages, None)
        prompt, completion = document.prompt, document.completion
        if isinstance(prompt, str) or isinstance(completion, str):
            return self._plain_exchange(str(prompt), str(completion))
        if document.is_instruction and not self.tokenizer.chat_template and len(completion) == 1:
            request = "".join(f"{message['content']}\n\n" for message in prompt)
            return self._plain_exchange(request, completion[0]["content"])
        return self.chat(document, prompt + completion, len(prompt))

    def started(self, text: str) -> list[int]:
        """Return a text's ids, behind one BOS if the tokenizer adds one."""
        ids = self.encoded(text)[0]
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def _plain_exchange(self, prompt: str, completion: str) -> Dialogue:
        ids = self.started(prompt + completion)
        return learning_after(self.started(prompt), ids if ids[-1:] == self.end else ids + self.end)

    def chat(self, document: Chat | Exchange, messages: Messages, asked: int | None) -> Dialogue:
        """Encode a chat, and mark the tokens that are not learned.

        `asked` is the number of messages in an exchange's prompt.
        """
        chat = Rendered(self.tokenizer, messages, document.tools, document.place)
        chat.audit(self.notes, self.unused)
        ids = self.started(chat.text)
        wanted = [i for i, message in enumerate(messages) if i >= (asked or 0) and message.get(LEARNED, True)]
        answers = [index for index in wanted if messages[index]["role"] == "assistant"]
        if not answers:
            self.notes["chats with no answer to learn skipped"] += 1
            return Dialogue([], list)
        if asked is None and len(wanted) == len(messages) and not self.assistant_only:
            return Dialogue(ids, lambda: self._places(chat, answers, ids))
        places = self._places(chat, answers, ids)
        learned = {index for place in places for index in place}
        return Dialogue([token if index in learned else ~token for index, token in enumerate(ids)], lambda: places)

    def _places(self, chat: Rendered, messages: list[int], ids: list[int]) -> list[range]:
        """Return the positions of each message's tokens, with the token that ends it."""
        if not self.tokenizer.is_fast:
            raise InputError("finding the answers in a chat needs a tokenizer that has a tokenizer.json form.")
        # A BOS that the template lacks has no place in the text.
        spans = ([(0, 0)] * len(ids) + self.encoded(chat.text, with_spans=True)[1])[-len(ids) :]
        places, last = [], 0
        for start, end in chat.spans_of(messages):
            first = next((i for i in range(last, len(ids)) if spans[i][1] > start or spans[i][0] >= start), len(ids))
            last = stop = next((i for i in range(first, len(ids)) if spans[i][0] >= end), len(ids))
            while stop < len(ids) and ids[stop] not in self._special and chat.text[slice(*spans[stop])].isspace():
                stop += 1
            is_ended = last > first and ids[last - 1] in self._special and spans[last - 1][1] > end
            has_end_token = stop < len(ids) and ids[stop] in self._special
            places.append(range(first, last if is_ended else stop + has_end_token))
        return places

    @cached_property
    def _special(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {token for token, entry in added if entry.content.strip()} | set(self.tokenizer.all_special_ids)

    def encoded(
        self, text: str, *, continues: bool = False, with_spans: bool = False
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Return a text's ids, without special tokens or an export's ghost, and if asked their places in it.

        A piece that `continues` a text is encoded after a word, or SentencePiece would put a space in front of it.
        """
        ids: list[int] = []
        spans: list[tuple[int, int]] = []
        offset, settings = 0, {"add_special_tokens": False, "verbose": False, "return_offsets_mapping": with_spans}
        for piece in pieces(io.StringIO(text).read, _LONGEST):
            for anchor in (_ANCHOR, "") if continues or offset else ("",):
                found = self.tokenizer(anchor + piece, **settings)
                new = without_ghosts(self.tokenizer, found["input_ids"])
                if not anchor or new[:1] == self.anchor:  # or else the anchor has merged with the first word
                    break
            new, shift = new[len(anchor) :], offset - len(anchor)
            ids += new
            spans += [(start + shift, end + shift) for start, end in found.get("offset_mapping", [])[-len(new) :]]
            offset += len(piece)
        return ids, spans


def learning_after(prompt: list[int], ids: list[int]) -> Dialogue:
    """Return a dialogue that learns only the ids after `prompt`.

    The prompt's last token may merge with the completion's first.
    """
    shared = next((i for i, (a, b) in enumerate(zip_longest(prompt, ids)) if a != b), len(ids))
    return Dialogue([~token for token in ids[:shared]] + ids[shared:], lambda: [range(shared, len(ids))])
