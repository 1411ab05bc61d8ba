"""Account for each softmax in a model of one's own: whether it has the ghost, and whether it should.

What the model does is seen from outside, and what it should do is the reference's opinion. Only the user's own word is
read from the hooks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..ghost import Inputs, borrowed, call, copy_of, detach_own, own_hooks, own_modules
from .reference.finding import Opinion, opinion_of
from .reference.swap import Site, SwapInOwnModel
from .reference.tape import Call, Tape

_STRONGEST_FIRST = Opinion.ATTENTION, Opinion.NONE, Opinion.CHOICE, Opinion.NO_VECTORS


@dataclass
class Entry:
    """What is known of one place that calls softmax."""

    has_ghost: bool
    opinion: Opinion
    word: bool | None  # the user's
    is_by_hand: bool

    @property
    def is_attention(self) -> bool:
        if self.word is not None:
            return self.word
        return self.has_ghost if self.opinion == Opinion.NONE else self.opinion == Opinion.ATTENTION


Account = dict[Site, Entry]


def swap_in(model: nn.Module, n: Any = 0, **options: Any) -> SwapInOwnModel:
    """Return the context in which a user's own modules attend with explicit softmax_n."""
    return SwapInOwnModel(model, {"": model} | own_modules(model), n, **options)


@contextmanager
def stock_copy(model: nn.Module) -> Iterator[None]:
    """Take the ghost off a user's own modules for the block, and leave no trace of the block in them."""
    with borrowed(model):
        detach_own(model)
        yield


def run_stock(model: nn.Module, inputs: Inputs, context: Any) -> Any:
    given = copy_of(inputs, model)
    with stock_copy(model), torch.no_grad(), context:
        return call(model, given)


def taped(model: nn.Module, inputs: Inputs) -> Tape:
    given = copy_of(inputs, model)
    with stock_copy(model), torch.no_grad(), Tape(model, swap_in(model).site) as tape:
        call(model, given)
    return tape


def account_of(model: nn.Module, inputs: Inputs) -> Account:
    """Return an entry for each softmax that a model runs on these inputs, in that order."""
    stock, by_kernel = _widths(model, inputs, stock_copy)
    actual = _widths(model, inputs, borrowed)[0] if own_hooks(model) else stock
    tape, calls = taped(model, inputs), defaultdict[Site, list[Call]](list)
    for each in tape.calls:
        calls[each.site].append(each)
    account = {}
    for site in [*stock, *(site for site in calls if site not in stock)]:
        opinions = {Opinion.ATTENTION} if site in by_kernel else {opinion_of(x, tape) for x in calls[site][-2:]}
        opinion = next((each for each in _STRONGEST_FIRST if each in opinions), Opinion.NONE)
        has_ghost = site in stock and actual.get(site, 0) > stock[site]
        account[site] = Entry(has_ghost, opinion, _word_on(model, site), site not in by_kernel)
    return account


def _widths(model: nn.Module, inputs: Inputs, state: Callable[[nn.Module], Any]) -> tuple[dict[Site, int], set[Site]]:
    """Return the length of each site's softmax, which the ghost adds to, and the sites that call a kernel."""
    widths: dict[Site, int] = {}

    def note(site: Site, weights: Tensor, dim: int) -> Tensor:
        widths[site] = max(widths.get(site, 0), weights.shape[dim] if weights.ndim else 1)
        return weights

    given, swap = copy_of(inputs, model), swap_in(model, change=note, by_hand=None)
    with state(model), torch.no_grad(), swap:
        call(model, given)
    return widths, swap.kernel_sites


def _word_on(model: nn.Module, site: Site) -> bool | None:
    """Return what the user has said of a site, in `is_attention` or by unwrapping its part."""
    path, lines = site
    hooks = own_hooks(model.get_submodule(path)).get(model.get_submodule(path))
    if hooks is None:
        return None
    return hooks.settled.get(lines[0] if lines else 1) if hooks.n else False
