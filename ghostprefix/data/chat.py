"""Render messages with a model's chat template, and find out what it made of them."""

import json
import re
from collections import Counter
from os.path import commonprefix
from typing import Any

from ..errors import InputError, first_line
from .messages import LEARNED, Messages

_STAND_IN = "\ue000"  # a private character, which no text shares a start or an end with
_STRUCTURAL = ("role", "content", "tool_calls", LEARNED)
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
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"{prefix}the model's chat template refuses this: {first_line(error)}") from error


class Rendered:
    """A chat as its template writes it.

    Templates differ without end, so what one does with a message is found by changing the message.
    """

    def __init__(self, tokenizer: Any, messages: Messages, tools: Any, place: str) -> None:
        self.tokenizer, self.tools, self.place = tokenizer, tools, place
        self.messages = messages
        try:
            self.text = self.render(messages)
        except InputError:  # some templates join a call's arguments to other text
            self.messages = [_with_arguments_as_text(message) for message in messages]
            if self.messages == messages:
                raise
            self.text = self.render(self.messages)

    def render(self, messages: Messages, **options: Any) -> str:
        return render_chat(self.tokenizer, messages, self.place, **{"tools": self.tools} | options)

    def audit(self, notes: Counter[str], unused: Counter[str]) -> None:
        """Refuse a chat whose answers would lose their meaning, and count what else the template drops."""
        if self.tools and self.render(self.messages, tools=None) == self.text:
            raise self._cannot_show("the tools")
        letters = _letters(self.text)

        def shows(value: Any) -> bool:
            if not isinstance(value, str):
                return False
            spellings = value, json.dumps(value), json.dumps(value, ensure_ascii=False)
            return any(_letters(spelling) in letters for spelling in spellings)

        for index, message in enumerate(self.messages):
            calls = [
                call | {"function": call["function"] | {"name": _STAND_IN}} for call in message.get("tool_calls", ())
            ]
            if calls and self._with(index, message | {"tool_calls": calls}).count(_STAND_IN) < len(calls):
                raise self._cannot_show("tool calls")
            is_whole = shows(message["content"])
            # A short text may occur elsewhere by chance.
            may_be_lost = message["content"].strip() and (not is_whole or message["role"] not in ("user", "assistant"))
            if may_be_lost and self._with(index, message | {"content": _STAND_IN}) == self.text:
                if message["role"] in ("user", "tool"):
                    raise self._cannot_show(f"the {message['role']}'s message")
                is_whole = False
            hidden = [name for name, value in message.items() if name not in _STRUCTURAL and not shows(value)]
            unused.update(f"{name} (in messages)" for name in hidden)
            notes[CUT_BY_TEMPLATE] += not is_whole or any(name in _REASONING for name in hidden)

    def span_of(self, index: int) -> tuple[int, int]:
        """Return where a message's own text is, without the template's header and end token.

        It is empty if the template drops it.
        """
        message = self.messages[index]
        other = self._with(index, {"role": message["role"], "content": _STAND_IN})
        start = len(commonprefix([self.text, other]))
        end = max(start, len(self.text) - len(commonprefix([self.text[start:][::-1], other[start:][::-1]])))
        if message["role"] == "assistant" and index and start < len(self.text):
            # The model has to write all that follows the generation prompt, such as an empty <think>.
            prompt = self.render(self.messages[:index], add_generation_prompt=True)
            if self.text.startswith(prompt) and prompt != self.render(self.messages[:index]):
                start = min(start, len(prompt))
        return start, end

    def _with(self, index: int, message: dict[str, Any]) -> str:
        return self.render([*self.messages[:index], message, *self.messages[index + 1 :]])

    def _cannot_show(self, what: str) -> InputError:
        return InputError(
            f"{self.place}: the model's chat template cannot show {what}, so the answers would be learned wrongly. Use "
            "a model whose template can, or put such a chat_template.jinja in this one's folder."
        )


def _letters(text: str) -> str:
    """Return a text's letters and digits alone, because templates trim and re-space what they show."""
    return re.sub(r"\W+", "", text)


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    def changed(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": changed(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
