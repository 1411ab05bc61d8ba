"""Find the residual stream after each block, also where the block's parent adds the residual.

A block's own output is seen, and so is the next tensor of its shape that the parent hands to a module or returns.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .. import compat
from ..ghost import Layer
from .blocks import ADVICE, LISTS, parts_of

OWN, HANDED_ON = "own output", "handed on"
NO_BLOCK, PARENT = -1, -2  # in place of a block's number: a module beside the blocks, and the one that calls them
NO_STATES = f"it gave no hidden states, or was not called as a module. {ADVICE}"
_NORMALISED = 1e-2  # the spread of the tokens' norms, below which a norm has just been applied


def first_states(nested: Any) -> Tensor | None:
    """Return the hidden states among a module's arguments or outputs."""
    items = nested.values() if isinstance(nested, Mapping) else nested if isinstance(nested, tuple | list) else [nested]
    for item in items:
        found = first_states(item) if isinstance(item, tuple | list | Mapping) else item
        if isinstance(found, Tensor) and found.is_floating_point() and found.ndim > 1:
            return found
    return None


def modules_to_watch(model: nn.Module, blocks: list[Layer], *, finds_the_stream: bool) -> dict[nn.Module, int]:
    """Return the modules whose calls `Stream` must hear of, each with the number of its block."""
    watched = {part: index for index, block in enumerate(blocks) for part in parts_of(block.module)}
    for block in (block for block in blocks if finds_the_stream or isinstance(block.module, LISTS)):
        if not isinstance(parent := _parent_of(model, block), nn.Sequential):  # which adds nothing
            watched = {part: NO_BLOCK for child in parent.children() for part in parts_of(child)} | watched
            watched[parent] = PARENT
    return {module: block for module, block in watched.items() if not compat.is_scripted(module)}


def _parent_of(model: nn.Module, block: Layer) -> nn.Module:
    path = block.name.split(".")
    ancestors = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
    return next((each for each in ancestors if not isinstance(each, LISTS)), model)


@dataclass
class Stream:
    """Calls `see(block, OWN or HANDED_ON, states)`, as it is told what goes into modules and what comes out."""

    blocks: list[Layer]
    see: Callable[[int, str, Tensor], None]
    finds_the_stream: bool  # or else a block's own output is all that counts
    _last: tuple[int, Tensor, int] | None = None  # the block that ran last, its output, and that one's version

    def enter(self, block: int, states: Tensor | None) -> None:
        if self._last and block != PARENT and (block != self._last[0] or not self._is_a_list(block)):
            self._hand_on(states, is_final=block != NO_BLOCK)

    def leave(self, block: int, states: Tensor | None) -> None:
        if block == PARENT:
            self._hand_on(states, is_final=True)
        elif block != NO_BLOCK and states is not None:
            if not self._is_a_list(block):
                self.see(block, OWN, states)
            if (self.finds_the_stream or self._is_a_list(block)) and not states.is_nested:
                self._last = block, states, compat.version_of_tensor(states)

    def _hand_on(self, states: Tensor | None, *, is_final: bool) -> None:
        last = self._last
        fits = last is not None and states is not None and states.shape == last[1].shape
        self._last = None if fits or is_final else last
        if (
            fits
            and last
            and states is not None
            and (self._is_a_list(last[0]) or not compat.is_unchanged(states, *last[1:]))
        ):
            self.see(last[0], HANDED_ON, states)

    def _is_a_list(self, block: int) -> bool:
        return isinstance(self.blocks[block].module, LISTS)


def choose(blocks: list[Layer], figures: Mapping[tuple[int, str], Mapping[str, float]]) -> dict[int, str]:
    """Return for each block that was seen which tensor is the stream: `OWN`, `HANDED_ON`, or else why neither is."""
    chosen: dict[int, str] = {}
    stacks = [block.name.rpartition(".")[0] for block in blocks]
    for index in sorted({index for index, _ in figures}):
        own, handed_on = figures.get((index, OWN)), figures.get((index, HANDED_ON))
        is_last = stacks[index + 1 : index + 2] != [stacks[index]]
        # A norm that is a function, and no module, hides what went into it.
        is_hidden = handed_on is not None and handed_on.get("norm_spread", 1) < _NORMALISED
        earlier = chosen.get(index - 1) if index and stacks[index - 1] == stacks[index] else None
        # After the last block, that is the model's final norm, unless the same has hidden the stream before.
        ends_the_stream = is_last and (earlier == OWN or (is_hidden and earlier in (None, HANDED_ON)))
        if own and (handed_on in (None, own) or ends_the_stream):
            chosen[index] = OWN
        elif is_hidden and own:
            chosen[index] = f"its parent normalises the stream before any module sees it. {ADVICE}"
        else:
            chosen[index] = HANDED_ON
    return chosen
