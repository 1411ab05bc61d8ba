"""Turn a row into a document, by the names of its columns. A column is honoured, refused, or named as not used."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..options import Json
from .messages import Messages, fields_of, history_in, is_empty, key_of, messages_in, switch_of, text_of, tools_in

# A row is read by the first of these that it fills.
_LAYOUTS = (
    ("chosen",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("text",),
    ("question", "answer"),
)
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_OPTIONAL = "system system_prompt input context history tools functions label kto_tag weight loss_weight".split()
_KNOWN = {*(column for layout in _LAYOUTS for column in layout), *_OPTIONAL, *_MEDIA}
_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')
_NO_QUESTION = {"role": "user", "content": ""}
_ENVELOPES = ("data", "rows", "records", "items", "examples", "train")


@dataclass
class Text:
    place: str
    columns: str
    pieces: Iterable[str]  # a long file is never in memory whole


@dataclass
class Chat:
    place: str
    columns: str
    messages: Messages
    tools: list[Json] | None = None


@dataclass
class Exchange:
    """A prompt and its completion, of which the model learns the completion alone."""

    place: str
    columns: str
    prompt: str | Messages
    completion: str | Messages
    is_instruction: bool = False  # goes through the chat template, if there is one
    tools: list[Json] | None = None


Document = Text | Chat | Exchange


class Rows:
    """Turns rows into documents. `notes` counts what it leaves out, and `unused` the columns that it passes over."""

    def __init__(self, text_column: str | None, notes: Counter[str], unused: Counter[str]) -> None:
        self.text_column, self.notes, self.unused = text_column, notes, unused
        self.layouts = _LAYOUTS if text_column is None else [(key_of(text_column),)]
        self.known = _KNOWN | set(self.layouts[0])

    def layouts_in(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        keys = {key_of(name) for name in names}
        return [layout for layout in self.layouts if keys.issuperset(layout)]

    def documents(self, place: str, row: Any) -> Iterator[Document]:
        """Yield the documents in a row, which is a string, a dict, or a list of (column, value) pairs."""
        if isinstance(row, str):
            row = {self.text_column or "text": row}
        fields = {} if row is None else fields_of(place, row)
        layouts = self.layouts_in(fields)
        if fields and not layouts:
            yield from self._nested(place, fields)
            return
        layout = next((each for each in layouts if not is_empty(fields[each[-1]])), None)
        if layout is None:
            self.notes["empty rows skipped"] += 1
            return
        if self.text_column is not None or layout == ("text",):
            yield Text(place, layout[0], [text_of(place, layout[0], fields.pop(layout[0]))])
        else:
            yield from _Row(place, fields, self.notes).dialogue(layout)
        self.unused.update(name for name, value in fields.items() if not is_empty(value))

    def _nested(self, place: str, fields: Json) -> Iterator[Document]:
        """Yield the documents in a row that holds a list of rows, such as {"data": [...]}."""
        nested = [key for key, v in fields.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
        columns, rows = list(fields), fields.pop(nested[0]) if len(nested) == 1 else []
        shared = {name: value for name, value in fields.items() if name in self.known}
        if not rows or not (nested[0] in _ENVELOPES or self.layouts_in([*shared, *rows[0]])):
            wanted = "known columns" if self.text_column is None else f"column {self.text_column!r}"
            raise InputError(
                f"{place}: found no {wanted} among {columns[:20]}. Rows need text, messages, conversations, "
                "prompt and completion, instruction and output, or question and answer. --text-column names another."
            )
        self.unused.update(name for name, value in fields.items() if name not in shared and not is_empty(value))
        has_prose = any(isinstance(value, str) and " " in value.strip() for value in fields.values())
        may_be_a_part = (shared or has_prose) and nested[0] not in _ENVELOPES
        for inner in (fields_of(place, row) for row in rows):
            if may_be_a_part and self.layouts_in(inner)[:1] == [("text",)] and self.layouts is _LAYOUTS:
                raise InputError(
                    f"{place}: {nested[0]!r} may be a list of texts, or a part of this row, whose columns are "
                    f"{columns[:20]}. Flatten the rows, or pass --text-column text to learn the list alone."
                )
            yield from self.documents(place, {**shared, **inner})


@dataclass
class _Row:
    """Reads one row's fields as a dialogue. Each field that it uses is removed from `left`."""

    place: str
    left: Json
    notes: Counter[str]

    def dialogue(self, layout: tuple[str, ...]) -> Iterator[Document]:
        """Yield the row's dialogue, unless it is to be skipped."""
        columns = " and ".join(layout)
        if self._is_marked_bad():
            self.notes["rows marked as bad skipped"] += 1
            self.left.clear()
            return
        for name in _MEDIA:
            if self._optional(name) is not None:
                raise InputError(f"{self.place}: this row has {name!r}, so it cannot be learned from text alone.")
        if layout == ("chosen",):
            yield self._preferred()
        elif len(layout) == 1:
            yield Chat(self.place, columns, self._earlier() + self._messages(columns), self._tools())
        else:
            exchange = self._exchange(columns, *layout)
            # An empty `prompt` is a way to ask for a text on its own.
            if layout[0] == "prompt" or exchange.prompt[-1] != _NO_QUESTION:
                yield exchange
            else:
                self.notes["answers without a question skipped"] += 1

    def _exchange(self, columns: str, question: str, answer: str) -> Exchange:
        tools = self._tools()
        is_chat = isinstance(self.left[question], list) or question in ("messages", "conversations")
        earlier = self._earlier()
        if question == "prompt" and not (is_chat or earlier or tools or isinstance(self.left[answer], list | dict)):
            return Exchange(self.place, columns, self._text(question), self._text(answer))
        if is_chat:
            prompt = self._messages(question)
        else:
            request = "\n\n".join(filter(str.strip, map(self._text, (question, "input", "context"))))
            prompt = [{"role": "user", "content": request}]
        # A list under another name holds alternatives or parts, and is refused as not being text.
        is_text = isinstance(self.left[answer], str) and not (is_chat and _JSON_MESSAGES.match(self.left[answer]))
        holds_messages = answer in ("completion", "chosen") and not is_text
        completion = (
            self._messages(answer) if holds_messages else [{"role": "assistant", "content": self._text(answer)}]
        )
        return Exchange(self.place, columns, earlier + prompt, completion, not is_chat and not tools, tools)

    def _preferred(self) -> Document:
        self.notes["preference pairs of which only 'chosen' is learned (DPO learns from both)"] += 1
        if not isinstance(self.left["chosen"], str):
            chosen = messages_in(self.place, "chosen", self.left["chosen"])
            if any(message["role"] == "user" for message in chosen):  # the whole conversation
                del self.left["chosen"]
                return Exchange(self.place, "chosen", self._earlier() + chosen[:-1], chosen[-1:], tools=self._tools())
        asked = ("conversations", "messages", "prompt", "instruction", "question")
        question = next((name for name in asked if not is_empty(self.left.get(name))), None)
        if question is None:
            raise InputError(
                f"{self.place}: 'chosen' has no question among {list(self.left)[:20]}. Train on the pairs with TRL's "
                "DPOTrainer, or learn it as plain text with --text-column chosen."
            )
        exchange = self._exchange(f"{question} and chosen", question, "chosen")
        if isinstance(exchange.prompt, list) and exchange.prompt[-1]["role"] == "assistant":
            raise InputError(f"{self.place}: both {question!r} and 'chosen' hold an answer. Remove one.")
        return exchange

    def _is_marked_bad(self) -> bool:
        label = str(self.left.get("label")).strip().casefold()
        if label in ("0", "0.0", "-1"):
            raise InputError(
                f"{self.place}: 'label' is {label}, which may mark a bad answer, or be a class. Write true and false "
                "for good and bad answers, or rename the column."
            )
        names = ["kto_tag", "weight", "loss_weight"] + (["label"] if label in ("true", "false", "1") else [])
        marks = {name: self._optional(name) for name in names}
        return not all([switch_of(self.place, name, mark) for name, mark in marks.items() if mark is not None])

    def _earlier(self) -> Messages:
        name = "system" if self.left.get("system") else "system_prompt"
        system = [{"role": "system", "content": self._text(name)}] if self.left.get(name) else []
        history = self._optional("history")
        return system + ([] if history is None else history_in(self.place, history))

    def _tools(self) -> list[Json] | None:
        found = ((name, self._optional(name)) for name in ("tools", "functions"))
        tools = [tool for name, value in found if value is not None for tool in tools_in(self.place, name, value)]
        return tools or None

    def _messages(self, name: str) -> Messages:
        return messages_in(self.place, name, self.left.pop(name))

    def _text(self, name: str) -> str:
        value = self.left.pop(name, None)
        return text_of(self.place, name, "" if value is None else value)

    def _optional(self, name: str) -> Any:
        """Take a column's value, or None if it is missing or empty."""
        value = self.left.pop(name, None)
        return None if is_empty(value) else value
