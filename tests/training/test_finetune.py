import json
import os
import pkgutil
import socket
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import ghostprefix
from ghostprefix.data.corpus import Corpus
from ghostprefix.ghost import Refit, layers_of
from ghostprefix.loading.source import Source
from ghostprefix.refitting import choosing
from ghostprefix.running import capturing
from tests import zoo
from tests.oracle import error, explicit

pytest.importorskip("peft")
SHORT = ("--no-refit", "--steps", 6, "--seq-len", 32, "--lr", 1e-2, "--set", "save_steps=2", "--json")


@pytest.fixture
def finetune(cli, folder, text_file, tmp_path):
    def run(*options, into="out", model=folder, status=0):
        return cli("finetune", model, text_file, "-o", tmp_path / into, *SHORT, *options, status=status)

    return run


def weights(path):
    return load_file(next(path.glob("*model.safetensors")))


def perplexity_of(model, folder):
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder)(zoo.TEXT[900:])["input_ids"][:64]]).view(2, 32)
    return model(input_ids=ids, labels=ids).loss.exp().item()


@pytest.mark.parametrize("options", [(), ("--lora", "--set", "lora.r=4")])
def test_trains_reports_reloads_and_verifies(finetune, cli, folder, tmp_path, options):
    (held_out := tmp_path / "held-out.txt").write_text(zoo.TEXT[900:], encoding="utf-8")
    result = json.loads(
        finetune(*options, "--n", 2, "--steps", 12, "--eval-data", held_out, "--eval-tokens", 64).stdout
    )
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


@pytest.mark.parametrize("options", zoo.few(1, [(), ("--lora",)]))
def test_goes_on_from_an_adapter(finetune, tmp_path, options):
    first = json.loads(finetune("--lora").stdout)["perplexity"]
    second = json.loads(finetune(*options, into="more", model=tmp_path / "out").stdout)["perplexity"]
    assert second["after"] < second["before"] == pytest.approx(first["after"], rel=1e-5)
    assert Source.open(str(tmp_path / "more")).saved_n == 1


class Killed(BaseException):
    pass


KILLS = {
    "at once": ("transformers.Trainer.training_step", 1),
    "between checkpoints": ("transformers.Trainer.training_step", 4),
    "while saving a checkpoint": ("transformers.Trainer._save_rng_state", 2),
    "while saving the result": ("ghostprefix.training.folder.write_json", 3),
}
KINDS = {"full": ("--refit",), "lora": ("--lora", "--set", "lora.lora_dropout=0.2")}
CASES = [(when, kind) for when in KILLS for kind in KINDS]


