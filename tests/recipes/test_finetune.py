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
from ghostprefix.models.source import Source
from tests import zoo
from tests.oracle import error, explicit, tokens

pytest.importorskip("peft")
SHORT = ("--no-refit", "--steps", 6, "--seq-len", 32, "--lr", 1e-2, "--set", "save_steps=2", "--json")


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
        (("--lr", "nan"), "must be a positive number"),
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


@pytest.fixture(scope="module")
def sunk(folder, tmp_path_factory):
    """A model that has learned its text, so that many ghosts cost it much."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model.get_input_embeddings().weight.data[:, 0] = 1
    ids, optimizer = (
        torch.tensor(tokenizer(zoo.TEXT)["input_ids"]).unfold(0, 16, 16),
        torch.optim.Adam(model.parameters(), 3e-3),
    )
    for batch in ids.split(16) * 4:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(path := tmp_path_factory.mktemp("sunk"))
    tokenizer.save_pretrained(path)
    return path


@pytest.mark.parametrize("options", zoo.few(1, [(), ("--lora",), ("--load-in-4bit", "--gradient-checkpointing")]))
def test_training_starts_from_a_refit_that_helps(finetune, sunk, tmp_path, options):
    if "--load-in-4bit" in options:
        pytest.importorskip("bitsandbytes")
    output = finetune(*options, "--refit", "--lr", 1e-9, "--steps", 1, "--seq-len", 16, "--n", 40, model=sunk)
    scores, refit = (json.loads(output.stdout)[key] for key in ("perplexity", "refit"))
    assert "The refit was kept" in output.stderr and refit["perplexity"] < scores["before"]
    assert scores["after"] == pytest.approx(refit["perplexity"], rel=1e-4)
    assert ghostprefix.verify(tmp_path / "out").passed


def test_an_adapter_keeps_its_refit_while_the_rank_that_was_asked_for_trains(finetune, sunk, text_file, tmp_path):
    options = (
        "--lora",
        "--set",
        "lora.r=4",
        "--refit",
        "--seq-len",
        16,
        "--n",
        40,
        "--eval-data",
        text_file,
        "--eval-tokens",
        64,
    )
    finetune(*options, "--steps", 1, into="short", model=sunk)
    after = json.loads(finetune(*options, "--set", "weight_decay=1", model=sunk).stdout)["perplexity"]["after"]
    short, long = (weights(tmp_path / name) for name in ("short", "out"))
    for name in (name for name in long if "lora_A" in name):
        assert short[name][:4].equal(long[name][:4]) and not short[name][4:].equal(long[name][4:])
        assert short[other := name.replace("lora_A", "lora_B")][:, :4].equal(long[other][:, :4])
    reloaded = ghostprefix.outliers(tmp_path / "out", data=text_file, seq_len=16, tokens=64)
    assert reloaded["perplexity"] == pytest.approx(after, rel=1e-4)


def test_a_refit_is_not_begun_where_it_cannot_pay_or_be_judged(finetune, sunk, monkeypatch):
    monkeypatch.setattr("ghostprefix.recipes.refit.refit_if_better", lambda *_, **__: pytest.fail("it was begun"))
    assert (
        "nothing to gain"
        in json.loads(finetune("--refit", "--steps", 1, "--n", 0.001, model=sunk).stdout)["refit"]["reason"]
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(sunk), AutoTokenizer.from_pretrained(sunk)
    assert "too little text" in ghostprefix.refit(model, tokenizer, [zoo.TEXT[:600]], seq_len=16, n=40)["reason"]


def test_no_refit_a_control_and_a_model_that_has_the_ghost_are_not_refitted(finetune, sunk, tmp_path):
    for into, model, options in [
        ("a", sunk, []),
        ("b", sunk, ["--refit", "--no-ghost"]),
        ("c", tmp_path / "a", ["--refit"]),
    ]:
        assert json.loads(finetune(*options, into=into, model=model).stdout)["refit"] is None


def test_one_call_refits_a_model_in_memory_or_leaves_its_weights_alone(sunk, monkeypatch):
    def attempt():
        model = AutoModelForCausalLM.from_pretrained(sunk)
        result = ghostprefix.refit(model, AutoTokenizer.from_pretrained(sunk), [zoo.TEXT], seq_len=16, n=40)
        assert ghostprefix.is_wrapped(model)
        return result["kept"], error(dict(model.state_dict()), weights_in_order(model, sunk))

    def weights_in_order(model, path):
        return {name: weights(path)[name] for name in model.state_dict()}

    assert attempt() > (True, 0.01)
    monkeypatch.setattr("ghostprefix.training.refit.neurons.balance", lambda mlp, _: mlp.down_proj.weight.mul_(-50))
    assert attempt() == (False, 0)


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
    monkeypatch.setattr("ghostprefix.defaults.LEAST_TOKENS_READ", 0)
    said = finetune("--steps", 1, "--batch-size", 1, "--eval-tokens", 32).stderr
    assert "tokens: 1,024, sequences: 32 (stopped at the budget)" in said


def refitted_in_memory(path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    assert ghostprefix.refit(model, tokenizer, [zoo.TEXT], seq_len=16, n=40)["kept"]
    return model


def test_a_refit_in_memory_reaches_dpos_reference_and_must_be_saved_before_an_adapter(sunk, tmp_path):
    peft, trl, datasets = (pytest.importorskip(name) for name in ("peft", "trl", "datasets"))
    model, ids, lora = refitted_in_memory(sunk), tokens(1, 7), peft.LoraConfig(task_type="CAUSAL_LM")
    expected, pairs = model(ids).logits, datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    settings = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none")
    assert error(trl.DPOTrainer(model, args=settings, train_dataset=pairs).ref_model(ids).logits, expected) < 1e-5
    for add in (lambda: peft.get_peft_model(model, lora), lambda: model.add_adapter(lora)):
        with pytest.raises(ValueError, match=r"refitted in memory.*save_pretrained"):
            add()
    model.save_pretrained(tmp_path / "base")
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    assert error(ghostprefix.load(tmp_path / "adapter")(ids).logits, expected) < 1e-5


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
from ghostprefix.models.source import Source

load, step = Source.model_to_wrap, Trainer.training_step

def model_to_wrap(*args, **kwargs):
    assert os.environ["RANK"] == "0"
    return load(*args, **kwargs)

def training_step(trainer, *args):
    if trainer.state.global_step == int(os.environ["STOP_AT"]):
        os._exit(9)
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    for weight in (*trainer.optimizer.param_groups[0]["params"], *moments):
        assert isinstance(weight, DTensor) and 2 * weight.to_local().numel() == weight.numel()
    return step(trainer, *args)

Source.model_to_wrap, Trainer.training_step = model_to_wrap, training_step
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", zoo.few(1, [("--lora", "--gradient-checkpointing"), ()], pytest.mark.sweep))
def test_fsdp2_shards_loads_once_resumes_and_matches_one_process(finetune, sunk, text_file, tmp_path, options):
    options = (*options, "--refit", "--n", 40, "--seq-len", 16, "--lr", 1e-3, "--set", "adam_epsilon=1e-3")
    options += ("--set", "weight_decay=1")
    expected = json.loads(finetune(*options, into="one", model=sunk).stdout)
    (script := tmp_path / "watched.py").write_text(WATCHED)
    command = [script, "finetune", sunk, text_file, "-o", tmp_path / "two", *SHORT, *options, "--batch-size", 2]
    assert launch(2, *command, env=os.environ | {"STOP_AT": "3"}).returncode
    assert (tmp_path / "two/checkpoints/checkpoint-2/complete").exists()
    output = launch(
        2, *command, "--resume", env=os.environ | {"STOP_AT": "0"}, stdout=subprocess.PIPE, check=True
    ).stdout
    result = json.loads(output[output.index("{") :])
    assert result["refit"]["kept"] and result["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-4
    assert ghostprefix.is_wrapped(AutoModelForCausalLM.from_pretrained(tmp_path / "two"))
