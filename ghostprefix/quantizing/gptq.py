"""Round weights to 8 bits so that the products change least: GPTQ (Frantar et al.), with a step for each row.

An x86 without VNNI adds the products of two neighbouring inputs in 16 bits. So that this never saturates, the sum of
two neighbouring weights must fit in a byte too. That costs under half a bit, where ONNX Runtime's own remedy costs one.
"""

import torch
import torch.nn.functional as F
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
    pairs = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    step, order = step_of(weight).maximum(step_of(pairs)), products.diagonal().argsort(descending=True)
    places = order.argsort()
    neighbours = places[(order ^ 1).clamp(max=len(order) - 1)].tolist()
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
            taken = levels[neighbours[column]] * (neighbours[column] < column)
            levels[column] = wanted.round().clamp(-TOP - taken.clamp(max=0), TOP - taken.clamp(min=0))
            errors[column - start] = wanted - levels[column]
        levels[end:].addmm_(shares[start:end, end:].T, errors, alpha=-1)
    return (levels[places].T * step[:, None]).contiguous(), step