@pytest.mark.parametrize("case", zoo.first([CASES[2], CASES[5]], CASES, pytest.mark.slow), ids=", ".join)
def test_a_killed_run_resumes_to_the_same_weights(finetune, tmp_path, monkeypatch, case):
    (target, call), options = KILLS[case[0]], KINDS[case[1]]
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
        (("--set", "max_steps=3"), "--steps and --set max_steps contradict"),
        (("--set", "fsdp=true"), "shards over several processes"),
        (("--set", "deepspeed=ds.json"), "DeepSpeed is not supported"),
        (("--lr", "nan"), "--lr must be a number"),
    ],
)
def test_bad_input_fails_before_the_weights_load(finetune, tmp_path, monkeypatch, no_weights, options, cause):
    monkeypatch.chdir(tmp_path)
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


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [(), ("--set", "fsdp=true")])
def test_two_processes_match_one(finetune, folder, text_file, tmp_path, sharding):
    sgd = ("--set", "optim=sgd", "--lr", 1, "--set", "dataloader_drop_last=true")
    expected = json.loads(finetune(*sgd, into="one").stdout)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = ["-m", "ghostprefix", "finetune", folder, text_file, "-o", tmp_path / "two", *SHORT, *sgd, *sharding]
    arguments = map(str, [sys.executable, *torchrun, *command, "--batch-size", 2, "--device", "cpu"])
    output = subprocess.run(list(arguments), stdout=subprocess.PIPE, check=True, timeout=300, text=True).stdout
    assert json.loads(output[output.index("{") :])["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-5


@pytest.mark.parametrize("options", zoo.few(1, [(), ("--lora",), ("--load-in-4bit", "--gradient-checkpointing")]))
def test_training_starts_from_a_refit_that_helps(finetune, sunk, tmp_path, options):
    if "--load-in-4bit" in options:
        pytest.importorskip("bitsandbytes")
    output = finetune(*options, "--refit", "--lr", 1e-9, "--steps", 1, "--seq-len", 16, "--n", 2, model=sunk)
    scores, refit = (json.loads(output.stdout)[key] for key in ("perplexity", "refitted"))
    assert "Refitted: perplexity is" in output.stderr and refit["perplexity"] < scores["before"]
    assert scores["after"] == pytest.approx(refit["perplexity"], rel=1e-4)
    assert ghostprefix.verify(tmp_path / "out").passed


def test_the_table_has_another_domain_and_the_largest_activation(cli, sunk, text_file, tmp_path):
    command = ("finetune", sunk, text_file, "-o", tmp_path, "--lora", "--n", 2, "--steps", 2, "--seq-len", 16)
    command += ("--eval-data", text_file, "--eval-tokens", 64, "--lr", 0.01)
    printed, result = cli(*command).stdout, json.loads(cli(*command, "--resume", "--json").stdout)
    tokenizer = AutoTokenizer.from_pretrained(sunk)
    own, other = (next(Corpus(x, tokenizer, 16, max_tokens=64).batches(4))["input_ids"] for x in (text_file, None))
    for when, model in {
        "stock": AutoModelForCausalLM.from_pretrained(sunk),
        "after": ghostprefix.load(tmp_path),
    }.items():
        expected = model(other, labels=other).loss.exp().item()
        with capturing(layer.module for layer in layers_of(model)) as outputs:
            model(own)
        largest = max(calls[0].abs().max().item() for calls in outputs.values())
        assert result["other_domain_perplexity"][when] == pytest.approx(expected, 1e-4)
        assert result["largest_activation"][when] == pytest.approx(largest, 1e-4)
        assert f"{expected:.2f}" in printed and f"{largest:.2f}" in printed


@pytest.mark.parametrize("options", zoo.few(0, [("--lora",), ()]))
def test_a_resumed_run_has_the_refit_that_it_began_with(finetune, sunk, tmp_path, monkeypatch, options):
    options, step = (*options, "--refit", "--n", 2, "--seq-len", 16), Trainer.training_step
    expected = finetune(*options, into="whole", model=sunk).stdout
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "training_step", lambda s, *a: 1 / 0 if s.state.global_step == 3 else step(s, *a))
        finetune(*options, model=sunk)
    monkeypatch.setattr("ghostprefix.refitting.choosing.choose", lambda *_: pytest.fail("it was chosen again"))
    kept = (tmp_path / "out/checkpoints/ghostprefix_refit.safetensors").rename(tmp_path / "kept")
    assert "refit.safetensors, which is missing" in finetune(*options, "--resume", model=sunk, status=2).stderr
    kept.rename(tmp_path / "out/checkpoints/ghostprefix_refit.safetensors")
    assert finetune(*options, "--resume", model=sunk).stdout == expected and json.loads(expected)["refit"]["kept"]
    assert error(weights(tmp_path / "out"), weights(tmp_path / "whole")) == 0
    assert (tmp_path / "out/ghostprefix_refit.safetensors").exists()


def test_no_refit_a_control_and_a_model_that_has_the_ghost_are_not_refitted(finetune, sunk, tmp_path):
    for into, model, options in [
        ("a", sunk, []),
        ("b", sunk, ["--refit", "--no-ghost"]),
        ("c", tmp_path / "a", ["--refit"]),
    ]:
        assert json.loads(finetune(*options, into=into, model=model).stdout)["refit"] is None


