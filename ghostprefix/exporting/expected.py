"""Record the source model's token ids, logits and end tokens, and compare its export with them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..data.chat import render_chat
from ..errors import UnsupportedModelError
from ..ghost import N, set_window, window_of, windows_in
from ..internals import overriding
from ..loading.loader import Loader
from ..loading.source import Source
from ..refitting.refit import refit_for_a_command
from ..running import evaluating
from ..saving.exports import sinks_at, without_ghosts
from ..saving.installing import ghost_attached
from ..saving.portable import end_tokens
from ..saving.record import Record
from ..verification import runs
from ..verification.checks import relative_error
from ..verification.float64 import exactly
from ..verification.inputs import input_ids, require_room
from ..verification.report import Check, within

TOLERANCE = 1e-5  # of the largest logit, in float64
ROUNDING_MARGIN = 4  # times the source's own rounding, where the export has new weights: a model magnifies both alike
PLAIN_TEXTS = (
    "The keeper wrote: 112 steps.\n\nNothing else.",
    "Unquestionably, the harbourmaster's weatherproofing outlasted 1987's thunderstorms.",
    "def area(radius):\n\treturn 3.14159 * radius ** 2  # πr²\n",
    "Ünïcode 語, naïve café, Привет 🙂",
    "x",
)
_NARROW_WINDOW = 5
_CHAT = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "Hi"}]


def varied_ids(tokenizer: Any) -> list[list[int]]:
    texts = [*PLAIN_TEXTS, " spaces,\tand  more ", "\nA new line", f"One.{tokenizer.eos_token or ''} Two"]
    ids = [tokenizer(text)["input_ids"] for text in texts]
    if tokenizer.chat_template:
        chats = render_chat(tokenizer, _CHAT), render_chat(tokenizer, _CHAT[:1], add_generation_prompt=True)
        ids += [tokenizer(chat, add_special_tokens=False)["input_ids"] for chat in chats]
    return ids


def logits_in_float64(model: Any, ids: list[int]) -> Tensor:
    with exactly(model):
        return runs.run(model, runs.plain(torch.tensor(ids))).output


@contextmanager
def _narrow_window(model: Any) -> Iterator[None]:
    """Narrow the model's sliding window for a block, so that a short text shows which layers have it."""
    ours, own = window_of(model), getattr(model.config, "sliding_window", None)
    shortest = min(windows_in(model.config, ours)) if ours else own
    narrow = max(min(shortest - 1, _NARROW_WINDOW), 1) if shortest else None
    with overriding(model.config, sliding_window=narrow) if own and not ours else nullcontext():
        try:
            set_window(model, narrow if ours else None)
            yield
        finally:
            set_window(model, ours)


def load_to_export(source: Source, loading: Loader, n: N, *, in_float32: bool, window: int | None = None) -> Any:
    """Load the source with the ghost that it is to get, and with its adapter unmerged.

    `in_float32` says that new weights will be computed, and so rounded. Half precision would round away much of what an
    adapter learned, so that takes a --dtype that asks for it.
    """
    model = loading.model(source, n=n, default_dtype=torch.float32 if in_float32 else None)
    if source.adapter is not None and not hasattr(model.base_model, "merge_and_unload"):
        raise UnsupportedModelError(f"the adapter in {source.name} cannot be merged into the weights.")
    if model.get_output_embeddings() is None:
        raise UnsupportedModelError(f"cannot export {source.name}: it has no language model head.")
    if hasattr(model.config, "quantization_config"):
        raise UnsupportedModelError(f"{source.name} is quantized. Export the original, and quantize the export.")
    if n and loading.refits(source):
        refit_for_a_command(model, source.tokenizer(), window)
    set_window(model, window)
    return model


class Expected:
    """What the source gives. `is_rounded` says that its export has new weights."""

    def __init__(self, model: Any, tokenizer: Any, record: Record, *, is_rounded: bool) -> None:
        self.n, self.window, self.tolerance = record.n, window_of(model), TOLERANCE
        self.ids = without_ghosts(tokenizer, input_ids(model, tokenizer, None).tolist())
        self.varied_ids = [without_ghosts(tokenizer, row) for row in varied_ids(tokenizer)]
        self.end_tokens = end_tokens(model.generation_config)
        require_room(model, len(self.ids), model.device)
        with sinks_at(model, record.fixed_n):
            self.logits = logits_in_float64(model, self.ids)
            with _narrow_window(model):
                may_slide = self.window or getattr(model.config, "sliding_window", None)
                self.logits_in_a_narrow_window = logits_in_float64(model, self.ids) if may_slide else self.logits
        if is_rounded:
            with evaluating(model):
                as_run = runs.run(model, runs.plain(torch.tensor(self.ids))).output
            self.tolerance = max(TOLERANCE, ROUNDING_MARGIN * relative_error(as_run, self.logits))

    @property
    def has_window(self) -> bool:
        """Whether the model uses a sliding window. Configs may name one that it does not."""
        return not self.logits.equal(self.logits_in_a_narrow_window)

    def gives_its_logits_with_hooks(self, model: Any) -> bool:
        """Return whether a model that has no ghost token yet gives the source's logits when it is wrapped."""
        with ghost_attached(model, Record(self.n)):
            return relative_error(logits_in_float64(model, self.ids), self.logits) <= self.tolerance

    def logits_check(self, model: Any, record: Record) -> Check:
        ghosts = record.tokens
        columns = [column for column in range(self.logits.shape[1]) if column != record.token_id]

        def distance(expected: Tensor) -> float:
            with sinks_at(model, record.fixed_n):
                logits = logits_in_float64(model, ghosts + self.ids)[len(ghosts) :]
            return relative_error(logits[:, columns], expected[:, columns])

        error = distance(self.logits)
        if record.sinks and self.has_window and error <= self.tolerance:
            with _narrow_window(model):
                error = max(distance(self.logits_in_a_narrow_window), error)
        return within("as the source: logits", error, self.tolerance)

    def checks(self, model: Any, ids: list[list[int]], record: Record) -> list[Check]:
        """Compare an export with its source.

        `ids` are those that its engine makes of the varied texts, or of the plain ones.
        """
        ghosts = record.tokens
        wrong = sum(actual != ghosts + row for actual, row in zip(ids, self.varied_ids, strict=False))
        ends = set(end_tokens(model.generation_config)) ^ set(self.end_tokens)
        return [
            within("as the source: token ids", wrong, fault=f"{wrong} texts differ"),
            self.logits_check(model, record),
            within("as the source: end tokens", len(ends), fault=f"one lacks {sorted(ends)}"),
        ]
