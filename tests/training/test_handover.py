import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import ghostprefix
from ghostprefix.loading.source import Source
from ghostprefix.options import HANDOVER
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

peft = pytest.importorskip("peft")
from ghostprefix.training.handover import Teacher, warnings_for  # noqa: E402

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


@pytest.mark.parametrize("lora", zoo.few(1, [False, True]))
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
    assert error(*(load_file(next((tmp_path / name).glob("*model.safetensors"))) for name in ("cut", "whole"))) == 0


@pytest.mark.parametrize("command", zoo.few(0, ["handover", "finetune"]))
def test_the_penalty_shrinks_massive_activations(cli, spiky, text_file, tmp_path, command):
    norms = []
    for weight in (0, 5):
        options = ("--steps", 12, "--seq-len", 32, "--lr", 3e-3, "--penalty", weight)
        options += ("--no-refit",) * (command == "handover")
        cli(command, spiky, text_file, "-o", path := tmp_path / str(weight), *options)
        found = ghostprefix.outliers(ghostprefix.load(path), AutoTokenizer.from_pretrained(path), text_file, tokens=512)
        norms.append(found["block_inf_norm"])
    assert norms[1] < 0.8 * norms[0]


def test_it_saves_the_model_and_exits_with_1_if_the_sink_stayed(cli, spiky, text_file, tmp_path):
    options = ("--no-refit", "--steps", 1, "--seq-len", 16, "--eval-tokens", 32)
    assert "The sink did not move" in cli("handover", spiky, text_file, "-o", tmp_path, *options, status=1).stderr
    assert ghostprefix.is_wrapped(AutoModelForCausalLM.from_pretrained(tmp_path))


def test_the_control_is_a_stock_model_and_says_that_the_sink_stayed(cli, spiky, text_file, tmp_path):
    output = cli("handover", spiky, text_file, "-o", tmp_path, "--no-ghost", "--steps", 2, "--json")
    assert json.loads(output.stdout)["after"]["n"] == 0 and Source.open(str(tmp_path)).record is None
    assert "The sink did not move" in output.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lora_over_half_precision_weights(cli, sunk, text_file, tmp_path, device):
    options = ("--lora", "--dtype", "bfloat16", "--device", device, "--steps", 2, "--seq-len", 24, "--eval-tokens", 48)
    assert "Refitted" in cli("handover", sunk, text_file, "-o", tmp_path, *options).stderr
    assert cli("verify", tmp_path).stdout.endswith("PASSED\n")


def weights(path):
    return load_file(path / "model.safetensors")


@pytest.mark.parametrize("lora", [False, True])
def test_it_is_the_refit_alone_unless_steps_are_asked_for(cli, sunk, tmp_path, monkeypatch, lora):
    monkeypatch.setattr(Trainer, "train", lambda *_, **__: pytest.fail("it trained"))
    monkeypatch.setattr("ghostprefix.training.handover.warnings_for", lambda *_, **__: [])  # it has no sink to lose
    command = ("handover", sunk, "-o", tmp_path, "--seq-len", 16, "--eval-tokens", 64, *["--lora"] * lora)
    result = json.loads(cli(*command, "--json").stdout)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(sunk), AutoTokenizer.from_pretrained(sunk)
    assert ghostprefix.refit(model, tokenizer, seq_len=16)["kept"]
    assert error(ghostprefix.load(tmp_path)(tokens(1, 9)).logits, model(tokens(1, 9)).logits) <= TOLERANCE
    assert (result["before"]["n"], result["after"]["n"]) == (0, 1) and (
        tmp_path / "adapter_config.json"
    ).exists() == lora
    assert "perplexity" in cli(*command, "--resume").stdout
    assert "cannot resume" in cli(*command, "--resume", "--steps", 48, status=2).stderr


def test_training_follows_a_refit_that_falls_short_and_learns_from_the_stock_model(cli, sunk, tmp_path, monkeypatch):
    monkeypatch.setattr("ghostprefix.training.handover.HANDOVER", HANDOVER._replace(steps=2))
    options = ("--seq-len", 16, "--eval-tokens", 64, "--lora", "--json")
    output = cli("handover", sunk, "-o", tmp_path, *options)
    assert "Training follows" in output.stderr and "step 2/2" in output.stderr
    stock = ghostprefix.outliers(sunk, tokens=64, seq_len=16)["perplexity"]
    assert json.loads(output.stdout)["before"]["perplexity_real_text"] == pytest.approx(stock, 1e-5)
    assert (tmp_path / "ghostprefix_refit.safetensors").exists()


