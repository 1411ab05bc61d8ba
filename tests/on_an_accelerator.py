"""Every public function on the stand-in of accelerator.py. test_accelerator.py runs this in a process of its own."""

import random
from functools import partial

import pytest
import torch
from accelerate import PartialState, dispatch_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, Trainer, TrainingArguments

import ghostprefix
from ghostprefix import running as precision
from ghostprefix.training.arguments import use_one_gpu
from ghostprefix.verification import inputs
from tests import own
from tests.accelerator import Remote, backend
from tests.ghost import test_by_hand as by_hand
from tests.oracle import error, tokens

IDS, FIRST = tokens(2, 9), torch.device("acc", 0)
SHORT = {"steps": 1, "seq_len": 16, "eval_tokens": 32, "batch_size": 2}
HALVES = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0, "model.layers.1": 1, "model.norm": 1}
every_kind = pytest.mark.parametrize("kind", ["a GPU", "no float64", "split"], indirect=True)
one_device = pytest.mark.parametrize("kind", ["a GPU", "no float64"], indirect=True)


def random_state():
    return [random.getstate(), *(x.get_state().tolist() for x in (torch.default_generator, *backend.generators))]


@pytest.fixture
def kind(request, monkeypatch):
    monkeypatch.setattr(backend, "has_float64", request.param != "no float64")
    monkeypatch.setattr(precision, "WITHOUT_FLOAT64", () if backend.has_float64 else ("acc",))
    # What the libraries would ask of a real device.
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda *_, **__: None, raising=False)
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")  # safetensors knows only real ones
    monkeypatch.setattr(inputs, "PLAIN_WEIGHTS", (*inputs.PLAIN_WEIGHTS, Remote))
    monkeypatch.setattr(PartialState, "default_device", FIRST)
    return request.param


def unseen(function, *args, **kwargs):
    """Call a public function, which must leave every generator where it was."""
    before, result = random_state(), function(*args, **kwargs)
    assert random_state() == before
    return result


def placed(model, kind):
    if kind != "split":
        return model.to(FIRST)
    return dispatch_model(
        model, {name: f"acc:{index}" for name, index in (HALVES | {"lm_head": 1}).items()}, main_device=FIRST
    )


@every_kind
@pytest.mark.parametrize("options", [{}, {"n": 0.5, "learn_n": True}])
def test_a_transformers_model_in_memory(kind, options, folder):
    tokenizer, ids = AutoTokenizer.from_pretrained(folder), IDS.to(FIRST)
    twin = ghostprefix.wrap(AutoModelForCausalLM.from_pretrained(folder), **options)
    model = unseen(ghostprefix.wrap, placed(AutoModelForCausalLM.from_pretrained(folder), kind), **options)
    with ghostprefix.Monitor(model, attention=True) as monitor, ghostprefix.Monitor(twin, attention=True) as expected:
        (output := model(ids, torch.ones_like(ids), labels=ids)).loss.backward()
        assert error(output.logits.cpu(), twin(IDS).logits) < 1e-4
    assert monitor.read() == pytest.approx(expected.read(), 1e-3)
    with torch.no_grad():
        cache = model(ids[:, :-1], use_cache=True).past_key_values
        assert error(model(ids[:, -1:], None, None, cache).logits.cpu(), twin(IDS).logits[:, -1:]) < 1e-4
    assert (report := unseen(ghostprefix.verify, model)).passed, str(report)
    found = unseen(ghostprefix.outliers, model, IDS)["max_inf_norm"]
    assert found == pytest.approx(ghostprefix.outliers(twin, IDS)["max_inf_norm"], 1e-3)
    assert len(unseen(ghostprefix.attention, model, "The tide", tokenizer=tokenizer)["layers"]) == 2
    with ghostprefix.disabled(model):
        assert error(model(ids).logits.cpu(), ghostprefix.unwrap(twin)(IDS).logits) < 1e-4
    assert ghostprefix.is_wrapped(model) and not ghostprefix.is_wrapped(ghostprefix.unwrap(model))


@every_kind
def test_refit(kind, sunk, text_file):
    tokenizer, (model, twin) = (
        AutoTokenizer.from_pretrained(sunk),
        map(AutoModelForCausalLM.from_pretrained, [sunk] * 2),
    )
    for each in (placed(model, kind), twin):
        unseen(ghostprefix.refit, each, tokenizer, text_file)
    assert error(model(IDS.to(FIRST)).logits.cpu(), twin(IDS).logits) < 1e-2


