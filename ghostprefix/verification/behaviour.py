"""Test that the ghost matters at each attention of a model of one's own, and lets its heads go quiet.

A model can equal the reference and still fail here, if the code round its softmax undoes softmax_n in both.
"""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn

from ..ghost import Inputs, borrowed
from .account import run_stock, taped
from .reference.lowering import reach_the_output_twice, stay_loud
from .reference.swap import Change, Site
from .report import Check, place, within

# Runs the reference with a change to each attention's weights, takes gradients, and returns the output.
Reference = Callable[[Change], Tensor]
_NOTHING = 0.005  # of the effect of n, beside that of scaling each weight at random


def behaviour(model: nn.Module, inputs: Inputs, sites: Collection[Site], reference: Reference) -> list[Check]:
    """Return the checks of the sites that have the ghost. Each one's error is the number of sites that fail it."""
    with borrowed(model):
        _move_weights_off_zero(model)
        deaf, sinks = _effects_of_n(sites, reference)
        calls = [each for each in taped(model, inputs).calls if each.site in sites]
        run = partial(run_stock, model, inputs)
        faults = {
            "n matters": (deaf, "the ghost is cancelled in"),
            "one sink": (sinks, "there is a sink already in"),
            "heads can go quiet": ([x.site for x in stay_loud(calls, run)], "lower scores change nothing in"),
            "one softmax": ([x.site for x in reach_the_output_twice(calls, run)], "a second path reads the scores of"),
        }
    return [
        within(name, len(set(failed)), fault=f"{fault} {place(model, failed[0])}" if failed else "")
        for name, (failed, fault) in faults.items()
    ]


def _move_weights_off_zero(model: nn.Module) -> None:
    """Add noise to copies of the weights that start at zero, behind which no head would have an effect."""
    for module in (each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)):
        for name, weight in list(module.named_parameters(recurse=False)):
            if not weight.any() or getattr(module, "padding_idx", None) is not None:
                noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))
                setattr(module, name, nn.Parameter(weight.detach() + 0.02 * noise.to(weight)))


def _effects_of_n(sites: Collection[Site], reference: Reference) -> tuple[list[Site], list[Site]]:
    """Return the sites on whose n the output does not depend, and those with an entry that adds nothing to it."""
    effects: dict[Site, Tensor] = {}  # squared: that of n, which scales whole rows, and that of the weights one by one
    sinks: list[Site] = []

    def measure(site: Site, weights: Tensor, dim: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            terms, taken = (x.movedim(dim, -1).reshape(-1, weights.shape[dim]) for x in (gradient * weights, weights))
            terms = terms.nan_to_num()
            effects[site] = torch.stack([terms.sum(-1).square().sum(), terms.square().sum()]) + effects.get(site, 0)
            if ((taken[terms.any(1)] > 1e-30).any(0) & ~terms.any(0)).any():
                sinks.append(site)

    def watch(site: Site, weights: Tensor, dim: int) -> Tensor:
        if weights.requires_grad and site in sites:
            weights.register_hook(partial(measure, site, weights.detach(), dim))
        return weights

    expected = reference(watch)
    for site in (site for site in sites if site not in effects):  # no gradient reaches it
        changed = (reference(partial(_scaled, site, by_row)) for by_row in (True, False))
        effects[site] = torch.stack([(output - expected).nan_to_num().square().sum() for output in changed])
    return [site for site in sites if effects[site][0] < _NOTHING**2 * effects[site][1]], sinks


def _scaled(chosen: Site, by_row: bool, site: Site, weights: Tensor, dim: int) -> Tensor:
    scales = 0.5 + 0.5 * torch.rand(weights.shape, generator=torch.Generator().manual_seed(0)).to(weights)
    return weights * (scales.narrow(dim, 0, 1) if by_row else scales) if site == chosen else weights
