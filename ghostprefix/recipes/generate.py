"""`generate`: continue a prompt with a model as it was saved."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import torch
from transformers import TextStreamer, set_seed

from .. import defaults
from ..data.chat import Rendered
from ..data.encoding import Encoder
from ..errors import InputError, require_text
from ..ghost import Asked, cache_name_of, transformers_models_in
from ..models import window as windows
from ..models.engine_model import EngineModel
from ..models.loading import LoadOptions
from ..options import Options, require_finite, require_whole
from ..randomness import keeping_random_state
from ..wrapping.api import stock_softmax
from ..wrapping.token_export import without_ghosts
from .refit import bound_by_a_window, refit_for_a_command

log = logging.getLogger(__name__)
_PIECE = 512  # tokens of a prompt that are read at a time, under a window
_COLDEST = 1e-4  # below this, sampling is greedy but for its scores, which overflow


@keeping_random_state(seeds=True)
def generate(
    name_or_path: str | PathLike[str],
    prompt: str,
    *,
    chat: bool = False,
    system: str | None = None,
    max_new_tokens: int = defaults.MAX_NEW_TOKENS,
    window: int | None = None,
    temperature: float = defaults.TEMPERATURE,
    seed: int = defaults.SEED,
    on_text: Callable[[str], Any] | None = None,
    ghost: bool | None = None,
    n: Asked = None,
    refit: bool = True,
    allow_untested: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Continue a prompt with a model as it was saved: with the ghost, without it, or in int8.

    Args:
        name_or_path: A hub name, or the folder of a checkpoint, an adapter or an int8 model.
        prompt: The text to continue.
        chat: Send the prompt as a user's message, through the chat template.
        system: A system message to start the chat with.
        max_new_tokens: The most tokens to generate.
        window: Keep only this many of the last tokens, and go on past the model's context in fixed memory. The model
            forgets the rest. A stock model is refitted first.
        temperature: 0 takes the likeliest token, and anything higher samples.
        seed: The seed of the random numbers.
        on_text: Called with each piece of text as it comes.
        ghost: Run with or without the ghost. The default is as the model was saved.
        n: The n of softmax_n, as in `wrap`. The default is what was saved, or 1.
        refit: Refit a stock model that gets the ghost. False only wraps it, which is Miller's plain test.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        dtype: The type to load the weights in: "auto", "float32", "bfloat16" or "float16".
        device: The device to run on, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

    Returns:
        The new text, without the prompt.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> ghostprefix.generate("tuned", "Once upon a", max_new_tokens=20)
    """
    return Speaker(**locals()).reply(prompt)


@dataclass(frozen=True)
class _Sampling(Options):
    chat: bool
    system: str | None
    max_new_tokens: int
    window: int | None
    temperature: float
    seed: int
    on_text: Callable[[str], Any] | None

    def __post_init__(self) -> None:
        require_whole(1, max_new_tokens=self.max_new_tokens)
        require_finite("temperature", self.temperature, may_be_zero=True)
        require_text(self.system, "the system message")


