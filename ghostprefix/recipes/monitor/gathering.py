"""Add up the statistics of what the taps pass on, on the model's device. What goes wrong is noted, and never raised."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ... import compat
from ...errors import first_line
from ...ghost import WIDEST, Layer, find_backbones, ghost_count, learned_in
from ...models.blocks import ADVICE
from ...models.sequences import Sequences, first_of
from ...models.statistics import by_sequence
from ...models.stream import NO_BLOCK, Stream
from ...wrapping.record import Record
from ...wrapping.state import record_of
from .shares import shares

ATTENTION, RATIO, STATES = "attention", "first_token_norm_ratio", "hidden states"
UNREADABLE = "has unreadable padding"


@dataclass
class _Call:
    """What one thread knows of the model's present call."""

    stream: Stream
    arguments: dict[str, Any] = field(default_factory=dict)
    sequences: dict[Any, Sequences] = field(default_factory=dict)  # which blocks share if their arguments are alike
    block: int = NO_BLOCK  # that is running
    entries: dict[int, dict[str, Any]] = field(default_factory=dict)  # each block's masks and positions
    tokens: torch.Size | None = None  # the shape of the running block's input


class Gatherer:
    def __init__(self, model: nn.Module, blocks: list[Layer], *, finds_the_stream: bool) -> None:
        self.blocks, self.finds_the_stream = blocks, finds_the_stream
        self.is_transformers, self.n = bool(find_backbones(model)), ghost_count(model)
        self.ghost_tokens = len((record_of(model) or Record()).tokens)
        self.is_n_whole = isinstance(self.n, int) and not learned_in(model)
        self._calls: dict[int, _Call] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        self.sums: dict[tuple[Any, ...], Tensor] = {}  # a row of sums, and a row of counts
        self.reasons: dict[tuple[int, str], str] = {}  # why a block's states, ratio or attention were not measured
        self.was_called = False

    def hear(self, event: str, block: int, values: dict[str, Any]) -> None:
        thread = threading.get_ident()
        if event in ("begin", "end") or thread not in self._calls:
            self._calls[thread] = _Call(
                Stream(self.blocks, self._see, self.finds_the_stream), values if event == "begin" else {}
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

    def means(self) -> dict[tuple[int, str], dict[str, float]]:
        """Return the figures by block and by kind of tensor. This waits for the device."""
        totals: dict[tuple[int, str, str], Tensor] = defaultdict(lambda: torch.zeros(2))
        for (block, kind, names, _), rows in self.sums.items():
            for name, pair in zip(names, rows.cpu().T, strict=True):
                totals[block, kind, name] += pair
        found: dict[tuple[int, str], dict[str, float]] = defaultdict(dict)
        for (block, kind, name), (total, count) in totals.items():
            if count:
                found[block, kind][name] = (total / count).item()
        return dict(found)

    def _enter(self, call: _Call, block: int, values: dict[str, Any]) -> None:
        states = values.pop("states", None)
        call.stream.enter(block, states)
        if block >= 0:
            call.block, call.entries[block] = block, {name: x for name, x in values.items() if name != "first"}
            call.tokens = None if states is None or states.is_nested else states.shape

    def _leave(self, call: _Call, block: int, values: dict[str, Any]) -> None:
        if block >= 0:
            call.block = NO_BLOCK
            if values.get("twins") and self.finds_the_stream:
                raise ValueError(f"it returns two tensors, of which either or their sum may be the stream. {ADVICE}")
        call.stream.leave(block, values.get("states"))

    def _see(self, block: int, kind: str, states: Tensor) -> None:
        if states.is_nested:  # torch's encoder drops padding that way
            states = torch.nested.to_padded_tensor(states, 0.0)
            sequences = Sequences(states.any(-1), first_of(states.any(-1)))
        elif not compat.has_storage(states):
            raise ValueError("its states are sparse, or belong to a transform such as `vmap`.")
        else:
            has_tokens = states.ndim < 4
            states, sequences = self._in_rows(self._calls[threading.get_ident()], block, states)
            if not has_tokens:
                self.reasons[block, RATIO] = "its states are not [batch, tokens, width], so no token is the first."
        figures, lengths = by_sequence(states, sequences), sequences.lengths
        has_others = lengths > 1
        counts = {RATIO: has_others & (sequences.total(sequences.first.float()) > 0), "norm_spread": has_others}
        self._add(block, kind, figures, sequences, counts)

    def _attend(self, call: _Call, values: dict[str, Any]) -> None:
        if call.tokens is None or len(call.tokens) > 3:
            raise ValueError("its input is not [batch, tokens, width].")
        if not (self.is_n_whole or values["query"].shape[-1] != WIDEST):
            raise ValueError("its heads are too wide for one call of SDPA to show an n that is learned or not whole.")
        _, sequences = self._in_rows(call, call.block, values["query"].new_empty(()).expand(call.tokens))
        self._add(call.block, ATTENTION, shares(sequences, bool(self.n), **values), sequences, {})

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

    def _add(self, block: int, kind: str, figures: dict[str, Tensor], sequences: Sequences, counts: Any) -> None:
        is_there = sequences.lengths > 0
        figures[UNREADABLE] = (is_there ^ (is_there & sequences.is_readable)).float()
        counted = torch.stack([counts.get(name, is_there) for name in figures])
        rows = torch.stack([torch.stack([*figures.values()]).where(counted, 0).sum(-1), counted.sum(-1)])
        key = block, kind, tuple(figures), rows.device
        self.sums[key] = rows + self.sums[key] if key in self.sums else rows