class Moving(torch.nn.Sequential):
    def forward(self, ids):
        for layer in self:
            ids = layer(ids.to(next(layer.parameters()).device))
        return ids


@every_kind
def test_a_model_of_ones_own(kind):
    def make():
        layers = torch.nn.Embedding(96, 16), own.Block(own.Mixer()), by_hand.Layer(by_hand.beside_a_router)
        return own.randomised(Moving(*layers)).float()

    model, twin, ids = make().to(FIRST), ghostprefix.wrap(make(), learn_n=True, inputs=IDS), IDS.to(FIRST)
    model[2].to("acc:1" if kind == "split" else FIRST)
    unseen(ghostprefix.wrap, model, learn_n=True, inputs=ids)
    assert model.load_state_dict({name: x.to(FIRST) for name, x in twin.state_dict().items()}) == ([], [])
    with ghostprefix.Monitor(model) as monitor:
        assert error(model(ids).cpu(), twin(IDS)) < 1e-4
    assert monitor.read()["learned_n"] == pytest.approx(1) and unseen(ghostprefix.verify, model, inputs=ids).passed
    assert unseen(ghostprefix.outliers, model, inputs=ids)["ghost_attention"] > 0
    assert len(unseen(ghostprefix.attention, model, inputs=ids)["layers"]) == 2


@one_device
def test_the_reference(kind):
    x = torch.randn(2, 5, 16)
    assert error(ghostprefix.softmax_one(x.to(FIRST)).cpu(), ghostprefix.softmax_one(x)) < 1e-6
    expected = (quiet := ghostprefix.QuietAttention(16, 2, causal=True))(x).detach()
    assert error(quiet.to(FIRST)(x.to(FIRST)).cpu(), expected) < 1e-5


@one_device
def test_the_functions_that_take_a_name(kind, sunk, text_file, tmp_path):
    there = {"device": "acc:0"}
    assert unseen(ghostprefix.load, sunk, device_map={"": FIRST}).device == FIRST
    assert unseen(ghostprefix.verify, **there).passed
    assert isinstance(unseen(ghostprefix.generate, sunk, "The", max_new_tokens=2, ghost=True, **there), str)
    assert unseen(ghostprefix.finetune, sunk, tmp_path / "tuned", text_file, lora=True, **SHORT, **there)["steps"] == 1
    unseen(ghostprefix.export, tmp_path / "tuned", tmp_path / "export", **there)
    unseen(ghostprefix.handover, sunk, tmp_path / "handed", text_file, **SHORT, **there)
    unseen(ghostprefix.experiment, tmp_path / "arms", text_file, seeds=1, layers=1, width=32, **SHORT, **there)
    unseen(ghostprefix.quantize, sunk, tmp_path / "int8", activations="all", tokens=64, eval_tokens=32, seq_len=16)


@one_device
def test_the_monitors_callback(kind, folder, tmp_path):
    arguments = TrainingArguments(tmp_path, max_steps=1, logging_steps=1, report_to=[], optim="adamw_torch")
    arguments.dataloader_pin_memory = False
    use_one_gpu(arguments, FIRST)
    rows, callbacks = [{"input_ids": ids, "labels": ids} for ids in IDS], [ghostprefix.MonitorCallback()]
    (trainer := Trainer(ghostprefix.load(folder), arguments, train_dataset=rows, callbacks=callbacks)).train()
    assert trainer.model.device == FIRST and trainer.state.log_history[0]["block_kurtosis"] > 1


CALLED = set()


@pytest.fixture(autouse=True)
def _noting_calls(monkeypatch):
    def noting(name, function, *args, **kwargs):
        result = function(*args, **kwargs)
        CALLED.add(name)
        return result

    for name in set(ghostprefix.__all__) - {"UnsupportedModelError"}:
        monkeypatch.setattr(ghostprefix, name, partial(noting, name, getattr(ghostprefix, name)))


def test_the_tests_above_have_run_every_public_function():
    assert set(ghostprefix.__all__) - CALLED == {"UnsupportedModelError"}
