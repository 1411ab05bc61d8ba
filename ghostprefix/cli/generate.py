from typing import Any

import click

from ..errors import InputError
from ..text import printable
from . import options


@click.command()
@click.argument("model")
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, through the chat template.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=128)
@click.option("--temperature", type=click.FloatRange(0, 100), default=0.0, help="0 takes the likeliest token.")
@options.seed
@options.ghost
@options.n
@options.allow_untested
@options.loading
def generate(
    model: str,
    prompt: str,
    chat: bool,
    max_new_tokens: int,
    temperature: float,
    seed: int,
    use_ghost: bool | None,
    n: int | None,
    allow_untested: bool,
    **loading: Any,
) -> None:
    """Stream MODEL's continuation of PROMPT. A model saved with the ghost runs with it."""
    from transformers import TextStreamer, set_seed

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            click.echo(printable(text), nl=stream_end)

    loader = options.loader(loading)
    source = loader.open(model)
    tokenizer = source.tokenizer()
    ids = _encode(tokenizer, prompt, chat).to(loader.device)
    room = (source.context or ids.shape[1] + max_new_tokens) - ids.shape[1]
    if room < 1:
        raise InputError(f"the prompt has {ids.shape[1]} tokens, which fills the context of {source.context}.")
    if room < max_new_tokens:
        click.echo(f"The context has room for {room} new tokens.", err=True)
    ghosts = options.ghosts(source, use_ghost, n)
    generator = loader.model(source, n=ghosts, allow_untested=allow_untested, default_dtype=loader.fast_dtype)
    set_seed(seed)
    generator.generate(
        input_ids=ids,
        attention_mask=ids.new_ones(ids.shape),
        max_new_tokens=min(max_new_tokens, room),
        streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        num_beams=1,
        **{"do_sample": True, "temperature": temperature} if temperature > 0 else {"do_sample": False},
    )


def _encode(tokenizer: Any, prompt: str, chat: bool) -> Any:
    import torch

    from ..ghost.baked import without_ghosts

    if chat:
        if not tokenizer.chat_template:
            raise InputError("--chat needs a chat template, and this model has none.")
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = without_ghosts(tokenizer, tokenizer(prompt, add_special_tokens=not chat)["input_ids"])
    if not ids:
        raise InputError("the prompt is empty.")
    return torch.tensor([ids])
