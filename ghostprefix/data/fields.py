"""The values in a row, checked."""

import json
from typing import Any

from ..errors import InputError
from .files import MAX_RECORD, too_long


def key_of(name: str) -> str:
    return name.strip().strip('"\ufeff').casefold()


def fields_of(place: str, row: Any) -> dict[str, Any]:
    """Return a row's values by lower-case column name. A row is a dict, or a list of (column, value) pairs."""
    if not isinstance(row, dict) and not (isinstance(row, list) and row and isinstance(row[0], tuple)):
        raise InputError(f"{place}: a row must be an object or a string, not {str(row)[:40]!r}.")
    fields: dict[str, Any] = {}
    for name, value in row.items() if isinstance(row, dict) else row:
        if (key := key_of(name)) and fields.setdefault(key, value) is not value and fields[key] != value:
            raise InputError(f"{place}: two columns are named {key!r}. Rename one.")
    return fields


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value) or (isinstance(value, str) and not value.strip())


def text_of(place: str, column: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: {column!r} must be text, not {str(value)[:40]!r}.")
    if len(value) > MAX_RECORD:
        raise too_long(place)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: {column!r} holds half of a UTF-16 surrogate pair.") from None
    return value


def structure_of(value: Any, error: str) -> Any:
    """Parse a value if it is a JSON string, which is how a table's cell holds a list or an object."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(error) from None


def switch_of(place: str, column: str, value: Any) -> bool:
    """Read a flag or a weight that says whether to learn something."""
    word = str(value).strip().casefold()
    if word not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise InputError(f"{place}: {column!r} is {word[:20]}, and only 0 and 1, or true and false, can be honoured.")
    return word in ("true", "1", "1.0")
