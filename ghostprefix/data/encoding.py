"""Turn a document into token ids. A token that is read but not learned is stored as `~id`."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

from ..errors import InputError
from ..wrapping.token_export import without_ghosts
from .chat import Rendered, render_chat
from .documents import Chat, Exchange, Text
from .messages import LEARNED
from .options import DataOptions

_ANCHOR = "a"


@dataclass
class Dialogue:
    ids: list[int]
    answers: Callable[[], list[range]]  # their places in `ids`, which cost more to find than most dialogues need


class Encoder:
    def __init__(self, tokenizer: Any, options: DataOptions | None = None) -> None:
        self.tokenizer, self.options = tokenizer, options or DataOptions()
        self.notes: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()
        self.anchor = self._ids(_ANCHOR)
        with_special = without_ghosts(tokenizer, tokenizer(_ANCHOR)["input_ids"])
        self.start = with_special[: with_special.index(self.anchor[0])]  # BOS, if the tokenizer adds one
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def text(self, document: Text) -> Iterator[list[int]]:
        """Yield a document's ids, a piece at a time, with one BOS and one EOS."""
        if self.options.assistant_only:
            self.notes["plain texts, which have no assistant, learned whole"] += 1
        ids: list[int] = []
        for index, piece in enumerate(document.pieces):
            ids = self._continuation(piece) if index else self.started(piece)
            yield ids
        if ids[-1:] != self.end:
            yield self.end

    def dialogue(self, document: Chat | Exchange) -> Dialogue:
        if isinstance(document, Chat):
            return self._chat(document, document.messages, None)
        prompt, completion = document.prompt, document.completion
        if isinstance(prompt, str) or isinstance(completion, str):
            return self._plain_exchange(str(prompt), str(completion))
        if document.is_instruction and not self.tokenizer.chat_template and len(completion) == 1:
            request = "".join(f"{message['content']}\n\n" for message in prompt)
            return self._plain_exchange(request, completion[0]["content"])
        return self._chat(document, prompt + completion, len(prompt))

    def started(self, text: str) -> list[int]:
        ids = self._ids(text)
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def _plain_exchange(self, prompt: str, completion: str) -> Dialogue:
        ids = self.started(prompt + completion)
        return _after(self.started(prompt), ids if ids[-1:] == self.end else ids + self.end)

    def _chat(self, document: Chat | Exchange, messages: list[dict[str, Any]], asked: int | None) -> Dialogue:
        """Encode a chat, and mark the tokens that are not learned.

        `asked` is the number of messages in an exchange's prompt.
        """
        if self.options.as_format_1:
            ids = self._ids(render_chat(self.tokenizer, messages, document.place))
            prompt = asked and render_chat(self.tokenizer, messages[:asked], document.place, add_generation_prompt=True)
            return _after(self._ids(prompt) if prompt else [], ids)
        chat = Rendered(self.tokenizer, messages, document.tools, document.place)
        chat.audit(self.notes, self.unused)
        ids = self.started(chat.text)
        wanted = [i for i, message in enumerate(messages) if i >= (asked or 0) and message.get(LEARNED, True)]
        answers = [index for index in wanted if messages[index]["role"] == "assistant"]
        if not answers:
            self.notes["chats with no answer to learn skipped"] += 1
            return Dialogue([], list)
        if asked is None and len(wanted) == len(messages) and not self.options.assistant_only:
            return Dialogue(ids, lambda: self._places(chat, answers, ids))
        places = self._places(chat, answers, ids)
        learned = {index for place in places for index in place}
        return Dialogue([token if index in learned else ~token for index, token in enumerate(ids)], lambda: places)

    def _places(self, chat: Rendered, messages: list[int], ids: list[int]) -> list[range]:
        """Return the positions of each message's tokens, with the token that ends it."""
        if not self.tokenizer.is_fast:
            raise InputError("finding the answers in a chat needs a tokenizer that has a tokenizer.json form.")
        offsets = self.tokenizer(chat.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # An export's ghosts, and a BOS that the template lacks, are in one of the two alone, and at the front.
        spans = ([(0, 0)] * len(ids) + list(offsets["offset_mapping"]))[-len(ids) :]
        places = []
        for start, end in map(chat.span_of, messages):
            if start == len(chat.text):  # the template drops it, which has been counted
                continue
            first = next((i for i, (left, right) in enumerate(spans) if right > start or left >= start), len(ids))
            last = stop = next((index for index in range(first, len(ids)) if spans[index][0] >= end), len(ids))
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

    def _ids(self, text: str) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return without_ghosts(self.tokenizer, ids)

    def _continuation(self, text: str) -> list[int]:
        """Encode a piece from the middle of a text.

        SentencePiece would treat it as a start, and put a space in front.
        """
        ids = self._ids(_ANCHOR + text)
        return ids[len(self.anchor) :] if ids[: len(self.anchor)] == self.anchor else self._ids(text)


def _after(prompt: list[int], ids: list[int]) -> Dialogue:
    """Return a dialogue that learns only the ids after `prompt`.

    The prompt's last token may merge with the completion's first.
    """
    shared = next((i for i, (a, b) in enumerate(zip_longest(prompt, ids)) if a != b), len(ids))
    return Dialogue([~token for token in ids[:shared]] + ids[shared:], lambda: [range(shared, len(ids))])
