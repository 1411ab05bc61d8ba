import copy
import json

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import ghostprefix
from tests import flash, own, zoo
from tests.oracle import error, gradients, tokens

IDS = tokens(3, 9)
FIGURES = ("block_inf_norm", "block_kurtosis", "first_token_norm_ratio", "first_token_attention", "ghost_attention")


def watched(model, *calls, attention=True):
    with ghostprefix.Monitor(model, attention=attention) as monitor:
        for call in calls:
            call(model)
        return monitor.read()


def logits(model, ids=IDS):
    return getattr(output := model(ids), "logits", output)


@pytest.mark.parametrize("n", [0, 2, 0.5])
@pytest.mark.parametrize("kind", ["llama", "own"])
def test_its_figures_are_those_of_outliers(llama, kind, n):
    model = (llama if kind == "llama" else own.net()).float()
    expected = ghostprefix.outliers(ghostprefix.wrap(model, n=n) if n else model, IDS)
    found = watched(model, lambda m: m(IDS[:1]), lambda m: m(IDS[1:]))
    assert [found[name] for name in FIGURES] == pytest.approx([expected[name] for name in FIGURES], 1e-4)
    assert found["block_kurtosis/1"] == pytest.approx(expected["layers"][1]["tensors"]["block"]["kurtosis"], 1e-4)
    assert all(type(value) is float for value in found.values())


def test_the_figures_by_their_formulas():
    model = own.net()
    states = model.blocks[0](model.embed(IDS))
    centered, norms = (states - states.mean((1, 2), keepdim=True)).flatten(1), states.norm(dim=-1)
    kurtosis = centered.pow(4).mean(1) / centered.square().mean(1).square()
    expected = [x.mean().item() for x in (states.abs().amax((1, 2)), kurtosis, norms[:, 0] / norms[:, 1:].mean(1))]
    assert [watched(model, logits)[f"{name}/0"] for name in FIGURES[:3]] == pytest.approx(expected, 1e-5)


def test_padding_on_either_side_is_ignored(llama):
    model, mask = ghostprefix.wrap(llama), torch.tensor([[0] * 3 + [1] * 6, [1] * 7 + [0] * 2, [0] * 9])
    padded = watched(model, lambda m: m(IDS, mask, (mask.cumsum(1) - 1).clamp(min=0)))
    assert padded == pytest.approx(watched(model, lambda m: m(IDS[:1, 3:]), lambda m: m(IDS[1:2, :7])), 1e-4)


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_layers(batch_first):
    layer = nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=batch_first)
    model = ghostprefix.wrap(own.randomised(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)))
    x = torch.randn(1, 7, 16).double() if batch_first else torch.randn(7, 1, 16).double()
    padded = watched(model, lambda m: m(x, src_key_padding_mask=torch.arange(7)[None] > 4))
    assert padded == pytest.approx(watched(model, lambda m: m(x.narrow(int(batch_first), 0, 5))), 1e-4)
    assert padded["ghost_attention"] > 0.05


@pytest.mark.parametrize("reentrant", [True, False])
def test_it_counts_a_checkpointed_block_once_changes_no_gradient_and_leaves_nothing(reentrant):
    model = ghostprefix.wrap(own.net(), learn_n=True, n=2, inputs=IDS)
    model.reentrant = reentrant
    twin, before = copy.deepcopy(model), zoo.fingerprint(model)
    logits(twin).sum().backward()
    found = watched(model, lambda m: logits(m).sum().backward(), lambda m: logits(m, IDS[:1, :4]))
    assert found == pytest.approx(watched(model, logits, lambda m: logits(m, IDS[:1, :4])))
    assert found["learned_n"] == pytest.approx(2)
    assert error(gradients(model), gradients(twin)) == 0 and zoo.fingerprint(model)[0] == before[0]


def test_only_read_waits_for_the_device(llama):
    with ghostprefix.Monitor(model := own.net().to("meta"), attention=True) as monitor:
        model(IDS.to("meta"))  # which has no values to wait for
    with pytest.raises(NotImplementedError, match="meta"):
        monitor.read()
    with pytest.raises(ghostprefix.UnsupportedModelError, match="needs SDPA"):
        watched(flash.on_backend(llama, "eager"), logits)


@pytest.mark.slow
def test_a_compiled_model_is_watched_or_refused():
    torch.compiler.reset()
    model = ghostprefix.wrap(own.net())
    assert watched(torch.compile(model, backend="eager"), logits) == pytest.approx(watched(model, logits))
    torch.compiler.reset()
    logits(compiled := torch.compile(own.net(), backend="eager"))
    with pytest.raises(ghostprefix.UnsupportedModelError, match="before a compiled model's first call"):
        watched(compiled, logits)


def test_a_trainers_reporters_get_the_figures(llama, tmp_path):
    pytest.importorskip("accelerate")
    reported = []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.append(dict(logs))

    options = {"max_steps": 2, "learning_rate": 0.0, "logging_steps": 1, "use_cpu": True, "report_to": []}
    rows, callbacks = [{"input_ids": ids, "labels": ids} for ids in IDS], [Reporter(), ghostprefix.MonitorCallback()]
    Trainer(llama, TrainingArguments(tmp_path, **options), train_dataset=rows, callbacks=callbacks).train()
    assert reported[1]["block_kurtosis"] == pytest.approx(watched(llama, logits)["block_kurtosis"], 1e-4)
    assert not llama.model.layers[0]._forward_hooks


def test_finetune_has_a_flag(cli, folder, text_file, tmp_path):
    pytest.importorskip("accelerate")
    short = ["--steps", 1, "--seq-len", 16, "--eval-tokens", 32, "--no-refit"]
    assert "block_kurtosis" in cli("finetune", folder, text_file, "-o", tmp_path, *short, "--monitor").stderr
    assert json.loads((tmp_path / "history.json").read_text())["history"][0]["block_inf_norm"] > 0