def test_a_model_that_cannot_be_refitted_is_trained_harder(cli, folder, text_file, tmp_path):
    zoo.tiny("deepseek_v3", vocab_size=320).float().save_pretrained(tmp_path / "latent")
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "latent")
    command = ("handover", tmp_path / "latent", text_file, "-o", tmp_path / "out", "--steps", 2, "--eval-tokens", 64)
    assert "share one latent vector" in cli(*command).stderr
    settings = json.loads((tmp_path / "out/ghostprefix_run.json").read_text())["settings"]
    assert (settings["refit"], settings["lr"]) == (False, 2e-4)
    assert "already finished" in cli(*command, "--resume").stderr


def test_another_kind_of_schedule_replaces_the_default_one_whole(cli, spiky, text_file, tmp_path):
    options = ("--no-refit", "--steps", 2, "--eval-tokens", 48, "--set", "lr_scheduler_type=cosine")
    cli("handover", spiky, text_file, "-o", tmp_path, *options)
    assert torch.load(tmp_path / "training_args.bin", weights_only=False).lr_scheduler_type == "cosine"


def test_the_models_own_generation_settings_do_not_shape_its_samples(spiky, tmp_path):
    model = shutil.copytree(spiky, tmp_path / "model")
    (model / "generation_config.json").write_text('{"stop_strings": ["e"], "min_p": 0.9, "eos_token_id": 2}')
    for name in (spiky, model):
        ghostprefix.handover(name, tmp_path / f"from-{name.name}", refit=False, **SHORT | {"steps": 1})
    assert len({file.read_text() for file in tmp_path.glob("from-*/samples.json")}) == 1


def test_resuming_refuses_other_held_out_data(cli, spiky, text_file, tmp_path):
    (other := tmp_path / "other.txt").write_text("Some other words. " * 20)
    command = ("handover", spiky, "-o", tmp_path / "out", "--steps", 2, "--seq-len", 16, "--eval-tokens", 32)
    cli(*command, "--eval-data", text_file)
    assert "had other data" in cli(*command, "--eval-data", other, "--resume", status=2).stderr


@pytest.mark.slow
def test_two_processes_match_one(cli, spiky, text_file, tmp_path):
    options = ["--steps", 3, "--seq-len", 24, "--eval-tokens", 48, "--set", "optim=sgd", "--lr", 0.1, "--device", "cpu"]
    cli("handover", spiky, text_file, "-o", tmp_path / "one", *options)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = ["-m", "ghostprefix", "handover", spiky, text_file, "-o", tmp_path / "two", "--batch-size", 2, *options]
    # Three steps do not move the sink, so the status is 1. The model is saved all the same.
    subprocess.run(list(map(str, [sys.executable, *torchrun, *command])), check=False, timeout=300)
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-5


def test_warnings():
    before = {"n": 0, "perplexity": 20, "first_token_attention": 0.35}
    after = {"perplexity": 20.2, "first_token_attention": 0.02, "ghost_attention": 0.3}
    assert warnings_for(before, after) == []
    assert [bool(warnings_for(before, after | {"perplexity": x}, is_an_encoder=True)) for x in (21, 22)] == [0, 1]
    assert warnings_for(before, after | {"perplexity": 22}) == ["Quality fell: held-out perplexity rose by 10.0%."]


def test_samples_hold_an_end_of_text_and_real_text_is_scored_too(folder, tmp_path):
    result = ghostprefix.handover(folder, tmp_path, steps=2, seq_len=16, eval_tokens=64, refit=False)
    texts = [row["completion"] for row in json.loads((tmp_path / "samples.json").read_text())]
    assert 0 < sum("</s>" in text for text in texts) < len(texts) / 2
    expected = ghostprefix.outliers(folder, tokens=64, seq_len=16)["perplexity"]
    assert result["before"]["perplexity_real_text"] == pytest.approx(expected, 1e-5)


def test_dropout_does_not_reach_the_student_and_stays_in_its_config(folder, text_file, tmp_path):
    noisy = shutil.copytree(folder, tmp_path / "noisy")
    config = json.loads((noisy / "config.json").read_text())
    (noisy / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.5}))
    for name, source in (("a", folder), ("b", noisy)):
        ghostprefix.handover(source, tmp_path / name, text_file, steps=2, seq_len=16, eval_tokens=32, refit=False)
    plain, other = (ghostprefix.load(tmp_path / name) for name in "ab")
    torch.testing.assert_close(other.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert other.config.attention_dropout == 0.5