class Speaker:
    """A model, and in a chat all that has been said. It takes `generate`'s arguments."""

    def __init__(self, name_or_path: str | PathLike[str], **arguments: Any) -> None:
        self.sampling, self.loading = _Sampling.among(arguments), LoadOptions.among(arguments)
        self.source = self.loading.open(name_or_path)
        self.source.require_decoder("generate")
        self.tokenizer, self.is_chat = self.source.tokenizer(), self.sampling.chat or self.sampling.system is not None
        self.opening = [] if self.sampling.system is None else [{"role": "system", "content": self.sampling.system}]
        self.turns: list[dict[str, str]] = []
        if self.source.is_int8 and (
            self.loading.ghost is not None
            or self.loading.n
            or self.loading.device not in (None, "cpu")
            or self.loading.dtype != defaults.DTYPE
        ):
            raise InputError(
                f"{self.source.name} is an int8 model. Its ghost and dtype are fixed, and it runs on the CPU."
            )
        if self.sampling.window is not None:
            self._prepare_for_a_window(self.sampling.window)
        self.cache: Any = None  # under a window, and after these ids:
        self.cached_ids: list[int] = []
        if self.is_chat:
            self._encode([{"role": "user", "content": "Hello"}])  # to refuse now what the template cannot do

    @cached_property
    def model(self) -> Any:
        if self.source.is_int8:
            set_seed(self.sampling.seed)
            return EngineModel(self.source.config, self.source.in_its_engine(), self.source.generation_config())
        if not (ghosts := self.loading.ghosts(self.source)) and self.loading.ghost is None:
            log.info("%s was not saved with the ghost, so it runs stock softmax.", self.source.name)
        model = self.loading.model(self.source, n=ghosts, default_dtype=self.loading.fast_dtype)
        if ghosts and self.loading.refit and not self.source.saved_n:
            refit_for_a_command(model, self.tokenizer, self.sampling.window)
        bound_by_a_window(model, self.sampling.window)
        set_seed(self.sampling.seed)
        return model

    def reply(self, prompt: str) -> str:
        require_text(prompt, "the prompt")
        wanted, context = self.sampling.max_new_tokens, self.source.context or math.inf
        context = max(windows.LONGEST_TEXT, self.source.context or 0) if self.sampling.window else context
        turns = [*self.turns, {"role": "user", "content": prompt}]
        while len(ids := self._encode(turns)) + wanted > context and len(turns) > 1:
            log.info("The context is full, so the oldest question and its answer are forgotten.")
            del turns[:2]
        if not ids:
            raise InputError("the prompt is empty.")
        if (room := context - len(ids)) < 1:
            raise InputError(f"the prompt has {len(ids)} tokens, which fills the context of {context}.")
        if room < wanted:
            log.info("The context has room for %d new tokens.", room)
        text = self._continue(torch.tensor([ids]), int(min(wanted, room)))
        self.turns = [*turns, {"role": "assistant", "content": text}] if self.is_chat else []
        return text

    def _prepare_for_a_window(self, window: int) -> None:
        if self.source.is_int8:
            raise InputError(
                f"{self.source.name} is an int8 model, whose attention is fixed. Give --window its source."
            )
        if any((self.source.adapter or {}).get(name) for name in ("num_virtual_tokens", "alora_invocation_tokens")):
            raise InputError(f"the adapter in {self.source.name} depends on tokens that would leave the window.")
        windows.require_support(self.source.skeleton(), window)
        self.loading = replace(self.loading, ghost=self.loading.ghost is not False)

    def _encode(self, turns: list[dict[str, str]]) -> list[int]:
        if not self.is_chat:
            return without_ghosts(self.tokenizer, self.tokenizer(turns[-1]["content"])["input_ids"])
        chat = Rendered(self.tokenizer, self.opening + turns, None, "")
        if self.opening and chat.render(turns) == chat.text and self.opening[0]["content"] not in chat.text:
            raise InputError("this model's chat template drops a system message.")
        return Encoder(self.tokenizer).started(chat.render(chat.messages, add_generation_prompt=True))

    def _continue(self, ids: torch.Tensor, count: int) -> str:
        temperature, streamer = self.sampling.temperature, _Streamer(self.tokenizer, self.sampling.on_text)
        ids = ids.to(self.model.device)
        without_its_ghost = self.source.is_export and not self.loading.ghosts(self.source)
        with (
            stock_softmax(self.model) if without_its_ghost else nullcontext(),
            self._under_the_window(ids[0].tolist()) as settings,
        ):
            output = self.model.generate(
                input_ids=ids,
                attention_mask=ids.new_ones(ids.shape),
                max_new_tokens=count,
                streamer=streamer,
                tokenizer=self.tokenizer,  # for a generation config's `stop_strings`
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=False,
                **settings,
                **{"do_sample": True, "temperature": float(temperature)}
                if temperature > _COLDEST
                else {"do_sample": False},
            )
        self.cached_ids = output[0, :-1].tolist()
        return streamer.text

    @contextmanager
    def _under_the_window(self, ids: list[int]) -> Iterator[dict[str, Any]]:
        """Read all but a prompt's last token in pieces, and yield what `generate` needs. A chat keeps its cache."""
        if not (window := self.sampling.window):
            yield {}
            return
        inner, known, self.cached_ids = transformers_models_in(self.model)[0], self.cached_ids, []
        if not (0 < len(known) < len(ids) and ids[: len(known)] == known):
            self.cache = windows.sliding_cache(inner.config, window)
        with windows.sliding(inner, window), _past_the_context():
            settings = {"use_cache": True, cache_name_of(inner) or "past_key_values": self.cache}
            # Not `prefill_chunk_size`, which in transformers 4 reads again what the cache has seen.
            for start in range(self.cache.get_seq_length(), len(ids) - 1, size := min(window, _PIECE)):
                piece = torch.tensor([ids[start : min(start + size, len(ids) - 1)]], device=inner.device)
                with torch.no_grad():
                    inner.base_model(input_ids=piece, **settings)
            yield settings | {"cache_implementation": None}


@contextmanager
def _past_the_context() -> Iterator[None]:
    """Hold back transformers' warning that a text has passed the context, which is what a window is for."""

    def is_about_something_else(record: logging.LogRecord) -> bool:
        return "predefined maximum length" not in record.getMessage()

    (logger := logging.getLogger("transformers.generation.stopping_criteria")).addFilter(is_about_something_else)
    try:
        yield
    finally:
        logger.removeFilter(is_about_something_else)


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], Any] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.text, self.on_text = "", on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        if self.on_text:
            self.on_text(text)
