"""Change a linear map by least squares, given a sample of its inputs."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...models.precision import in_double
from ...models.structure import weight_of

# In units of a typical input's mean square. Corrections are held back hard, because each layer would otherwise
# fit the noise that the layers before it left. A constant is an exact target, and needs little.
_CORRECTION_RIDGE = 5.0
_CONSTANT_RIDGE = 0.015


class Sample:
    """Inputs [B, T, width], and how much each token counts: [B, T], 1 for an ordinary token."""

    def __init__(self, inputs: Tensor, importance: Tensor) -> None:
        self.inputs, self.importance = inputs, importance
        self._roots: dict[float, Tensor] = {}

    def mean(self, values: Tensor) -> Tensor:
        return values[self.importance == 1].mean(0)

    def solve(self, targets: Tensor, ridge: float) -> Tensor:
        """The matrix [outputs, inputs] that best takes the inputs to `targets`."""
        moments = self.inputs.flatten(0, 1).T @ (targets * self.importance[..., None].square()).flatten(0, 1)
        return torch.cholesky_solve(in_double(moments), self.root(ridge)).T.float().to(moments.device)

    def root(self, ridge: float) -> Tensor:
        """Return the Cholesky factor of Xᵀ X + λ I."""
        if ridge not in self._roots:
            gram = in_double(self._gram)
            # The second term keeps it positive definite, in spite of rounding and of dead inputs.
            gram.diagonal().add_(ridge * gram.diagonal().median() + 1e-5 * gram.diagonal() + 1e-12)
            self._roots[ridge] = torch.linalg.cholesky(gram)
        return self._roots[ridge]

    @cached_property
    def unit(self) -> Tensor:
        """A row whose product with any input is close to 1, which stands in for a bias."""
        return self.solve(torch.ones_like(self.inputs[..., :1]), _CONSTANT_RIDGE)[0]

    @cached_property
    def _gram(self) -> Tensor:
        rows = (self.inputs * self.importance[..., None]).flatten(0, 1)
        return rows.T @ rows


class Editor:
    """With a `rank`, the whole change stays one that a LoRA adapter of that rank can hold."""

    def __init__(self, linear: Any, sample: Sample, rank: int | None) -> None:
        self.linear, self.sample, self.rank = linear, sample, rank
        self.original = None if rank is None else weight_of(linear).clone()

    @property
    def has_bias(self) -> bool:
        return self.rank is None and self.linear.bias is not None

    def output(self) -> Tensor:
        return self.linear(self.sample.inputs)

    def change(self, *, matrix: Tensor | float = 0.0, constant: Tensor | None = None) -> None:
        weight = weight_of(self.linear)
        weight += matrix
        if constant is not None and self.has_bias:
            self.linear.bias += constant
        elif constant is not None:
            weight += constant[:, None] * self.sample.unit
        if self.original is not None and self.rank is not None:
            delta = weight - self.original
            effect = delta @ self.sample.root(_CONSTANT_RIDGE).float().to(delta.device)
            basis = torch.svd_lowrank(effect, min(2 * self.rank, *effect.shape), niter=4)[0][:, : self.rank]
            weight.copy_(self.original + basis @ (basis.T @ delta))

    def add_constant(self, constant: Tensor) -> Tensor:
        """Returns what that adds to the output."""
        if self.rank is None:  # a product with one row, in place of two with the whole matrix
            self.change(constant=constant)
            return constant if self.has_bias else constant * (self.sample.inputs @ self.sample.unit[:, None])
        before = weight_of(self.linear).clone()
        self.change(constant=constant)
        return self.sample.inputs @ (weight_of(self.linear) - before).T

    def correct(self, errors: Tensor, *, with_constant: bool) -> None:
        """Add as much of `errors` to the output as the inputs predict."""
        constant = self.sample.mean(errors) if with_constant else None
        if constant is not None:
            errors = errors - constant * (1 if self.has_bias else self.sample.inputs @ self.sample.unit[:, None])
        self.change(matrix=self.sample.solve(errors, _CORRECTION_RIDGE), constant=constant)

    def single_out(self, chosen: Tensor, errors: Tensor) -> None:
        """Add `errors` to the output for the few `chosen` tokens, and as little as can be for the others."""
        self.change(matrix=self.sample.solve(errors * chosen[..., None], _CONSTANT_RIDGE))
