"""Turn a chat into token ids, a turn at a time, and forget what the model has no room for."""

import logging
from collections.abc import Mapping
from typing import Any

from ..data.chat import Rendered
from ..data.encoding import Encoder
from ..data.messages import Messages
from ..errors import InputError, require_text

log = logging.getLogger(__name__)


def checked(messages: Any) -> Messages:
    """Return a chat that the user gave, or raise unless it is one that can be answered."""
    is_list = isinstance(messages, list | tuple) and len(messages) > 0
    if not is_list or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise InputError("the prompt must be a text, or a list of messages that each have a `role` and a `content`.")
    for each in messages:
        if not each.get("tool_calls") and not isinstance(each.get("content"), str):
            raise InputError(f"the `content` of a message must be a text, not {each.get('content')!r:.80}.")
        require_text(each.get("content"), "a message")
    if messages[-1]["role"] in ("assistant", "system"):
        raise InputError(f"the chat ends with the {messages[-1]['role']}'s message, so there is nothing to answer.")
    return [dict(each) for each in messages]


class Chat:
    """A chat that fits into the model's context. Where it would not, its oldest turns are forgotten.

    `opening` is the system message, if there is one, and `limit` the most tokens that the model sees.
    """

    def __init__(self, tokenizer: Any, opening: Messages, limit: float) -> None:
        self.encoder, self.opening, self.limit = Encoder(tokenizer), opening, limit
        self.turns: Messages = []
        greeting = [{"role": "user", "content": "Hello"}]
        chat = Rendered(tokenizer, opening + greeting, None, "")  # which refuses now what the template cannot do
        if opening and chat.render(greeting) == chat.text and opening[0]["content"] not in chat.text:
            raise InputError("this model's chat template drops a system message.")

    def ask(self, messages: Messages, room: int) -> list[int]:
        """Add messages, and return the ids that the answer is to follow. It may be `room` tokens long."""
        while self.turns and len(self.ids_of(self.turns + messages)) + room > self.limit:
            log.info("The context is full, so the oldest question and its answer are forgotten.")
            del self.turns[:2]
        self.turns += messages
        return self.ids_of(self.turns)

    def record(self, answer: str, ids: list[int]) -> None:
        """Add the answer. `ids` are what `ask` returned, and the answer's own tokens."""
        self.turns.append({"role": "assistant", "content": answer})

    def text_of(self, turns: Messages, *, asks: bool = True) -> str:
        chat = Rendered(self.encoder.tokenizer, self.opening + turns, None, "")
        return chat.render(chat.messages, add_generation_prompt=asks)

    def ids_of(self, turns: Messages) -> list[int]:
        return self.encoder.started(self.text_of(turns))


class EndlessChat(Chat):
    """A chat under a window of `limit` tokens. Each turn only adds ids, so the cache stays good.

    The answers keep the tokens that the model chose, which their text may not encode to.
    """

    def __init__(self, tokenizer: Any, opening: Messages, limit: float) -> None:
        super().__init__(tokenizer, opening, limit)
        self.ids: list[int] = []
        self.opened_at = 0  # where the system message was last read
        if opening and (length := len(self.ids_of([{"role": "user", "content": "?"}]))) > limit:
            raise InputError(f"a chat with this system message has {length} tokens, which is over the window.")

    def ask(self, messages: Messages, room: int) -> list[int]:
        while len(self.turns) > 2 and len(self.ids_of(self.turns[2:-1])) > self.limit:
            del self.turns[:2]  # which the model no longer sees
        turns = self.turns + messages
        ids = self._going_on(self.text_of(turns))
        last = max((index for index, each in enumerate(turns) if each["role"] == "user"), default=0)
        if self.opening and last and len(ids) + room > self.opened_at + self.limit:
            # The system message would slide out. Not every template takes a later one, so the chat opens again.
            ids = self._going_on(self.text_of(turns[:last], asks=False))
            self.opened_at = len(ids)
            ids += self.ids_of(turns[last:])[len(self.encoder.start) :]
        self.turns = turns
        return ids

    def record(self, answer: str, ids: list[int]) -> None:
        super().record(answer, ids)
        self.ids = ids

    def _going_on(self, text: str) -> list[int]:
        """Return the ids so far and those of what `text` adds, or start anew if the template has rewritten a turn."""
        known = self.text_of(self.turns[:-1]) + self.turns[-1]["content"] if self.turns else None
        if known is not None and text.startswith(known):
            return self.ids + self.encoder.encoded(text[len(known) :], continues=True)[0]
        self.opened_at = 0
        return self.encoder.started(text)
