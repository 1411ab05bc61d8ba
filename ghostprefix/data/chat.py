"""Render messages with a model's chat template, and find out what it made of them."""

import copy
import json
import re
from bisect import bisect
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate, groupby, zip_longest
from os.path import commonprefix
from typing import Any

from ..errors import InputError, blaming
from ..options import Json
from .messages import LEARNED, Messages

_STAND_IN = "\ue000"  # a private character, which no text shares a start or an end with
_SEPARATOR = "\ue001"
_STRUCTURAL = ("role", "content", "tool_calls", LEARNED)
_ASKING = ("user", "tool")
_REASONING = ("reasoning", "reasoning_content", "thinking")
CUT_BY_TEMPLATE = "messages of which the chat template drops a part, such as reasoning"


def render_chat(tokenizer: Any, messages: Messages, place: str = "", **options: Any) -> str:
    """Return messages as the chat template writes them. An error names `place`, where they came from."""
    prefix = f"{place}: " if place else ""
    if not tokenizer.chat_template:
        raise InputError(
            f"{prefix}this is a chat, and the model has no chat template. Use a chat model, such as its "
            "Instruct version, or put a chat_template.jinja in the model's folder."
        )
    with blaming(f"{prefix}the model's chat template refuses this"):  # a template is a program, and may raise anything
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)


class Rendered:
    """A chat as its template writes it.

    Templates differ without end, so what one does with a message is found by changing the message. One rendering
    serves for a change in each turn, so the work does not grow with the square of the chat's length.
    """

    def __init__(self, tokenizer: Any, messages: Messages, tools: Any, place: str) -> None:
        self.tokenizer, self.tools, self.place = tokenizer, tools, place
        self.messages = messages
        try:
            self.text = self.render(messages)
        except InputError:  # some templates join a call's arguments to other text
            self.messages = _with_calls(messages, arguments=partial(json.dumps, ensure_ascii=False))
            if self.messages == messages:
                raise
            self.text = self.render(self.messages)

    def render(self, messages: Messages, **options: Any) -> str:
        return render_chat(self.tokenizer, messages, self.place, **{"tools": self.tools} | options)

    @cached_property
    def _questions(self) -> list[int]:
        """The user's messages, before which a long chat can be cut. There are none if cuts would change its text."""
        asked = [i for i, each in enumerate(self.messages) if each["role"] in _ASKING and each["content"].strip()]
        turns = self._turns(asked, {})
        return asked if len(turns) == len(asked) + 1 and "".join(turns) == self.text else []

    def _turns(self, questions: list[int], changed: dict[int, Json]) -> list[str]:
        """Render the chat with some messages changed, and cut it before the first word of each of `questions`."""
        messages = [changed.get(index, message) for index, message in enumerate(self.messages)]
        for index in questions:
            marked = re.sub(r"(?=\S)", _SEPARATOR, messages[index]["content"], count=1)
            messages[index] = messages[index] | {"content": marked}
        return self.render(messages).split(_SEPARATOR) if questions else [self.render(messages)]

    def audit(self, notes: Counter[str], unused: Counter[str]) -> None:
        """Refuse a chat whose answers would lose their meaning, and count what else the template drops."""
        if self.tools and self.render(self.messages, tools=None) == self.text:
            raise self._cannot_show("the tools")
        calls = sum(len(message.get("tool_calls", ())) for message in self.messages)
        if calls and self.render(_with_calls(self.messages, name=lambda _: _STAND_IN)).count(_STAND_IN) < calls:
            raise self._cannot_show("tool calls")
        turns = [_letters(turn) for turn in self._turns(self._questions, {})]
        for index, message in enumerate(self.messages):
            role, turn = message["role"], bisect(self._questions, index)
            near = turns[max(turn - 1, 0) : turn + 1] if role in (*_ASKING, "assistant") else turns
            hidden = [name for name, value in message.items() if name not in _STRUCTURAL and not _shows(near, value)]
            is_whole = _shows(near, message["content"])
            # A short text may occur elsewhere by chance, so what counts is whether the text depends on it.
            is_settled = role == "assistant" or (role in _ASKING and self._questions) or (role == "user" and is_whole)
            changed = {index: message | {"content": _STAND_IN}}
            if not is_settled and message["content"].strip() and self._turns([], changed) == [self.text]:
                if role in _ASKING:
                    raise self._cannot_show(f"the {role}'s message")
                is_whole = False
            unused.update(f"{name} (in messages)" for name in hidden)
            notes[CUT_BY_TEMPLATE] += not is_whole or any(name in _REASONING for name in hidden)

    def spans_of(self, answers: list[int]) -> list[tuple[int, int]]:
        """Return where each answer's own text is, without its header and end token, unless the template drops it."""
        turns, spans = self._turns(self._questions, {}), []
        offsets, turn_of = [0, *accumulate(map(len, turns))], partial(bisect, self._questions)
        opening = self._generation_prompt(self.messages[: answers[0]] or self.messages[: answers[-1]])
        for together in zip_longest(*(list(in_a_turn) for _, in_a_turn in groupby(answers, turn_of))):
            changed = {index: {"role": "assistant", "content": _STAND_IN} for index in together if index is not None}
            others = self._turns(self._questions, changed)
            for turn in map(turn_of, changed):
                text, other = turns[turn], others[turn]
                if text != other:
                    start = len(commonprefix([text, other]))
                    end = len(text) - len(commonprefix([text[start:][::-1], other[start:][::-1]]))
                    # The model has to write all that follows the generation prompt, such as an empty <think>.
                    if opening and opening in text[:start]:
                        start = text.rindex(opening, 0, start) + len(opening)
                    spans.append((offsets[turn] + start, offsets[turn] + end))
        return sorted(spans)

    def _generation_prompt(self, messages: Messages) -> str:
        """Return what the template adds to ask for an answer."""
        both = [self.render(messages, add_generation_prompt=asks) for asks in (True, False)] if messages else [""]
        return both[0][len(commonprefix(both)) :]

    def _cannot_show(self, what: str) -> InputError:
        return InputError(
            f"{self.place}: the model's chat template cannot show {what}, so the answers would be learned wrongly. Use "
            "a model whose template can, or put such a chat_template.jinja in this one's folder."
        )


def _letters(text: str) -> str:
    """Return a text's letters and digits alone, because templates trim and re-space what they show."""
    return re.sub(r"\W+", "", text)


def _shows(turns: list[str], value: Any) -> bool:
    """Return whether one of these turns, which are letters alone, has a message's field in it."""
    spellings = (value, json.dumps(value), json.dumps(value, ensure_ascii=False)) if isinstance(value, str) else ()
    return any(letters in turn for letters in map(_letters, spellings) for turn in turns)


def _with_calls(messages: Messages, **changes: Callable[[Any], Any]) -> Messages:
    """Return a copy of a chat in which these fields of each tool call's function are changed."""
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"] |= {name: change(call["function"][name]) for name, change in changes.items()}
    return messages
