"""Find the blocks of any model, and the residual stream after each, also where the block's parent adds the residual."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import InputError, UnsupportedModelError
from ..ghost import Layer, is_own, layers_of

LISTS = (nn.ModuleList, nn.ModuleDict)  # which are never called
Named = Sequence[nn.Module | str] | nn.Module | str | None
ADVICE = "Pass as `blocks` the modules whose outputs to measure."


OWN, HANDED_ON = "own output", "handed on"
NO_BLOCK, PARENT = -1, -2  # in place of a block's number: a module beside the blocks, and the one that calls them
NO_STATES = f"it gave no hidden states, or was not called as a module. {ADVICE}"
_NORMALISED = 1e-2  # the spread of the tokens' norms, below which a norm has just been applied


def blocks_of(model: nn.Module, named: Named = None) -> list[Layer]:
    """Return a model's blocks, or those that the user has named as modules, as paths, or by their list.

    In a user's own model, they are the entries of its outermost lists that have submodules with weights. If it has no
    such list, they are those among its children.
    """
    if named is not None:
        found = _named(model, named)
    elif not is_own(model):
        return layers_of(model)
    else:
        found = list(_listed(model, "")) or [item for item in model.named_children() if _is_block(item[1])]
    if not found:
        raise UnsupportedModelError(f"{type(model).__name__} has no blocks in a list. {ADVICE}")
    return [Layer(name, block, _attentions_in(block)) for name, block in found]


def parts_of(module: nn.Module) -> list[nn.Module]:
    """Return the module itself, or if it is a list, which is never called, the modules in it."""
    return [part for child in module.children() for part in parts_of(child)] if isinstance(module, LISTS) else [module]


def _named(model: nn.Module, named: Named) -> list[tuple[str, nn.Module]]:
    paths, by_path = {module: path for path, module in model.named_modules()}, dict(model.named_modules())
    if isinstance(named, str | nn.Module):
        whole = by_path.get(named, named) if isinstance(named, str) else named
        named = [*whole.children()] if isinstance(whole, (*LISTS, nn.Sequential)) else [whole]
    modules = [by_path.get(each, each) if isinstance(each, str) else each for each in named or ()]
    for module in modules:
        if module not in paths:
            raise InputError(f"`blocks` names {module!r:.80}, which is no part of this {type(model).__name__}.")
    return [(paths[module], module) for module in modules if isinstance(module, nn.Module)]


def _listed(parent: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    holds_blocks = isinstance(parent, nn.ModuleList | nn.Sequential) or _is_stack(parent)
    for name, child in parent.named_children():
        if holds_blocks and _has_parts(child) and not _is_stack(child):
            yield path + name, child
        else:
            yield from _listed(child, f"{path}{name}.")


def _is_stack(module: nn.Module) -> bool:
    """Return whether a module is a list of blocks. A list of an attention and an MLP is itself one block."""
    children = list(module.children())
    if isinstance(module, nn.ModuleList):
        return len({type(child) for child in children}) == 1 and all(map(_has_parts, children))
    return isinstance(module, nn.Sequential | nn.ModuleDict) and all(map(_is_block, children))


def _is_block(module: nn.Module) -> bool:
    return not isinstance(module, LISTS) and _has_parts(module)


def _has_parts(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _attentions_in(block: nn.Module) -> dict[str, nn.Module]:
    return {name: part for name, part in block.named_children() if re.search("Attention|Attn", type(part).__name__)}


def modules_to_watch(model: nn.Module, blocks: list[Layer], *, finds_the_stream: bool) -> dict[nn.Module, int]:
    """Return the modules to hook to follow the residual stream, each with the number of its block."""
    watched = {part: index for index, block in enumerate(blocks) for part in parts_of(block.module)}
    for block in (block for block in blocks if finds_the_stream or isinstance(block.module, LISTS)):
        parent = _parent_of(model, block)
        if not isinstance(parent, nn.Sequential):  # which adds nothing
            watched = {part: NO_BLOCK for child in parent.children() for part in parts_of(child)} | watched
            watched[parent] = PARENT
    return {module: block for module, block in watched.items() if not isinstance(module, torch.jit.ScriptModule)}


def _parent_of(model: nn.Module, block: Layer) -> nn.Module:
    path = block.name.split(".")
    ancestors = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
    return next((each for each in ancestors if not isinstance(each, LISTS)), model)


@dataclass
class Stream:
    """Passes `see` each block's own output, and the next tensor of that shape that its parent hands on."""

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
                self._last = block, states, version_of_tensor(states)

    def _hand_on(self, states: Tensor | None, *, is_final: bool) -> None:
        if self._last and states is not None and states.shape == self._last[1].shape:
            (block, output, version), self._last = self._last, None
            if self._is_a_list(block) or states is not output or version_of_tensor(states) != version:
                self.see(block, HANDED_ON, states)
        elif is_final:
            self._last = None

    def _is_a_list(self, block: int) -> bool:
        return isinstance(self.blocks[block].module, LISTS)


def streams_of(blocks: list[Layer], figures: Mapping[tuple[int, str], Mapping[str, float]]) -> dict[int, str]:
    """Return for each block that was seen which tensor is the stream: `OWN`, `HANDED_ON`, or else why neither is."""
    chosen: dict[int, str] = {}
    stacks = [block.name.rpartition(".")[0] for block in blocks]
    for index in sorted({index for index, kind in figures if kind in (OWN, HANDED_ON)}):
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


def version_of_tensor(tensor: Tensor) -> int:
    """Return how often a tensor has been written in place. Inference mode does not count."""
    return 0 if tensor.is_inference() else tensor._version
