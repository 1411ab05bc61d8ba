import math

import pytest
import torch

from ghostprefix import softmax_one

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_equals_the_formula_on_any_axis(dim):
    x = torch.randn(3, 4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 3
    torch.testing.assert_close(softmax_one(x, dim), x.exp() / (1 + x.exp().sum(dim, keepdim=True)))
    assert torch.autograd.gradcheck(lambda x: softmax_one(x, dim), x.requires_grad_())


def test_is_not_shift_invariant():
    assert softmax_one(torch.full((3,), -10.0), 0).tolist() == pytest.approx([1 / (math.exp(10) + 3)] * 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_rows_have_finite_values_and_gradients(dtype):
    top = torch.finfo(dtype).max
    rows = [[top, top], [top, -top], [-top, -top], [-math.inf, -math.inf], [-math.inf, 0], [math.inf, 0]]
    x = torch.tensor(rows, dtype=dtype, requires_grad=True)
    y = softmax_one(x, -1)
    assert y.dtype == dtype
    assert y.tolist() == [[0.5, 0.5], [1, 0], [0, 0], [0, 0], [0, 0.5], [1, 0]]
    (y * torch.tensor([1, 2], dtype=dtype)).sum().backward()
    assert x.grad.isfinite().all()


def test_nan_is_not_hidden():
    assert softmax_one(torch.tensor([math.nan, 1.0]), 0).isnan().all()


def test_empty_and_integer_input():
    assert softmax_one(torch.empty(2, 0), -1).shape == (2, 0)
    with pytest.raises(TypeError, match="floating-point"):
        softmax_one(torch.arange(3), 0)


@pytest.mark.parametrize("n", [0.5, 1e-30, 7])
def test_any_n(n):
    x = torch.randn(3, 5, dtype=torch.float64) * 4
    torch.testing.assert_close(softmax_one(x, 0, n=n), x.exp() / (n + x.exp().sum(0)))
    with pytest.raises(ValueError, match="positive"):
        softmax_one(x, 0, n=-n)
