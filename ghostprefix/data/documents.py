"""Turn a row into a document, by the names of its columns."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from .files import MAX_RECORD, too_long

Messages = list[dict[str, Any]]
# A row is read by the first of these that it fills.
_LAYOUTS = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("text",),
)
_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_NAMES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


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


@dataclass
class Exchange:
    """The model learns the completion alone."""

    place: str
    columns: str
    prompt: str | Messages
    completion: str | Messages
    is_instruction: bool = False  # goes through the chat template, if there is one


Document = Text | Chat | Exchange


def _key(name: str) -> str:
    return name.strip().strip('"\ufeff').casefold()


def layouts_in(names: Iterable[str], text_column: str | None) -> list[tuple[str, ...]]:
    keys = {_key(name) for name in names}
    candidates = _LAYOUTS if text_column is None else [(_key(text_column),)]
    return [layout for layout in candidates if keys.issuperset(layout)]


def documents_in(place: str, row: Any, text_column: str | None) -> Iterator[Document | None]:
    """None stands for an empty row. A row is a string, a dict, or a list of (column, value) pairs."""
    if isinstance(row, str):
        row = {text_column or "text": row}
    if row is None or row == {}:
        yield None
        return
    fields = _fields(place, row)
    if layouts := layouts_in(fields, text_column):
        layout = next((layout for layout in layouts if not _is_empty(fields[layout[-1]])), None)
        yield None if layout is None else _document(place, fields, layout, is_text=text_column is not None)
        return
    # {"data": [rows]}, or an instruction with a list of instances.
    nested = [key for key, v in fields.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(nested) != 1:
        wanted = "known columns" if text_column is None else f"column {text_column!r}"
        raise InputError(
            f"{place}: found no {wanted} among {list(fields)[:20]}. Rows need text, messages, conversations, "
            "prompt and completion, or instruction and output. --text-column names another column."
        )
    for inner in fields.pop(nested[0]):
        yield from documents_in(place, {**fields, **_fields(place, inner)}, text_column)


def _fields(place: str, row: Any) -> dict[str, Any]:
    if not isinstance(row, dict) and not (isinstance(row, list) and row and isinstance(row[0], tuple)):
        raise InputError(f"{place}: a row must be an object or a string, not {str(row)[:40]!r}.")
    fields: dict[str, Any] = {}
    for name, value in row.items() if isinstance(row, dict) else row:
        if _key(name) and fields.setdefault(_key(name), value) is not value and fields[_key(name)] != value:
            raise InputError(f"{place}: two columns are named {_key(name)!r}. Rename one.")
    return fields


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _document(place: str, fields: dict[str, Any], layout: tuple[str, ...], *, is_text: bool) -> Document:
    def text(name: str) -> str:
        return _text(place, name, "" if fields.get(name) is None else fields[name])

    columns = " and ".join(layout)
    if is_text or layout == ("text",):
        return Text(place, columns, [text(layout[0])])
    system = [{"role": "system", "content": text("system")}] if fields.get("system") else []
    if len(layout) == 1:
        return Chat(place, columns, system + _messages(place, columns, fields[columns]))
    if layout[0] == "instruction":
        request = "\n\n".join(filter(str.strip, map(text, ("instruction", "input", "context"))))
        prompt = [*system, {"role": "user", "content": request}]
        return Exchange(place, columns, prompt, [{"role": "assistant", "content": text(layout[1])}], True)
    if isinstance(fields["prompt"], list):
        prompt, completion = (_messages(place, name, fields[name]) for name in layout)
        return Exchange(place, columns, prompt, completion)
    return Exchange(place, columns, text("prompt"), text("completion"))


def _text(place: str, column: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: {column!r} must be text, not {str(value)[:40]!r}.")
    if len(value) > MAX_RECORD:
        raise too_long(place)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: {column!r} holds half of a UTF-16 surrogate pair.") from None
    return value


def _messages(place: str, column: str, value: Any) -> Messages:
    malformed = f"{place}: {column!r} must be a list of messages, each with role and content, or from and value."
    if isinstance(value, str):  # in a table's cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(malformed) from None
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise InputError(malformed)
    messages = []
    for turn in (_fields(place, turn) for turn in value):
        role, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
        if not isinstance(role, str) or (content is None and not turn.get("tool_calls")):
            raise InputError(malformed)
        if isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content):
            content = "".join(_text(place, "text", part.get("text")) for part in content)
        extras = {name: extra for name, extra in turn.items() if extra is not None}
        role = _ROLE_NAMES.get(_key(role), _key(role))
        if role not in _ROLES:  # many chat templates would skip the message without a word
            raise InputError(f"{place}: the role {role!r} is not one of {', '.join(_ROLES)}.")
        content = _text(place, "content", "" if content is None else content)
        messages.append({**extras, "role": role, "content": content})
    return messages
