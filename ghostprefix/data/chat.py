"""Render messages with a model's chat template."""

from typing import Any

from ..errors import InputError, first_line


def render_chat(tokenizer: Any, messages: list[dict[str, Any]], place: str = "", **options: Any) -> str:
    """`place` says where the messages came from."""
    prefix = f"{place}: " if place else ""
    if not tokenizer.chat_template:
        raise InputError(
            f"{prefix}this is a chat, and the model has no chat template. Use a chat model, such as its "
            "Instruct version, or put a chat_template.jinja in the model's folder."
        )
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"{prefix}the model's chat template refuses this: {first_line(error)}") from error
