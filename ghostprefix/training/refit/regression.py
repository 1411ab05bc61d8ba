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
        """Return the matrix [outputs, inputs] that best takes the inputs X to `targets` Y: Yᵀ X (Xᵀ X + Λ)⁻¹."""
        targets, rows = (targets * self.importance[..., None]).flatten(0, 1), self._rows
        if self._is_wide:  # the same, as Yᵀ (X Λ⁻¹ Xᵀ + I)⁻¹ X Λ⁻¹
            mix = torch.cholesky_solve(in_double(targets), self._root(ridge))
            return (mix.T @ in_double(rows) / self._ridges(ridge)).float().to(rows.device)
        return torch.cholesky_solve(in_double(rows.T @ targets), self._root(ridge)).T.float().to(rows.device)

    def effect(self, change: Tensor, ridge: float) -> Tensor:
        """Return an E with E Eᵀ = C (Xᵀ X + Λ) Cᵀ, whose singular vectors are where the change C matters most."""
        if self._is_wide:
            return torch.cat([change @ self._rows.T, change * self._ridges(ridge).sqrt().to(change)], 1)
        return change @ self._root(ridge).to(change)

    @cached_property
    def unit(self) -> Tensor:
        """A row whose product with any input is close to 1, which stands in for a bias."""
        return self.solve(torch.ones_like(self.inputs[..., :1]), _CONSTANT_RIDGE)[0]

    def _ridges(self, ridge: float) -> Tensor:
        """Return Λ. The second term keeps the matrix positive definite, in spite of rounding and of dead inputs."""
        squares = in_double(self._rows.square().sum(0))
        return ridge * squares.median() + 1e-5 * squares + 1e-12

    def _root(self, ridge: float) -> Tensor:
        """Return the Cholesky factor of the matrix that `solve` inverts."""
        if ridge not in self._roots:
            if self._is_wide:
                scaled = in_double(self._rows) * self._ridges(ridge).rsqrt()
                matrix = scaled @ scaled.T
            else:
                matrix = in_double(self._gram)
            matrix.diagonal().add_(1 if self._is_wide else self._ridges(ridge))
            self._roots[ridge] = torch.linalg.cholesky(matrix)
        return self._roots[ridge]

    @property
    def _is_wide(self) -> bool:
        """Whether there are fewer tokens than inputs, as in a large model's MLP. Their matrix is then the smaller."""
        return self.importance.numel() < self.inputs.shape[-1]

    @cached_property
    def _rows(self) -> Tensor:
        return (self.inputs * self.importance[..., None]).flatten(0, 1)

    @cached_property
    def _gram(self) -> Tensor:
        return self._rows.T @ self._rows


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
            effect = self.sample.effect(delta, _CONSTANT_RIDGE)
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
