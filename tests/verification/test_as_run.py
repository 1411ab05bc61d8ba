"""In half precision, rounding must not fail a right model, and one wrong token must not pass."""

import pytest
import torch

import ghostprefix
from ghostprefix.ghost import zero_tokens_in
from ghostprefix.saving.record import Record
from ghostprefix.verification import runs
from ghostprefix.verification.checks import Checker
from ghostprefix.verification.float64 import in_float64
from tests import flash, zoo
from tests.oracle import error, tokens

IDS = tokens(16)
HALF = [torch.bfloat16, torch.float16]


def as_run(model):
    return Checker(ghostprefix.wrap(model), runs.plain(IDS), Record()).as_run()


def chaotic(backend, dtype):
    """Its softmax is so sharp that the last bit of a query picks another key."""
    model = zoo.tiny("llama", backend=backend, attention_bias=True, num_hidden_layers=6)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 100
        layer.self_attn.k_proj.bias.data *= 30
        layer.self_attn.v_proj.weight.data *= 10
    return model.to(dtype)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_a_chaotic_model_passes_by_a_wide_margin(backend, dtype):
    check = as_run(model := chaotic(backend, dtype))
    with in_float64(model):
        exact = runs.run(model, runs.plain(IDS)).output
    assert error(runs.run(model, runs.plain(IDS)).output, exact) > 0.2
    assert check.passed and check.error < check.tolerance / 2 < 0.02


def lose_the_ghost(attention):
    def hide(module, args, kwargs):
        hidden = kwargs["hidden_states"]
        if hidden.dtype in HALF and zero_tokens_in(module) and hidden.shape[:2] == (1, 17):
            sees = torch.ones(17, 17, dtype=torch.bool).tril()
            sees[1 + 2, 0] = False
            kwargs["attention_mask"] = torch.where(sees, 0, -torch.inf).to(hidden)[None, None]

    attention.register_forward_pre_hook(hide, with_kwargs=True)


def spoil(module, token):
    def hook(module, args, output):
        states = output if torch.is_tensor(output) else output[0]
        if states.dtype in HALF and states.shape[1] >= 16:
            states[:, token - 16] *= 1.5

    module.register_forward_hook(hook)


FAULTS = {
    "lost ghost": lose_the_ghost,
    "output": lambda attention: spoil(attention, 2),
    "projection": lambda attention: spoil(attention.o_proj, 2),
}


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_wrong_token_in_half_precision_is_named(backend, dtype, fault):
    model = zoo.tiny("llama", backend=backend).to(dtype) if fault == "lost ghost" else chaotic(backend, dtype)
    FAULTS[fault](ghostprefix.wrap(model).model.layers[2].self_attn)
    check = as_run(model)
    assert not check.passed and check.detail == "differs on one row in model.layers.2, token 2"


@pytest.mark.parametrize("part", ["mlp.down_proj", "self_attn.o_proj"])
def test_an_overflow_is_named_and_fails_only_inside_attention(llama, part):
    llama.half().model.layers[2].get_submodule(part).weight.data *= 2e5
    check = as_run(llama)
    assert check.passed == ("mlp" in part)
    assert ("outside attention, before model.layers.3" if check.passed else "in model.layers.2") in check.detail


def test_that_fails_the_whole_report_and_no_other_row(llama):
    spoil(llama.bfloat16().model.layers[1].self_attn.v_proj, 15)
    report = ghostprefix.verify(llama)
    assert report.verdict == "failed" and [check.passed for check in report.checks] == [True] * 8 + [False]
    assert "model.layers.1, token" in report.checks[-1].detail


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])  # whose SDPA lacks the soft-capping that flash has
def test_flash_is_compared_with_a_back_end_that_the_stock_model_agrees_with(model_type, monkeypatch):
    flash.install(monkeypatch)
    capped = {"attn_logit_softcapping": 0.5, "sliding_window": 64} if model_type == "gemma2" else {}
    check = as_run(flash.on_backend(zoo.tiny(model_type, **capped).float()))
    assert check.passed and not check.detail
