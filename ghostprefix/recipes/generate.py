"""`generate`: continue a prompt with a model as it was saved."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from os import PathLike
from typing import Any

import torch
from transformers import TextStreamer, set_seed

from .. import defaults
from ..data.chat import render_chat
from ..errors import InputError
from ..ghost import stock_softmax, without_ghosts
from ..models.loading import LoadOptions
from ..options import require_finite, require_whole

log = logging.getLogger(__name__)


def generate(
    name_or_path: str | PathLike[str],
    prompt: str,
    *,
    chat: bool = False,
    max_new_tokens: int = defaults.MAX_NEW_TOKENS,
    temperature: float = defaults.TEMPERATURE,
    seed: int = defaults.SEED,
    on_text: Callable[[str], Any] | None = None,
    ghost: bool | None = None,
    n: int | None = None,
    allow_untested: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Return the model's continuation of `prompt`, and pass each piece to `on_text` as it comes.

    The other arguments are the command's options. A model that was saved with the ghost runs with it.
    """
    loading = LoadOptions.among(locals())
    require_whole(1, max_new_tokens=max_new_tokens)
    require_finite("temperature", temperature, may_be_zero=True)
    source = loading.open(name_or_path)
    tokenizer = source.tokenizer()
    ids = _encode(tokenizer, prompt, chat).to(loading.target)
    room = (source.context or ids.shape[1] + max_new_tokens) - ids.shape[1]
    if room < 1:
        raise InputError(f"the prompt has {ids.shape[1]} tokens, which fills the context of {source.context}.")
    if room < max_new_tokens:
        log.info("The context has room for %d new tokens.", room)
    if not (ghosts := loading.ghosts(source)) and ghost is None:
        log.info("%s was not saved with the ghost, so it runs stock softmax.", source.name)
    model = loading.model(source, n=ghosts, default_dtype=loading.fast_dtype)
    set_seed(seed)
    streamer = _Streamer(tokenizer, on_text)
    with stock_softmax(model) if source.is_export and not ghosts else nullcontext():
        model.generate(
            input_ids=ids,
            attention_mask=ids.new_ones(ids.shape),
            max_new_tokens=min(max_new_tokens, room),
            streamer=streamer,
            tokenizer=tokenizer,  # for a generation config's `stop_strings`
            num_beams=1,
            num_return_sequences=1,
            **{"do_sample": True, "temperature": temperature} if temperature > 0 else {"do_sample": False},
        )
    return streamer.text


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], Any] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.text, self.on_text = "", on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        if self.on_text:
            self.on_text(text)


def _encode(tokenizer: Any, prompt: str, chat: bool) -> Any:
    if chat:
        prompt = render_chat(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
    ids = without_ghosts(tokenizer, tokenizer(prompt, add_special_tokens=not chat)["input_ids"])
    if not ids:
        raise InputError("the prompt is empty.")
    return torch.tensor([ids])
