"""Gather running means of a model's statistics on its own device, for `Monitor`, `outliers` and `attention`."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import first_line
from ..ghost import WIDEST, Layer, find_backbones, ghost_count, is_own, learned_in
from ..internals import Tensors, has_storage
from ..options import Json
from ..running import is_evaluating
from ..saving.record import Record
from ..saving.state import record_of
from .blocks import ADVICE, NO_BLOCK, Stream, modules_to_watch
from .sequences import Sequences, by_sequence, first_of
from .shares import shares
from .taps import AttentionTap, Tap, listeners, mark_as_watched

ATTENTION, RATIO, STATES = "attention", "first_token_norm_ratio", "hidden states"
Means = dict[tuple[int, str], Json]  # by block and kind of tensor, and then by name
UNREADABLE = "has unreadable padding"


@dataclass
class _Call:
    """The arguments and the progress of the model's current call, in one thread."""

    stream: Stream
    arguments: Json = field(default_factory=dict)
    sequences: dict[Any, Sequences] = field(default_factory=dict)  # which blocks share if their arguments are alike
    block: int = NO_BLOCK  # that is running
    entries: dict[int, Json] = field(default_factory=dict)  # each block's masks and positions
    tokens: torch.Size | None = None  # the shape of the running block's input
    ghost: tuple[bool, bool] | None = None  # whether the model has one in this call, and whether its n is whole


