"""`generate`: continue a prompt with a model as it was saved."""

import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import set_seed

from ..data.messages import Messages
from ..errors import InputError, require_text
from ..ghost import LONGEST_TEXT, cache_name_of, set_window, transformers_models_in
from ..loading.loader import Loader
from ..options import Generate, Json, takes
from ..quantizing.engine import EngineModel, engine_of
from ..randomness import keeping_random_state
from ..refitting.refit import refit_for_a_command
from ..saving.exports import without_ghosts
from ..saving.installing import stock_softmax
from ..saving.portable import end_tokens
from .chat import Chat, EndlessChat, checked

log = logging.getLogger(__name__)
_COLDEST = 1e-4  # below this, sampling is greedy but for its scores, which overflow
_PIECES_KEPT = 4  # of the text that has been streamed, since a token's text may depend on those before it
_LONGEST_WAIT = 32  # tokens, for the rest of a character


@takes(Generate)
@keeping_random_state(seeds=True)
def generate(options: Generate) -> str:
    """Continue a prompt or a chat with a model as it was saved: with the ghost, without it, or in int8.

    Returns:
        The new text, without the prompt.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> ghostprefix.generate("tuned", "Once upon a", max_new_tokens=20)
        >>> ghostprefix.generate("chatty", [{"role": "user", "content": "Hello"}])
    """
    if isinstance(options.prompt, str):
        return Speaker(options).reply(options.prompt)
    messages, system = checked(options.prompt), options.system
    if messages[0]["role"] == "system":
        if system is not None:
            raise InputError("the chat has a system message, and `system` is a second one. Give one.")
        system = messages.pop(0)["content"]
    return Speaker(replace(options, chat=True, system=system)).answer(messages)


class Speaker:
    """Generates with one model, and in a chat remembers all that has been said."""

    def __init__(self, options: Generate) -> None:
        require_text(options.system, "the system message")
        self.options, self.loading = options, Loader.of(options)
        self.source = self.loading.open(options.name_or_path)
        self.source.require_decoder("generate")
        self.tokenizer = self.source.tokenizer()
        changes_it = options.ghost is not None or options.n or options.window or options.dtype != "auto"
        if self.source.is_int8 and (changes_it or options.device not in (None, "cpu")):
            raise InputError(
                f"{self.source.name} is an int8 model. Its ghost, attention and dtype are fixed, and it runs on the "
                "CPU. To change those, or for a --window, give its source."
            )
        self.context = self.source.context or math.inf
        if options.window:
            self.source.require_window_support(options.window)
            self.context, self.loading = LONGEST_TEXT, replace(self.loading, ghost=options.ghost is not False)
        self.chat: Chat | None = None
        if options.chat or options.system is not None:
            opening = [] if options.system is None else [{"role": "system", "content": options.system}]
            kind = EndlessChat if options.window else Chat
            self.chat = kind(self.tokenizer, opening, options.window or self.context)
        self.cache: Any = None  # under a window, and after these ids:
        self.cached_ids: list[int] = []

    @cached_property
    def model(self) -> Any:
        if self.source.is_int8:
            set_seed(self.options.seed)
            return EngineModel(self.source.config, engine_of(self.source), self.source.generation_config())
        ghosts = self.loading.ghosts(self.source)
        if not ghosts and self.loading.ghost is None:
            log.info("%s was not saved with the ghost, so it runs stock softmax.", self.source.name)
        model = self.loading.model(self.source, n=ghosts, default_dtype=self.loading.fast_dtype)
        if self.loading.refits(self.source):
            refit_for_a_command(model, self.tokenizer, self.options.window)
        set_window(model, self.options.window)
        set_seed(self.options.seed)
        return model

    def reply(self, prompt: str) -> str:
        require_text(prompt, "the prompt")
        if self.chat:
            return self.answer([{"role": "user", "content": prompt}])
        return self._continue(without_ghosts(self.tokenizer, self.tokenizer(prompt)["input_ids"]))[0]

    def answer(self, messages: Messages) -> str:
        assert self.chat
        text, ids = self._continue(self.chat.ask(messages, self.options.max_new_tokens))
        self.chat.record(text, ids)
        return text

    def _continue(self, prompt: list[int]) -> tuple[str, list[int]]:
        """Return the new text, and all the ids but for an end token."""
        if not prompt:
            raise InputError("the prompt is empty.")
        room, temperature = self.context - len(prompt), self.options.temperature
        if room < 1:
            raise InputError(f"the prompt has {len(prompt)} tokens, which fills the context of {self.context}.")
        if room < self.options.max_new_tokens:
            log.info("The context has room for %d new tokens.", room)
        settings: Json = {"do_sample": temperature > _COLDEST}
        if settings["do_sample"]:
            settings["temperature"] = float(temperature)
        if self.options.on_text:
            settings["streamer"] = _Streamer(self.tokenizer, self.options.on_text)
        name = cache_name_of(transformers_models_in(self.model)[0]) or ""
        if 0 < len(self.cached_ids) < len(prompt) and prompt[: len(self.cached_ids)] == self.cached_ids:
            settings[name] = self.cache
        inputs, self.cached_ids = torch.tensor([prompt], device=self.model.device), []
        without_its_ghost = self.source.is_export and not self.loading.ghosts(self.source)
        with stock_softmax(self.model) if without_its_ghost else nullcontext():
            output = self.model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=int(min(self.options.max_new_tokens, room)),
                tokenizer=self.tokenizer,  # for a generation config's `stop_strings`
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=True,
                **settings,
            )
        ids = output.sequences[0].tolist()
        if self.options.window:
            self.cache, self.cached_ids = output[name], ids[:-1]
        text = self.tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
        return text, ids[:-1] if ids[-1] in end_tokens(self.model.generation_config) else ids


class _Streamer:
    """Passes on the new text as it comes. Unlike transformers' streamer, it decodes only the last few tokens."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], Any]) -> None:
        self.tokenizer, self.on_text, self.is_prompt = tokenizer, on_text, True
        self.sent: deque[list[int]] = deque(maxlen=_PIECES_KEPT)
        self.waiting: list[int] = []

    def put(self, ids: Tensor) -> None:
        if not self.is_prompt:
            self.waiting += ids.flatten().tolist()
            self._send(may_wait=len(self.waiting) < _LONGEST_WAIT)
        self.is_prompt = False

    def end(self) -> None:
        self._send(may_wait=False)

    def _send(self, *, may_wait: bool) -> None:
        earlier = [token for piece in self.sent for token in piece]
        old, new = (self.tokenizer.decode(ids, skip_special_tokens=True) for ids in (earlier, earlier + self.waiting))
        if may_wait and (new == old or new.endswith("\N{REPLACEMENT CHARACTER}")):
            return
        self.on_text(new[len(commonprefix([old, new])) :])
        self.sent.append(self.waiting)
        self.waiting = []
