"""Turn a row into a document, by the names of its columns. A column is honoured, refused, or named as not used."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from .fields import fields_of, is_empty, key_of, switch_of, text_of
from .messages import Messages, history_in, messages_in, tools_in
from .options import DataOptions

# A row is read by the first of these that it fills.
_FIRST_LAYOUTS = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("text",),
)
_LAYOUTS = (("chosen",), *_FIRST_LAYOUTS, ("question", "answer"))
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
    tools: list[dict[str, Any]] | None = None


@dataclass
class Exchange:
    """A prompt and its completion, of which the model learns the completion alone."""

    place: str
    columns: str
    prompt: str | Messages
    completion: str | Messages
    is_instruction: bool = False  # goes through the chat template, if there is one
    tools: list[dict[str, Any]] | None = None


Document = Text | Chat | Exchange


class Rows:
    """Turns rows into documents. `notes` counts what it leaves out, and `unused` the columns that it passes over."""

    def __init__(self, options: DataOptions, notes: Counter[str], unused: Counter[str]) -> None:
        self.options, self.notes, self.unused = options, notes, unused
        usual = _FIRST_LAYOUTS if options.as_format_1 else _LAYOUTS
        self.layouts = usual if options.text_column is None else [(key_of(options.text_column),)]
        self.known = _KNOWN | set(self.layouts[0])

    def layouts_in(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        keys = {key_of(name) for name in names}
        return [layout for layout in self.layouts if keys.issuperset(layout)]

    def documents(self, place: str, row: Any) -> Iterator[Document]:
        """Yield the documents in a row, which is a string, a dict, or a list of (column, value) pairs."""
        if isinstance(row, str):
            row = {self.options.text_column or "text": row}
        fields = {} if row is None else fields_of(place, row)
        layouts = self.layouts_in(fields)
        if fields and not layouts:
            yield from self._nested(place, fields)
        elif (layout := next((each for each in layouts if not is_empty(fields[each[-1]])), None)) is None:
            self.notes["empty rows skipped"] += 1
        else:
            reading = _Row(place, fields, self.options)
            document = reading.document(layout)
            self.unused.update(name for name, value in reading.left.items() if not is_empty(value))
            self.notes.update(reading.notes)
            yield from [document] if document else ()

    def _nested(self, place: str, fields: dict[str, Any]) -> Iterator[Document]:
        """Yield the documents in a row that holds a list of rows, such as {"data": [...]}."""
        nested = [key for key, v in fields.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(nested) != 1:
            wanted = "known columns" if self.options.text_column is None else f"column {self.options.text_column!r}"
            raise InputError(
                f"{place}: found no {wanted} among {list(fields)[:20]}. Rows need text, messages, conversations, "
                "prompt and completion, instruction and output, or question and answer. --text-column names another."
            )
        columns, rows = list(fields), fields.pop(nested[0])
        shared = {name: value for name, value in fields.items() if name in self.known}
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


class _Row:
    """Reads one row's fields as a document. `left` holds the fields that nothing has asked for yet."""

    def __init__(self, place: str, fields: dict[str, Any], options: DataOptions) -> None:
        self.place, self.left, self.options = place, dict(fields), options
        self.notes: list[str] = []

    def document(self, layout: tuple[str, ...]) -> Document | None:
        columns = " and ".join(layout)
        if self.options.text_column is not None or layout == ("text",):
            return Text(self.place, columns, [self._text(layout[0])])
        if self._is_marked_bad():
            self.notes.append("rows marked as bad skipped")
            self.left.clear()
            return None
        for name in (name for name in _MEDIA if self._newer(name) is not None):
            raise InputError(f"{self.place}: this row has {name!r}, and its answer cannot be learned from text alone.")
        if layout == ("chosen",):
            return self._preferred()
        if len(layout) == 1:
            return Chat(self.place, columns, self._earlier() + self._messages(columns), self._tools())
        exchange = self._exchange(columns, *layout)
        # An empty `prompt` is a way to ask for a text on its own.
        if layout[0] != "prompt" and exchange.prompt[-1] == _NO_QUESTION and not self.options.as_format_1:
            self.notes.append("answers without a question skipped")
            return None
        return exchange

    def _exchange(self, columns: str, question: str, answer: str) -> Exchange:
        tools = self._tools()
        is_chat = isinstance(self.left[question], list) or question in ("messages", "conversations")
        earlier = [] if question == "prompt" and self.options.as_format_1 else self._earlier()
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
        self.notes.append("preference pairs of which only 'chosen' is learned (DPO learns from both)")
        if not isinstance(self.left["chosen"], str):
            chosen = messages_in(self.place, "chosen", self._listed(self.left["chosen"]))
            if any(message["role"] == "user" for message in chosen):  # the whole conversation
                del self.left["chosen"]
                return Exchange(self.place, "chosen", self._earlier() + chosen[:-1], chosen[-1:], tools=self._tools())
        asked = ("conversations", "messages", "prompt", "instruction", "question")
        if (question := next((name for name in asked if not is_empty(self.left.get(name))), None)) is None:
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
        if label in ("0", "0.0", "-1") and not self.options.as_format_1:
            raise InputError(
                f"{self.place}: 'label' is {label}, which may mark a bad answer, or be a class. Write true and false "
                "for good and bad answers, or rename the column."
            )
        names = ["kto_tag", "weight", "loss_weight", *["label"] * (label in ("true", "false", "1"))]
        marks = [switch_of(self.place, name, value) for name in names if (value := self._newer(name)) is not None]
        return not all(marks)

    def _earlier(self) -> Messages:
        name = "system" if self.left.get("system") or self.options.as_format_1 else "system_prompt"
        system = [{"role": "system", "content": self._text(name)}] if self.left.get(name) else []
        history = self._newer("history")
        return system + ([] if history is None else history_in(self.place, history))

    def _tools(self) -> list[dict[str, Any]] | None:
        found = ((name, self._newer(name)) for name in ("tools", "functions"))
        tools = [tool for name, value in found if value is not None for tool in tools_in(self.place, name, value)]
        return tools or None

    def _messages(self, name: str) -> Messages:
        return messages_in(self.place, name, self._listed(self.left.pop(name)), as_written=self.options.as_format_1)

    def _text(self, name: str) -> str:
        value = self.left.pop(name, None)
        return text_of(self.place, name, "" if value is None else value)

    def _newer(self, name: str) -> Any:
        """Take a column that runs of format 1 ignored. Returns None if it is empty, or in such a run."""
        value = None if self.options.as_format_1 else self.left.pop(name, None)
        return None if is_empty(value) else value

    @staticmethod
    def _listed(value: Any) -> Any:
        return [value] if isinstance(value, dict) else value
