"""The errors that commands report as one message, without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from os import PathLike, fspath
from typing import Any


class UnsupportedModelError(ValueError):
    """The model, or this way of calling it, cannot be made exactly softmax_n. The message says why.

    Example:
        >>> try:
        ...     ghostprefix.wrap(model)
        ... except ghostprefix.UnsupportedModelError as reason:
        ...     print(reason)
    """


class InputError(ValueError):
    """A file, a folder, a model name or an option cannot be used."""


class TrainingError(RuntimeError):
    """Training could not go on. Commands exit with status 1."""


class QualityError(RuntimeError):
    """The result would be much worse than its source, so none is given. Commands exit with status 1."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, which is where other libraries put the cause."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def imported(module: str, extra: str, purpose: str) -> Any:
    """Import a module that one of our extras installs, or say how to install it."""
    package = module.partition(".")[0]
    if find_spec(package) is None:
        raise InputError(f'{purpose} needs {package}. In the ghostprefix folder, run: pip install ".[{extra}]"')
    return import_module(module)


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def require_text(text: str | None, what: str) -> None:
    """Raise unless `text` is valid Unicode.

    Python keeps an argument's stray bytes as lone surrogates, which no tokenizer takes.
    """
    try:
        (text or "").encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not UTF-8 text, at character {error.start + 1}.") from None


def require_name(name: object) -> str:
    if not isinstance(name, str | PathLike):
        kind = type(name).__name__
        advice = "Save the model and its tokenizer first."
        if hasattr(name, "forward") and not hasattr(name, "generation_config"):
            advice = "A model of your own reaches ONNX and int8 by `torch.onnx.export`. See docs/own-models.md."
        raise InputError(f"this takes a hub name or a folder, not a {kind}. {advice}")
    return fspath(name)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, list(known), 1))


@contextmanager
def blaming(cause: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's error into an `InputError` that starts with `cause`. By default that goes for every kind."""
    caught = kinds or Exception
    try:
        yield
    except (InputError, UnsupportedModelError):
        raise
    except caught as error:
        raise InputError(f"{cause}: {first_line(error)}") from error
