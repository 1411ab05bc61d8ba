"""Find the blocks of any model, and watch its attention."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..ghost import Layer, hooks_in, is_own, layers_of, own_counts, paused, zero_tokens_by_name
from ..reference.swap import Observer, explicit_attention, explicit_softmax

_LISTS = (nn.ModuleList, nn.ModuleDict)  # which are never called


def blocks_of(model: nn.Module) -> list[Layer]:
    """Return a model's blocks.

    In a model of one's own, those are the modules with parts in its outermost lists, or else among its children.
    """
    if not is_own(model):
        return layers_of(model)
    found = list(_listed(model, "")) or [item for item in model.named_children() if _has_parts(item[1])]
    return [Layer(name, block, _attentions_in(block)) for name, block in found]


def _listed(parent: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        is_stack = isinstance(child, nn.Sequential) and all(map(_has_parts, child))
        if isinstance(parent, nn.ModuleList | nn.Sequential) and _has_parts(child) and not is_stack:
            yield path + name, child
        else:
            yield from _listed(child, f"{path}{name}.")


def _has_parts(module: nn.Module) -> bool:
    return not isinstance(module, _LISTS) and any(True for child in module.children() for _ in child.parameters())


def _attentions_in(block: nn.Module) -> dict[str, nn.Module]:
    return {name: part for name, part in block.named_children() if re.search("Attention|Attn", type(part).__name__)}


def ghost_columns(model: nn.Module) -> dict[str, int]:
    """Return, by attention module, how many of the columns that `observing` shows are the ghost's."""
    return {name: 1 for name, _ in model.named_modules()} if is_own(model) else zero_tokens_by_name(model)


@contextmanager
def observing(model: nn.Module, observer: Observer) -> Iterator[None]:
    """Show `observer` each attention's weights as the model is now, with the ghost's columns first."""
    if not is_own(model):
        with explicit_softmax(model, 0, observer):
            yield
        return
    counts = own_counts(model)

    def with_the_rest(name: str, scores: Tensor, weights: Tensor) -> None:
        n = counts.get(model.get_submodule(name), 0)
        rest = (1 - weights.sum(-1, keepdim=True)).clamp(min=0) * (isinstance(n, Tensor) or n > 0)
        observer(name, scores, torch.cat([rest, weights], -1))

    with paused(hooks_in(model)), explicit_attention(model, counts, with_the_rest):
        yield
