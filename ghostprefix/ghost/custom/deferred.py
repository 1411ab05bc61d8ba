"""Keep the ghost in what a wrapped method returns to be run later: a generator, a coroutine or a closure."""

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import Any

from ...internals import Function


def is_deferred(output: Any) -> bool:
    is_closure = inspect.isfunction(output) and "<locals>" in output.__qualname__
    return is_closure or isinstance(output, types.GeneratorType | types.CoroutineType | types.AsyncGeneratorType)


def running_through(run: Function, output: Any) -> Any:
    """Return a stand-in for a deferred output, which does each piece of its work by `run`."""
    if inspect.isfunction(output):
        return functools.wraps(output)(lambda *args, **kwargs: run(output, *args, **kwargs))
    if inspect.isasyncgen(output):
        return _iterated(run, output)
    return _awaited(run, output) if inspect.iscoroutine(output) else _stepped(run, output)


@types.coroutine
def _stepped(run: Function, steps: Any) -> Generator[Any, Any, Any]:
    resume, sent = steps.send, None
    while True:
        try:
            item = run(resume, sent)
        except StopIteration as stop:
            return stop.value
        try:
            resume, sent = steps.send, (yield item)
        except BaseException as error:
            resume, sent = steps.throw, error


async def _awaited(run: Function, coroutine: Any) -> Any:
    return await _stepped(run, coroutine)


async def _iterated(run: Function, items: Any) -> AsyncGenerator[Any, Any]:
    sent = None
    async with aclosing(items):
        try:
            while True:
                sent = yield await _stepped(run, items.asend(sent))
        except StopAsyncIteration:
            return
