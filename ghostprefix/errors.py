"""The errors that commands report as one message, without a traceback."""

from collections.abc import Iterator
from importlib.util import find_spec
from os import PathLike, fspath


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


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, which is where other libraries put the cause."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_extra(package: str, extra: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise InputError(f'{purpose} needs {package}. In the ghostprefix folder, run: pip install ".[{extra}]"')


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
