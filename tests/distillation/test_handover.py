import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import ghostprefix
from ghostprefix.checkpoint import Source
from tests.oracle import TOLERANCE, error, explicit, tokens

peft = pytest.importorskip("peft")
from ghostprefix.distillation.api import warnings_for  # noqa: E402
from ghostprefix.distillation.teacher import Teacher  # noqa: E402

SHORT = {"steps": 8, "seq_len": 24, "eval_tokens": 48, "lr": 2e-3, "overrides": {"save_steps": 2}}


@pytest.fixture(scope="module")
def spiky(folder, tmp_path_factory):
    """A model whose first layer gives some tokens massive activations."""
    model, path = AutoModelForCausalLM.from_pretrained(folder), tmp_path_factory.mktemp("spiky")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data[0] = mlp.gate_proj.weight.data[0]
    mlp.down_proj.weight.data[0, 0] = 30
    model.save_pretrained(path)
    AutoTokenizer.from_pretrained(folder).save_pretrained(path)
    return path


@pytest.mark.parametrize("lora", [False, True])
def test_the_loss_is_the_divergence_from_the_stock_model(llama, lora):
    ids = tokens(2, 9)
    stock = llama(ids).logits.softmax(-1)
    if lora:
        llama = peft.get_peft_model(llama, peft.LoraConfig(init_lora_weights=False))
    by_token = (stock * (stock / explicit(llama)(ids).logits.softmax(-1)).log()).sum(-1)
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    teacher = Teacher(ghostprefix.wrap(llama), shares_weights=lora, has_ghost=False)
    assert (teacher.model is llama) == lora
    assert (
        error(teacher.divergence(llama, {"input_ids": ids, "attention_mask": mask}), by_token[mask].mean()) <= TOLERANCE
    )


@pytest.mark.parametrize("lora", [False, True])
def test_on_its_own_text_it_resumes_verifies_and_exports(spiky, cli, tmp_path, monkeypatch, lora):
    result = ghostprefix.handover(spiky, tmp_path / "whole", lora=lora, **SHORT)
    assert (result["before"]["n"], result["after"]["n"]) == (0, 1)
    assert cli("verify", tmp_path / "whole").stdout.endswith("PASSED\n")
    assert ghostprefix.export(tmp_path / "whole", tmp_path / "export").passed

    step = Trainer.training_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "training_step", lambda s, *a: 1 / 0 if s.state.global_step == 5 else step(s, *a))
        ghostprefix.handover(spiky, tmp_path / "cut", lora=lora, **SHORT)
    assert ghostprefix.handover(spiky, tmp_path / "cut", lora=lora, resume=True, **SHORT) == result
    assert error(*(load_file(next((tmp_path / name).glob("*.safetensors"))) for name in ("cut", "whole"))) == 0


@pytest.mark.parametrize("command", ["handover", "finetune"])
def test_the_penalty_shrinks_massive_activations(cli, spiky, text_file, tmp_path, command):
    norms = []
    for weight in (0, 5):
        options = ("--steps", 12, "--seq-len", 32, "--lr", 3e-3, "--penalty", weight)
        cli(command, spiky, text_file, "-o", path := tmp_path / str(weight), *options)
        found = ghostprefix.outliers(ghostprefix.load(path), AutoTokenizer.from_pretrained(path), text_file, tokens=512)
        norms.append(found["block_inf_norm"])
    assert norms[1] < 0.8 * norms[0]


def test_the_control_is_a_stock_model_and_says_that_the_sink_stayed(cli, spiky, text_file, tmp_path):
    output = cli("handover", spiky, text_file, "-o", tmp_path, "--no-ghost", "--steps", 2, "--json")
    assert json.loads(output.stdout)["after"]["n"] == 0 and Source.open(str(tmp_path)).record is None
    assert "The sink did not move" in output.stderr


def test_warnings():
    before = {"perplexity": 20, "first_token_attention": 0.35}
    after = {"perplexity": 20.2, "first_token_attention": 0.02, "ghost_attention": 0.3}
    assert warnings_for(before, after) == []
    assert warnings_for(before, after | {"perplexity": 22}) == ["Quality fell: held-out perplexity rose by 10.0%."]
