"""Find the blocks of any model."""

import re
from collections.abc import Iterator, Sequence

from torch import nn

from ..errors import InputError, UnsupportedModelError
from ..ghost import Layer, is_own, layers_of

LISTS = (nn.ModuleList, nn.ModuleDict)  # which are never called
Named = Sequence[nn.Module | str] | nn.Module | str | None
ADVICE = "Pass as `blocks` the modules whose outputs to measure."


def blocks_of(model: nn.Module, named: Named = None) -> list[Layer]:
    """Return a model's blocks, or those that the user has named: modules, their paths, or a list that holds them.

    In a model of one's own, they are the entries that have parts in its outermost lists, or else among its children.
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
    """Return the modules that stand for this one in a call: itself, or what a list holds."""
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
    """Return whether this holds blocks. A list of unlike parts, such as an attention and an MLP, is one block."""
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
