import json

import pytest
import torch

import ghostprefix
from ghostprefix.ghost import attaching, slot
from ghostprefix.ghost.transformers.fast.cache import CopyFreeCache
from ghostprefix.loading import loader as memory
from ghostprefix.verification import checks
from ghostprefix.verification.float64 import in_float64
from ghostprefix.verification.reference import swap
from ghostprefix.verification.report import Check, Report
from tests import flash, zoo
from tests.oracle import error, gradients, tokens


def failures(report):
    assert not report.passed
    return {check.name: check.detail for check in report.checks if not check.passed}


def test_passes(stock):
    report = ghostprefix.verify(stock.float())
    assert report.passed, report
    assert [check.name for check in report.checks][:-1] == [
        *("zero slot", "attention weights", "logits", "gradients", "padding", "packing", "cached decoding"),
        "control: stock softmax",
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_proved_in_float64_and_reported_as_run(llama, dtype):
    report = ghostprefix.verify(llama.to(dtype), n=3)
    assert report.passed and report.n == 3
    assert report.checks[2].error < 1e-12 < 1e-4 < report.checks[-1].error


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("interrupt_at", [None, 1, 4, 9])
def test_leaves_the_model_as_it_was(llama, wrapped, interrupt_at):
    model = llama.bfloat16().train()
    calls = []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt

    model.model.layers[2].mlp.register_forward_hook(interrupt)
    if wrapped:
        ghostprefix.wrap(model)
    before, random_state = zoo.fingerprint(model), torch.get_rng_state()
    if interrupt_at:
        with pytest.raises(KeyboardInterrupt):
            ghostprefix.verify(model)
    else:
        assert ghostprefix.verify(model).passed
    assert zoo.fingerprint(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)


def test_float64_mode_equals_a_float64_copy():
    model = zoo.tiny("gpt2").bfloat16()
    with in_float64(model), torch.no_grad():
        actual = model(tokens(1, 9)).logits
    assert not gradients(model)
    assert error(actual, model.double()(tokens(1, 9)).logits) < 1e-12


def test_catches_a_leaked_bias(llama, monkeypatch):
    update = slot.GhostCache.update

    def leak_in_layer_2(self, keys, values, layer, *args, **kwargs):
        zeroed_keys, zeroed_values = update(self, keys, values, layer, *args, **kwargs)
        return zeroed_keys, values if layer == 2 and values.shape == zeroed_values.shape else zeroed_values

    monkeypatch.setattr(slot.GhostCache, "update", leak_in_layer_2)
    assert failures(ghostprefix.verify(llama))["logits"] == "first diverges in model.layers.2"


def test_catches_a_masked_out_ghost(llama, monkeypatch):
    reveal = slot.ZeroToken.reveal

    def hide(self, attention, hidden, kwargs, ghost):
        reveal(self, attention, hidden, kwargs, ghost)
        mask = kwargs["attention_mask"]
        mask[..., ghost.rows :, : ghost.keys] = -torch.inf if mask.is_floating_point() else 0

    monkeypatch.setattr(slot.ZeroToken, "reveal", hide)
    assert {"padding", "packing"} <= failures(ghostprefix.verify(llama)).keys()


def test_catches_two_ghosts(llama, monkeypatch):
    monkeypatch.setattr("ghostprefix.saving.installing.ghost_count", lambda model: 1)
    for layer in ghostprefix.ghost.layers_of(llama):
        attaching._attach_to_layer(layer, dict.fromkeys(layer.attentions.values(), 2), learns=False)
    assert failures(ghostprefix.verify(llama))["logits"] == "first diverges in model.layers.0"


def test_catches_a_softmax_1_that_forgets_to_shift_the_one(llama, monkeypatch):
    def shifted(x, dim, n):
        numerator = (x - x.amax(dim, keepdim=True)).exp()
        return numerator / (n + numerator.sum(dim, keepdim=True))

    monkeypatch.setattr(swap, "softmax_n", shifted)
    assert {"attention weights", "logits", "gradients"} <= failures(ghostprefix.verify(llama)).keys()


def test_catches_a_fault_in_gradients_alone(llama, monkeypatch):
    update = slot.GhostCache.update
    monkeypatch.setattr(slot.GhostCache, "update", lambda s, k, *rest, **kw: update(s, k.detach(), *rest, **kw))
    assert list(failures(ghostprefix.verify(llama))) == ["gradients"]


def test_checks_the_users_own_hooks(llama):
    ghostprefix.wrap(llama)
    llama.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"hidden_states": kwargs["hidden_states"] + 0.1}), with_kwargs=True
    )
    assert failures(ghostprefix.verify(llama))["zero slot"] == "first not zero in model.layers.1"


def test_nan_is_a_failure_and_null_in_json(llama):
    llama.model.layers[3].mlp.up_proj.weight.data[0, 0] = torch.nan
    report = ghostprefix.verify(llama)
    assert report.verdict == "failed"
    assert failures(report)["logits"] == "first diverges in model.layers.3"
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["checks"][2]["error"] is None


def test_inconclusive_when_stock_softmax_would_pass_too(llama):
    for layer in llama.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    report = ghostprefix.verify(llama)
    assert (report.passed, report.verdict) == (False, "inconclusive")


def test_works_under_inference_mode_and_disabled(llama):
    with torch.inference_mode(), ghostprefix.disabled(ghostprefix.wrap(llama)):
        assert ghostprefix.verify(llama).passed


def test_says_so_before_memory_runs_out(llama, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda device: 1000)
    monkeypatch.setattr(checks.Checker, "all_checks", None)
    with pytest.raises(ValueError, match="GiB is free"):
        ghostprefix.verify(llama)


@pytest.mark.parametrize(
    ("case", "part", "fault"),
    [
        ("padding", "_visible_first", lambda mask, n: torch.nn.functional.pad(mask, (n, 0), value=0)),
        ("packing", "_bounds_in", lambda positions: torch.tensor([0, positions.shape[-1]], dtype=torch.int32)),
    ],
)
def test_tries_the_users_back_end_on_more_than_one_plain_row(llama, monkeypatch, case, part, fault):
    flash.install(monkeypatch)
    model = flash.on_backend(llama)
    assert ghostprefix.verify(model).passed
    monkeypatch.setattr(f"ghostprefix.ghost.transformers.fast.flash.{part}", fault)
    [(name, detail)] = failures(ghostprefix.verify(model)).items()
    assert name == "as run: float64, flash_attention_2" and detail.startswith(f"differs on {case} in model.layers.0")


def test_tries_decoding_in_the_users_own_dtype(llama, monkeypatch):
    grow = CopyFreeCache._grow

    def wrong_in_float32(self, layer, keys, values):
        return grow(self, layer, keys * (2 if keys.dtype == torch.float32 and keys.shape[2] == 1 else 1), values)

    monkeypatch.setattr(CopyFreeCache, "_grow", wrong_in_float32)
    [(name, detail)] = failures(ghostprefix.verify(llama.float())).items()
    assert name == "as run: float32, sdpa" and detail.startswith("differs on cached decoding in model.layers.0")


@pytest.mark.parametrize(("error", "limit"), [(0.11, 0.114), (0.1141, 0.114), (1e-9, 1e-9), (1.04e-9, 1e-9)])
def test_the_table_reads_true(error, limit):
    *_, shown, relation, shown_limit, _ = str(Report("m", 1, (Check("c", error, limit, error <= limit),))).split()[:-1]
    assert relation == "<=" and (float(shown) <= float(shown_limit)) == (error <= limit)
