"""Public functions take loose keywords. Inside, those travel as a few objects."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from .errors import InputError

Picked = TypeVar("Picked", bound="Options")


@dataclass(frozen=True)
class Options:
    @classmethod
    def among(cls: type[Picked], arguments: Mapping[str, Any]) -> Picked:
        """Pick this class's fields from a public function's `locals()`."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})


def require_whole(minimum: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, int) and value >= minimum):
            raise InputError(f"--{name.replace('_', '-')} must be a whole number, {minimum} or more, not {value!r}.")


def require_finite(name: str, value: float | None, *, may_be_zero: bool) -> None:
    if value is not None and not (0 < value < math.inf or (may_be_zero and value == 0)):
        raise InputError(f"--{name} must be {'0 or more' if may_be_zero else 'a positive number'}, not {value}.")
