"""Round weights to 8 bits so that the products change least: GPTQ (Frantar et al.), with a step for each row."""

import torch
from torch import Tensor

TOP = 127
_DAMPING = 0.01  # of the mean input's square
_COLUMNS = 64  # whose errors are passed on together


def step_of(weight: Tensor) -> Tensor:
    """Return each row's 8-bit step. It is never so small that a bias, which counts in it, would overflow."""
    peaks = weight.abs().amax(1)
    return peaks.clamp(min=max(1e-4 * peaks.max().item(), 1e-8)) / TOP


def rounded(weight: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rounded weights and their step. `products` is XᵀX over the inputs that the map will get.

    Each column's error is made up for by the columns that are not yet rounded.
    """
    step, order = step_of(weight), products.diagonal().argsort(descending=True)
    products = products[order][:, order].double()
    products.diagonal().add_(_DAMPING * products.diagonal().mean() + 1e-30)
    shares = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(products)), upper=True)
    shares = (shares / shares.diagonal()[:, None]).float()
    levels = (weight / step[:, None]).T[order].contiguous()  # a column in each row
    for start in range(0, len(levels), _COLUMNS):
        end = min(start + _COLUMNS, len(levels))
        errors = torch.empty_like(levels[start:end])
        for column in range(start, end):
            wanted = levels[column] - shares[start:column, column] @ errors[: column - start]
            levels[column] = wanted.round().clamp(-TOP, TOP)
            errors[column - start] = wanted - levels[column]
        levels[end:].addmm_(shares[start:end, end:].T, errors, alpha=-1)
    return (levels[order.argsort()].T * step[:, None]).contiguous(), step
