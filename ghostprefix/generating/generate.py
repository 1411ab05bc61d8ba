"""`generate`: continue a prompt with a model as it was saved."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from transformers import TextStreamer, set_seed

from ..data.chat import Rendered
from ..data.encoding import Encoder
from ..errors import InputError, require_text
from ..ghost import cache_name_of, transformers_models_in
from ..internals import overriding
from ..loading.loader import Loader
from ..options import Generate, Json, takes
from ..quantizing.engine import EngineModel, engine_of
from ..randomness import keeping_random_state
from ..refitting.refit import bound_by_a_window, refit_for_a_command
from ..saving.exports import without_ghosts
from ..saving.installing import stock_softmax
from . import window as windows

log = logging.getLogger(__name__)
_PIECE = 512  # tokens of a prompt that are read at a time, under a window
_COLDEST = 1e-4  # below this, sampling is greedy but for its scores, which overflow


@takes(Generate)
@keeping_random_state(seeds=True)
def generate(options: Generate) -> str:
    """Continue a prompt with a model as it was saved: with the ghost, without it, or in int8.

    Returns:
        The new text, without the prompt.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> ghostprefix.generate("tuned", "Once upon a", max_new_tokens=20)
    """
    return Speaker(options).reply(options.prompt)


class Speaker:
    """Generates with one model, and in a chat remembers all that has been said."""

    def __init__(self, options: Generate) -> None:
        require_text(options.system, "the system message")
        self.options, self.loading = options, Loader.of(options)
        self.source = self.loading.open(options.name_or_path)
        self.source.require_decoder("generate")
        self.tokenizer, self.is_chat = self.source.tokenizer(), self.options.chat or self.options.system is not None
        self.opening = [] if self.options.system is None else [{"role": "system", "content": self.options.system}]
        self.turns: list[dict[str, str]] = []
        changes_it = options.ghost is not None or options.n or options.window or options.dtype != "auto"
        if self.source.is_int8 and (changes_it or options.device not in (None, "cpu")):
            raise InputError(
                f"{self.source.name} is an int8 model. Its ghost, attention and dtype are fixed, and it runs on the "
                "CPU. To change those, or for a --window, give its source."
            )
        if self.options.window is not None:
            self._prepare_for_a_window(self.options.window)
        self.cache: Any = None  # under a window, and after these ids:
        self.cached_ids: list[int] = []
        if self.is_chat:
            self._encode([{"role": "user", "content": "Hello"}])  # to refuse now what the template cannot do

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
        bound_by_a_window(model, self.options.window)
        set_seed(self.options.seed)
        return model

    def reply(self, prompt: str) -> str:
        require_text(prompt, "the prompt")
        wanted, context = self.options.max_new_tokens, self.source.context or math.inf
        context = max(windows.LONGEST_TEXT, self.source.context or 0) if self.options.window else context
        turns = [*self.turns, {"role": "user", "content": prompt}]
        ids = self._encode(turns)
        while len(ids) + wanted > context and len(turns) > 1:
            log.info("The context is full, so the oldest question and its answer are forgotten.")
            del turns[:2]
            ids = self._encode(turns)
        if not ids:
            raise InputError("the prompt is empty.")
        room = context - len(ids)
        if room < 1:
            raise InputError(f"the prompt has {len(ids)} tokens, which fills the context of {context}.")
        if room < wanted:
            log.info("The context has room for %d new tokens.", room)
        text = self._continue(torch.tensor([ids]), int(min(wanted, room)))
        self.turns = [*turns, {"role": "assistant", "content": text}] if self.is_chat else []
        return text

    def _prepare_for_a_window(self, window: int) -> None:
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
        temperature, streamer = self.options.temperature, _Streamer(self.tokenizer, self.options.on_text)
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
    def _under_the_window(self, ids: list[int]) -> Iterator[Json]:
        """Read all but a prompt's last token in pieces, and yield what `generate` needs. A chat keeps its cache."""
        window = self.options.window
        if not window:
            yield {}
            return
        inner, known, self.cached_ids = transformers_models_in(self.model)[0], self.cached_ids, []
        if not (0 < len(known) < len(ids) and ids[: len(known)] == known):
            self.cache = windows.sliding_cache(inner.config, window)
        # That logger only warns that the text has passed the context, which is what a window is for.
        limits = logging.getLogger("transformers.generation.stopping_criteria")
        with windows.sliding(inner, window), overriding(limits, disabled=True):
            settings = {"use_cache": True, cache_name_of(inner) or "past_key_values": self.cache}
            # Not `prefill_chunk_size`, which in transformers 4 reads again what the cache has seen.
            size = min(window, _PIECE)
            for start in range(self.cache.get_seq_length(), len(ids) - 1, size):
                piece = torch.tensor([ids[start : min(start + size, len(ids) - 1)]], device=inner.device)
                with torch.no_grad():
                    inner.base_model(input_ids=piece, **settings)
            yield settings | {"cache_implementation": None}


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], Any] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.text, self.on_text = "", on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        if self.on_text:
            self.on_text(text)
