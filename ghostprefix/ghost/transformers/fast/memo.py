"""Cache results across the layers of one forward pass. They last no longer, as a caller may change a mask in place."""

import threading
from typing import Any

import torch

from ....internals import Function


class _ThisThread(threading.local):
    results: dict[Any, Any] | None = None


_this_thread = _ThisThread()


def set_remembering(is_on: bool) -> None:
    """Turn the memo on or off, which the backbone does as its forward starts and ends."""
    if not torch.compiler.is_dynamo_compiling():
        _this_thread.results = {} if is_on else None


def once_a_forward(make: Function, given: Any, *settings: Any) -> Any:
    """Return `make(given, *settings)`, computed once for all layers that are given the same object."""
    results = None if torch.compiler.is_dynamo_compiling() else _this_thread.results
    if results is None:
        return make(given, *settings)
    key = make, id(given), settings
    if key not in results:
        results[key] = make(given, *settings), given  # while it lives, no other object gets its id
    return results[key][0]
