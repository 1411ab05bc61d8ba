"""Attention made of random parts is exact or refused, no router is touched, and `verify` passes no wrong model."""

import copy

import pytest
import torch

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.ghost.custom import judging
from tests import parts
from tests.oracle import error

X, LONGER = (torch.randn(2, length, 16, generator=torch.Generator().manual_seed(length)).double() for length in (5, 7))


def seeds(few, many):
    return [
        seed if seed < few else pytest.param(seed, marks=[pytest.mark.slow, pytest.mark.sweep]) for seed in range(many)
    ]


@pytest.mark.parametrize("seed", seeds(10, 400))
def test_attention_is_exact_and_routers_stay_stock(seed):
    model, _ = parts.random_model(seed)
    oracle, stock = copy.deepcopy(model), model(LONGER)
    for layer in oracle:
        layer.n = 1.5
    ghostprefix.wrap(model, n=1.5, inputs=X)
    assert error(model(LONGER), oracle(LONGER)) < 1e-10 < 1e-3 < error(stock, oracle(LONGER)), model
    report = ghostprefix.verify(model, inputs=LONGER)
    assert report.passed and sorted(each.ghost for each in report.softmaxes) == [False, True, True], (report, model)


@pytest.mark.parametrize("seed", seeds(len(parts.TRAPS), 300))
def test_a_trap_is_refused_and_fails_verify_if_it_is_not(seed, monkeypatch):
    model, trapped = parts.random_model(seed, [*parts.TRAPS][seed % len(parts.TRAPS)])
    with pytest.raises(UnsupportedModelError, match=rf"{[*model].index(trapped)} \(Attention\) .* line \d+"):
        ghostprefix.wrap(model, inputs=X)

    def careless(softmax, *_):
        return judging.Verdict(softmax.operation == "_softmax" and softmax.caller.hooks.class_name == "Attention")

    monkeypatch.setattr(judging, "_verdict_by_hand", careless)
    report = ghostprefix.verify(model, inputs=X)
    assert report.verdict == "failed", (report, model)
