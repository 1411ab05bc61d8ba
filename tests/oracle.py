"""softmax_n written as its formula, sharing no code with the package, and the comparison against it."""

import copy
import itertools
from functools import partial

import torch
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import ghostprefix

TOLERANCE = 1e-5  # of the largest value; even in float64, models round to float32 in norms and softmax
_NAMES = itertools.count(100)


def _attend(n, module, query, key, value, attention_mask, scaling=None, **_):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.double().mT * (scaling or query.shape[-1] ** -0.5)
    if attention_mask is not None:
        scores = scores + attention_mask[..., : key.shape[-2]]
    n = n(module) if callable(n) else n
    weights = scores.exp() / (n + scores.exp().sum(-1, keepdim=True)).clamp(min=1e-300)  # n may be 0
    return (weights @ value.double()).transpose(1, 2).to(query.dtype).contiguous(), weights.to(query.dtype)


for count in (1, 2, 3):
    AttentionInterface.register(f"formula_{count}", partial(_attend, count))
    AttentionMaskInterface.register(f"formula_{count}", eager_mask)


def explicit(model, n=1, *, part=""):
    """A copy of a stock model that computes softmax_n by the formula. `n` may be a function of the attention module."""
    model = copy.deepcopy(model)
    if callable(n) or n not in (1, 2, 3):
        AttentionInterface.register(name := f"formula_{next(_NAMES)}", partial(_attend, n))
        AttentionMaskInterface.register(name, eager_mask)
    else:
        name = f"formula_{n}"
    (getattr(model.config, part) if part else model.config)._attn_implementation = name
    return model


class Formula(torch.overrides.TorchFunctionMode):
    """Computes softmax_n in float64 for each softmax over a square of scores, in any type's eager attention."""

    def __init__(self, n):
        super().__init__()
        self.log_n = torch.tensor(float(n)).log()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_softmax = func in (torch.softmax, torch.Tensor.softmax, torch.nn.functional.softmax)
        if not is_softmax or args[0].ndim < 3 or args[0].shape[-1] != args[0].shape[-2]:
            return func(*args, **kwargs or {})
        log_denominator = torch.logaddexp(self.log_n, args[0].double().logsumexp(-1, keepdim=True))
        return (args[0] - log_denominator).exp().to(args[0].dtype)


def error(actual, expected):
    """The worst relative difference over two nests of tensors. NaN and a wrong shape count as infinite."""
    worst = 0.0
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        a, b = torch.as_tensor(a).detach().double(), torch.as_tensor(b).detach().double()
        if a.shape != b.shape or not (a - b).isfinite().all():
            return float("inf")
        worst = max(worst, ((a - b).abs().max() / b.abs().max().clamp(min=1e-3)).item())
    return worst


def assert_exact(stock, run, *, n=1, tolerance=TOLERANCE):
    """`run(model)` gives the formula's result when wrapped, and a clearly different one when stock."""
    expected = run(explicit(stock, n))
    assert error(run(ghostprefix.wrap(copy.deepcopy(stock), n=n)), expected) <= tolerance
    control = error(run(copy.deepcopy(stock)), expected)
    if control == float("inf"):  # in float64, stock eager attention gives NaN on left padding
        control = error(run(copy.deepcopy(stock).float()), expected)
    assert 20 * tolerance < control < float("inf")


def tokens(*shape, seed=0):
    return torch.randint(3, 96, shape, generator=torch.Generator().manual_seed(seed))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
