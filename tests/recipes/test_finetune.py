import json
import os
import pkgutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import ghostprefix
from ghostprefix.models.source import Source
from tests import zoo
from tests.oracle import error, explicit

pytest.importorskip("peft")
SHORT = ("--steps", 6, "--seq-len", 32, "--lr", 1e-2, "--set", "save_steps=2", "--json")


@pytest.fixture
def finetune(cli, folder, text_file, tmp_path):
    def run(*options, into="out", model=folder, status=0):
        return cli("finetune", model, text_file, "-o", tmp_path / into, *SHORT, *options, status=status)

    return run


def weights(path):
    return load_file(next(path.glob("*.safetensors")))


def perplexity_of(model, folder):
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder)(zoo.TEXT[900:])["input_ids"][:64]]).view(2, 32)
    return model(input_ids=ids, labels=ids).loss.exp().item()


@pytest.mark.parametrize("options", [(), ("--lora", "--set", "lora.r=4")])
def test_trains_reports_reloads_and_verifies(finetune, cli, folder, tmp_path, options):
    (held_out := tmp_path / "held-out.txt").write_text(zoo.TEXT[900:], encoding="utf-8")
    result = json.loads(finetune(*options, "--n", 2, "--eval-data", held_out, "--eval-tokens", 64).stdout)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    models = {"stock": stock, "before": explicit(stock, 2), "after": ghostprefix.load(tmp_path / "out")}
    assert result["perplexity"] == pytest.approx({k: perplexity_of(m, folder) for k, m in models.items()}, rel=1e-5)
    assert result["perplexity"]["after"] < 0.9 * result["perplexity"]["before"]
    assert json.loads(cli("verify", tmp_path / "out", "--json").stdout)["n"] == 2


def test_the_control_is_saved_as_a_stock_model(finetune, tmp_path):
    finetune()
    finetune("--no-ghost", into="control", model=tmp_path / "out")
    assert Source.open(str(tmp_path / "control")).record is None
    assert (
        "cannot be a --no-ghost" in finetune("--no-ghost", "--lora", into="x", model=tmp_path / "out", status=2).stderr
    )


@pytest.mark.parametrize("options", [(), ("--lora",)])
def test_goes_on_from_an_adapter(finetune, tmp_path, options):
    first = json.loads(finetune("--lora").stdout)["perplexity"]
    second = json.loads(finetune(*options, into="more", model=tmp_path / "out").stdout)["perplexity"]
    assert second["after"] < second["before"] == pytest.approx(first["after"], rel=1e-5)
    assert Source.open(str(tmp_path / "more")).saved_n == 1


class Killed(BaseException):
    pass


@pytest.mark.parametrize("options", [(), ("--lora", "--set", "lora.lora_dropout=0.2")])
@pytest.mark.parametrize(
    ("target", "call"),
    [
        ("transformers.Trainer.training_step", 1),
        ("transformers.Trainer.training_step", 4),
        ("transformers.Trainer._save_rng_state", 2),
        ("ghostprefix.training.folder.write_json", 2),
    ],
    ids=["at once", "between checkpoints", "while saving a checkpoint", "while saving the result"],
)
def test_a_killed_run_resumes_to_the_same_weights(finetune, tmp_path, monkeypatch, target, call, options):
    expected = finetune(*options, into="whole").stdout
    original, calls = pkgutil.resolve_name(target), []

    def dying(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise Killed
        return original(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(target, dying)
        finetune(*options)
    assert "--resume" in finetune(*options, status=2).stderr
    assert "had seed=0" in finetune(*options, "--resume", "--seed", 1, status=2).stderr
    assert finetune(*options, "--resume").stdout == expected
    assert error(weights(tmp_path / "out"), weights(tmp_path / "whole")) == 0


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(finetune, tmp_path, monkeypatch):
    compute_loss = Trainer.compute_loss

    def overflowing(self, *args, **kwargs):
        return compute_loss(self, *args, **kwargs) * (torch.inf if self.state.global_step == 4 else 1)

    monkeypatch.setattr(Trainer, "compute_loss", overflowing)
    good = tmp_path / "out/checkpoints/checkpoint-2"
    assert f"was inf after 4 steps. The last good checkpoint is {good}" in finetune(status=1).stderr
    assert all(p.isfinite().all() for p in ghostprefix.load(good).parameters())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("-o", "."), "is not empty"),
        (("-o", ".", "--resume"), "holds no run to resume"),
        (("-o", "mine.txt/out"), "mine.txt is not a folder"),
        (("--eval-data", "none.txt"), "no file or folder"),
        (("--seq-len", 999), "over the model's context"),
        (("--set", "warmup_step=3"), "Did you mean warmup_steps?"),
        (("--set", "weight_decay=much"), "must be a number"),
        (("--set", "output_dir=x"), "cannot change output_dir"),
        (("--set", "lora.r=2"), "needs --lora"),
        (("--lora", "--set", 'lora.target_modules=["nothing"]'), "cannot add LoRA"),
        (("--set", "adam_beta1=7"), "Invalid beta"),
        (("--set", "gradient_accumulation_steps=0"), "must be more than 0"),
        (("--set", "lr_scheduler_type=cosine", "--set", 'lr_scheduler_kwargs={"turns": 2}'), "turns"),
        (("--set", "report_to=swanlab"), "swanlab"),
        (("--lr", "nan"), "must be a positive number"),
    ],
)
def test_bad_input_fails_before_the_weights_load(finetune, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Source, "stock_model")
    (tmp_path / "mine.txt").write_text("mine")
    assert cause in finetune(*options, status=2).stderr
    assert os.listdir(tmp_path) == ["mine.txt"]


def test_a_missing_extra_names_the_install_command(finetune, monkeypatch):
    monkeypatch.setattr("ghostprefix.errors.find_spec", lambda name: None)
    assert 'pip install ".[train]"' in finetune(status=2).stderr


def test_dry_run(cli, folder, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\nQ:,\x1b[2J yes\n,\n")
    output = cli("finetune", folder, tmp_path / "a.csv", "--dry-run").stdout
    assert "documents: 1" in output and "empty rows skipped: 1" in output
    assert output.endswith("not learned ---\nQ:\n--- first example, learned ---\n\\x1b[2J yes</s>\n")


def test_two_processes_match_one(finetune, folder, text_file, tmp_path):
    sgd = ("--set", "optim=sgd", "--lr", 1, "--set", "dataloader_drop_last=true")
    expected = json.loads(finetune(*sgd, into="one").stdout)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = ["-m", "ghostprefix", "finetune", folder, text_file, "-o", tmp_path / "two", *SHORT, *sgd]
    arguments = map(str, [sys.executable, *torchrun, *command, "--batch-size", 2, "--device", "cpu"])
    output = subprocess.run(list(arguments), stdout=subprocess.PIPE, check=True, timeout=300, text=True).stdout
    assert json.loads(output[output.index("{") :])["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-5