class Gatherer:
    """Gathers statistics of the blocks' hidden states while it is `tapping`. A failure is noted, and not raised."""

    def __init__(self, model: nn.Module, blocks: list[Layer], *, finds_the_stream: bool = False) -> None:
        self.model, self.blocks, self.finds_the_stream = model, blocks, finds_the_stream
        self.entries = [backbone.module for backbone in find_backbones(model)] or [model]
        self.watched = modules_to_watch(model, blocks, finds_the_stream=finds_the_stream)
        self.is_transformers = not is_own(model)
        self.ghost_tokens = len((record_of(model) or Record()).tokens)
        self._is_the_users = False
        self._calls: dict[int, _Call] = {}
        self.start_afresh()

    @contextmanager
    def tapping(self, *, attention: bool = False) -> Iterator[None]:
        """Listen to the model's calls within the block. With `attention`, that includes its calls of SDPA."""
        # The same key for one gatherer after another, so that the compiler need not trace again for each.
        keys = (f"{id(self.model)}/{slot}" for slot in itertools.count())
        key = next(key for key in keys if key not in listeners)
        self._is_the_users = not is_evaluating.get()
        places = [(entry, "begin", 0) for entry in self.entries]
        places += [(module, event, block) for module, block in self.watched.items() for event in ("enter", "leave")]
        places += [(entry, "end", 0) for entry in self.entries]
        with ExitStack() as undo:
            listeners[key] = self.hear
            undo.callback(listeners.pop, key)
            for module, event, block in places:
                register = (
                    module.register_forward_hook if event in ("leave", "end") else module.register_forward_pre_hook
                )
                undo.enter_context(register(Tap(key, event, block, module), with_kwargs=True))
                mark_as_watched(module, True)
                undo.callback(mark_as_watched, module, False)
            if attention:
                undo.enter_context(AttentionTap(key))
            yield

    def start_afresh(self) -> None:
        self.sums: dict[tuple[Any, ...], Tensor] = {}  # a row of sums, and a row of counts
        self.reasons: dict[tuple[int, str], str] = {}  # why a block's states, ratio or attention were not measured
        self.was_called = False

    def hear(self, event: str, block: int, values: Json) -> None:
        if is_evaluating.get() and self._is_the_users:  # such as a refit's passes, while a user's monitor is open
            return
        thread = threading.get_ident()
        if event in ("begin", "end") or thread not in self._calls:
            self._calls[thread] = _Call(
                Stream(self.blocks, self.see, self.finds_the_stream), values if event == "begin" else {}
            )
        call = self._calls[thread]
        self.was_called |= event == "begin"
        try:
            if event == "attend" and call.block != NO_BLOCK:
                self._attend(call, values)
            elif event == "enter":
                self._enter(call, block, values)
            elif event == "leave":
                self._leave(call, block, values)
        except Exception as error:  # the user's run must go on
            block = call.block if event == "attend" else block
            self.reasons[block, ATTENTION if event == "attend" else STATES] = first_line(error)

    def add(self, block: int, kind: str, figures: Tensors, counted: Tensor | None = None) -> None:
        """Add figures of one shape, whose last axis runs over sequences. `counted` says which entries count."""
        values = torch.stack([*figures.values()])
        counted = torch.ones_like(values, dtype=torch.bool) if counted is None else counted
        sums = torch.stack([values.where(counted, 0).sum(-1), counted.sum(-1)])
        key = block, kind, tuple(figures), sums.device
        self.sums[key] = sums + self.sums[key] if key in self.sums else sums

    def means(self) -> Means:
        """Return the figures by block and by kind of tensor. This waits for the device."""
        totals: dict[tuple[int, str, str], Any] = defaultdict(int)
        for (block, kind, names, _), sums in self.sums.items():
            for name, pair in zip(names, sums.cpu().double().unbind(1), strict=True):
                totals[block, kind, name] += pair
        found: Means = defaultdict(dict)
        for (block, kind, name), (total, count) in totals.items():
            if count.all():
                found[block, kind][name] = (total / count).tolist()
        return dict(found)

    def _enter(self, call: _Call, block: int, values: Json) -> None:
        states = values.pop("states", None)
        call.stream.enter(block, states)
        if block >= 0:
            call.block, call.entries[block] = block, {name: x for name, x in values.items() if name != "first"}
            call.tokens = None if states is None or states.is_nested else states.shape

    def _leave(self, call: _Call, block: int, values: Json) -> None:
        if block >= 0:
            call.block = NO_BLOCK
            if values.get("twins") and self.finds_the_stream:
                raise ValueError(f"it returns two tensors, of which either or their sum may be the stream. {ADVICE}")
        call.stream.leave(block, values.get("states"))

    def see(self, block: int, kind: str, states: Tensor) -> None:
        """Add the statistics of one tensor of hidden states."""
        if states.is_nested:  # torch's encoder drops padding that way
            states = torch.nested.to_padded_tensor(states, 0.0)
            sequences = Sequences(states.any(-1), first_of(states.any(-1)))
        elif not has_storage(states):
            raise ValueError("its states are sparse, or belong to a transform such as `vmap`.")
        else:
            has_tokens = states.ndim < 4
            states, sequences = self._in_rows(self._calls[threading.get_ident()], block, states)
            if not has_tokens:
                self.reasons[block, RATIO] = "its states are not [batch, tokens, width], so no token is the first."
        figures, lengths = by_sequence(states, sequences), sequences.lengths
        has_others = lengths > 1
        counts = {RATIO: has_others & (sequences.total(sequences.first.float()) > 0), "norm_spread": has_others}
        self._add_by_sequence(block, kind, figures, sequences, counts)

    def _attend(self, call: _Call, values: Json) -> None:
        if call.tokens is None or len(call.tokens) > 3:
            raise ValueError("its input is not [batch, tokens, width].")
        if call.ghost is None:  # read for each call, because the model may be wrapped at any time
            n = ghost_count(self.model)
            call.ghost = bool(n), isinstance(n, int) and not learned_in(self.model)
        has_ghost, is_n_whole = call.ghost
        if not (is_n_whole or values["query"].shape[-1] != WIDEST):
            raise ValueError("its heads are too wide for one call of SDPA to show an n that is learned or not whole.")
        _, sequences = self._in_rows(call, call.block, values["query"].new_empty(()).expand(call.tokens))
        self._add_by_sequence(call.block, ATTENTION, shares(sequences, has_ghost, **values), sequences, {})

    def _in_rows(self, call: _Call, block: int, states: Tensor) -> tuple[Tensor, Sequences]:
        """Return hidden states as [B, T, D], and their sequences."""
        first, module = call.arguments.get("first"), self.blocks[block].module
        is_swapped = first is not None and first.shape[1::-1] == states.shape[:2] != first.shape[:2]
        if states.ndim == 3 and (is_swapped or not getattr(getattr(module, "self_attn", None), "batch_first", True)):
            states = states.transpose(0, 1)
        states = states[None] if states.ndim == 2 else states.flatten(1, -2)
        own = call.entries.get(block, {})
        # A model makes its blocks' attention mask from the user's, but gives each stack a padding mask of its own.
        is_torchs = isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        given = own if is_torchs else own | {k: x for k, x in call.arguments.items() if k not in ("first", "states")}
        key = states.shape[:2], states.device, tuple(given)
        if key not in call.sequences or not call.arguments:
            found = Sequences.read(given, states, has_prefix=self.is_transformers)
            if self.ghost_tokens:  # an export's are no part of the text
                real = found.real & (found.real.cumsum(-1) > self.ghost_tokens)
                found = Sequences(real, first_of(real))
            call.sequences[key] = found
        return states, call.sequences[key]

    def _add_by_sequence(self, block: int, kind: str, figures: Tensors, sequences: Sequences, counts: Tensors) -> None:
        is_there = sequences.lengths > 0
        figures[UNREADABLE] = (is_there ^ (is_there & sequences.is_readable)).float()
        self.add(block, kind, figures, torch.stack([counts.get(name, is_there) for name in figures]))