@pytest.mark.draws
def test_the_folder_keeps_the_history_a_curve_and_a_card(cli, folder, tmp_path):
    pytest.importorskip("matplotlib")
    (data := tmp_path / "<b>.txt").write_text(zoo.TEXT, encoding="utf-8")
    (config := tmp_path / "run.yaml").write_text(
        "steps: 9\nseq_len: 32\nlr: 2e-3\nno-refit: true\nset: {weight_decay: 1e-2, eval_strategy: no}"
    )
    cli("finetune", folder, data, "-o", out := tmp_path / "out", "--config", config, "--steps", 3, "--set", "seed=4")
    assert [entry["step"] for entry in json.loads((out / "history.json").read_text())["history"]] == [1, 2, 3]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    card = ModelCard.load(out / "README.md").text
    expected = [
        f"    {folder}",
        f"    {data}",
        "lr: 0.002",
        "refit: false",
        '"weight_decay": 0.01',
        '"seed": 4',
        "3 steps",
    ]
    assert [text for text in [*expected, "needs ghostprefix"] if text not in card] == []


def test_what_a_logger_wrote_survives(finetune, tmp_path):
    pytest.importorskip("tensorboard")
    finetune("--set", "report_to=tensorboard", "--steps", 1)
    assert len(list(tmp_path.glob("out/runs/*/events.*"))) == 1 and not (tmp_path / "out/checkpoints").exists()


def test_a_few_steps_read_only_the_start_of_a_large_file(finetune, monkeypatch):
    monkeypatch.setattr("ghostprefix.training.job._LEAST_TOKENS_READ", 0)
    said = finetune("--steps", 1, "--batch-size", 1, "--eval-tokens", 32).stderr
    assert "tokens: 1,024, sequences: 32 (stopped at the budget)" in said


def launch(processes, *command, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fsdp = (
        f"--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP --main_process_port {port}".split()
    )
    start = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", processes, *fsdp]
    return subprocess.run(list(map(str, [*start, *command])), timeout=300, text=True, **options)


WATCHED = """
import os, sys
from torch.distributed.tensor import DTensor
from transformers import Trainer
from ghostprefix.cli import main
from ghostprefix.loading.source import Source

load, step = Source._with_weights, Trainer.training_step

def with_weights(*args, **kwargs):
    assert os.environ["RANK"] == "0"
    return load(*args, **kwargs)

def training_step(trainer, *args):
    if trainer.state.global_step == int(os.environ["STOP_AT"]):
        os._exit(9)
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    for weight in (*trainer.optimizer.param_groups[0]["params"], *moments):
        assert isinstance(weight, DTensor) and 2 * weight.to_local().numel() == weight.numel()
    return step(trainer, *args)

Source._with_weights, Trainer.training_step = with_weights, training_step
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", zoo.few(1, [("--lora", "--gradient-checkpointing"), ()], pytest.mark.sweep))
def test_fsdp2_shards_loads_once_resumes_and_matches_one_process(
    finetune, sunk, text_file, tmp_path, monkeypatch, options
):
    options = (*options, "--refit", "--n", 2, "--seq-len", 16, "--lr", 1e-3, "--set", "adam_epsilon=1e-3")
    options += ("--set", "weight_decay=1")
    (script := tmp_path / "watched.py").write_text(WATCHED)
    command = [script, "finetune", sunk, text_file, "-o", tmp_path / "two", *SHORT, *options, "--batch-size", 2]
    assert launch(2, *command, env=os.environ | {"STOP_AT": "3"}).returncode
    assert (tmp_path / "two/checkpoints/checkpoint-2/complete").exists()
    output = launch(
        2, *command, "--resume", env=os.environ | {"STOP_AT": "0"}, stdout=subprocess.PIPE, check=True
    ).stdout
    result = json.loads(output[output.index("{") :])
    sharded, fit = load_file(tmp_path / "two/ghostprefix_refit.safetensors"), choosing.fit

    def fit_as_the_sharded_run_did(*arguments):  # L-BFGS magnifies rounding, which is not under test
        fitted = fit(*arguments).changes
        theirs = {name: sharded[name] for name in fitted}
        assert error(theirs, dict(fitted)) < 0.05
        return Refit(theirs)

    monkeypatch.setattr(choosing, "fit", fit_as_the_sharded_run_did)
    expected = json.loads(finetune(*options, into="one", model=sunk).stdout)
    assert result["refit"]["kept"] and result["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-4
    assert ghostprefix.is_wrapped(AutoModelForCausalLM.from_pretrained(tmp_path / "two"))
