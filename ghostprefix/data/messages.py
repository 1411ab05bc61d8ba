"""Check the values in a row, and bring its messages and tools into the one form that chat templates take."""

import json
import re
from typing import Any

from ..errors import InputError, blaming, require_text
from ..options import Json
from .files import MAX_RECORD, too_long

Messages = list[Json]
LEARNED = "learned by ghostprefix"  # False on a message that the data marks as not to be learned
_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALL = "function_call"
_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "tool_call": _CALL,
}
# The marks of OpenAI, ms-swift, Axolotl, torchtune and others, and the value of each that means "learn this".
_SWITCHES = dict.fromkeys("weight loss loss_mask loss_weight loss_scale train training trainable".split(), True)
_SWITCHES["masked"] = False
_LIKE_A_SWITCH = re.compile("loss|weight|mask|train|learn|ignore|skip")


def key_of(name: str) -> str:
    return name.strip().strip('"\ufeff').casefold()


def fields_of(place: str, row: Any) -> Json:
    """Return a row's values by lower-case column name. A row is a dict, or a list of (column, value) pairs."""
    if not isinstance(row, dict) and not (isinstance(row, list) and row and isinstance(row[0], tuple)):
        raise InputError(f"{place}: a row must be an object or a string, not {str(row)[:40]!r}.")
    fields: Json = {}
    for name, value in row.items() if isinstance(row, dict) else row:
        key = key_of(name)
        if key and fields.setdefault(key, value) is not value and fields[key] != value:
            raise InputError(f"{place}: two columns are named {key!r}. Rename one.")
    return fields


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value) or (isinstance(value, str) and not value.strip())


def text_of(place: str, column: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: {column!r} must be text, not {str(value)[:40]!r}.")
    if len(value) > MAX_RECORD:
        raise too_long(place)
    require_text(value, f"{place}: {column!r}")
    return value


def structure_of(value: Any, error: str) -> Any:
    """Parse a value if it is a JSON string, which is how a table's cell holds a list or an object."""
    with blaming(error.removesuffix(".")):
        return json.loads(value) if isinstance(value, str) else value


def switch_of(place: str, column: str, value: Any) -> bool:
    """Read a flag or a weight that says whether to learn something."""
    word = str(value).strip().casefold()
    if word not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise InputError(f"{place}: {column!r} is {word[:20]}, and only 0 and 1, or true and false, can be honoured.")
    return word in ("true", "1", "1.0")


def messages_in(place: str, column: str, value: Any) -> Messages:
    """Return a column's messages with standard roles and plain text content."""
    malformed = f"{place}: {column!r} must be a list of messages, each with role and content, or from and value."
    turns = [value] if isinstance(value, dict) else structure_of(value, malformed)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(malformed)
    messages = []
    for turn in ({name: v for name, v in fields_of(place, turn).items() if v is not None} for turn in turns):
        role, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
        if not isinstance(role, str) or (content is None and not (turn.get("tool_calls") or turn.get(_CALL))):
            raise InputError(malformed)
        role = key_of(role).replace("-", "_")
        role = _ROLE_NAMES.get(role, role)
        if role == _CALL:
            role, content, turn["tool_calls"] = "assistant", None, content
        if role not in _ROLES:  # many chat templates would skip the message without a word
            raise InputError(f"{place}: the role {role!r} is not one of {', '.join(_ROLES)}.")
        messages.append(_interpreted(place, {**turn, "role": role, "content": _content(place, content)}))
    return messages


def history_in(place: str, value: Any) -> Messages:
    """Return the messages of a `history` column, which holds messages or pairs of a question and its answer."""
    malformed = f"{place}: 'history' must be a list of [question, answer] pairs, or of messages."
    turns = structure_of(value, malformed)
    if isinstance(turns, list) and all(isinstance(pair, list) for pair in turns):
        if any(len(pair) != 2 for pair in turns):
            raise InputError(malformed)
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]
    return messages_in(place, "history", turns)


def tools_in(place: str, column: str, value: Any) -> list[Json]:
    return [_as_function(tool) for tool in _named_objects(place, column, value)]


def _content(place: str, content: Any) -> str:
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return text_of(place, "content", "" if content is None else content)
    if other := next((part for part in content if part.get("type") != "text"), None):
        raise InputError(f"{place}: a message has a part of type {other.get('type')!r}, and only text can be learned.")
    keys = ("text", "value", "content")
    names = [next((key for key in keys if part.get(key) is not None), "text") for part in content]
    return "".join(text_of(place, name, part.get(name)) for name, part in zip(names, content, strict=True))


def _interpreted(place: str, message: Json) -> Json:
    for name in _SWITCHES.keys() & message.keys():
        if switch_of(place, name, message.pop(name)) != _SWITCHES[name]:
            message[LEARNED] = False
    for name in message.keys() - {LEARNED}:
        if _LIKE_A_SWITCH.search(name) and not isinstance(message[name], str) and not is_empty(message[name]):
            raise InputError(
                f"{place}: a message's {name!r} may say whether to learn it. Rename it to 'weight', with 1 for the "
                "turns to learn and 0 for the others, or remove it."
            )
    for name in ("tool_calls", _CALL):
        written = message.pop(name, None)
        if not is_empty(written) and (calls := _named_objects(place, name, written)):
            message["tool_calls"] = [_with_parsed_arguments(place, _as_function(call)) for call in calls]
    return message


def _named_objects(place: str, column: str, value: Any) -> list[Json]:
    malformed = f"{place}: {column!r} must hold JSON objects that each name a function."
    found = structure_of(value, malformed)
    objects = [structure_of(item, malformed) for item in (found if isinstance(found, list) else [found])]
    inner = (item.get("function", item) if isinstance(item, dict) else None for item in objects)
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in inner):
        raise InputError(malformed)
    return objects


def _as_function(item: Json) -> Json:
    if "function" in item:
        return item
    outer: Json = {name: item[name] for name in ("id", "type") if name in item}
    return {"type": "function", **outer, "function": {name: v for name, v in item.items() if name not in outer}}


def _with_parsed_arguments(place: str, call: Json) -> Json:
    """Parse a tool call's arguments. OpenAI writes them as a string, which a template would escape once more."""
    function = call["function"]
    written = function.get("arguments", function.get("parameters")) or {}
    arguments = structure_of(written, f"{place}: the arguments of the call to {function['name']!r} are not valid JSON.")
    return call | {"function": function | {"arguments": arguments}}
