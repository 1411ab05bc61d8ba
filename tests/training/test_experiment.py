import json
import re

import pytest
import torch
from transformers import AutoTokenizer, Trainer

import ghostprefix
from ghostprefix.data.corpus import Corpus
from ghostprefix.loading.source import Source
from ghostprefix.training.experiment import backcopy
from tests import zoo

pytest.importorskip("accelerate")
pytest.importorskip("matplotlib")
SHORT = ("--steps", 4, "--seq-len", 32, "--batch-size", 2, "--eval-tokens", 64, "--vocab-size", 400, "--json")
TINY = ("--layers", 1, "--width", 32, "--seeds", 2, "--set", "save_steps=2")


def test_arms_are_paired_and_an_interrupted_run_gives_the_same_results(cli, text_file, tmp_path, monkeypatch):
    steps, training_step = [], Trainer.training_step

    def spy(self, model, inputs, *args):
        steps.append((inputs["input_ids"].tolist(), sum(p.sum().item() for p in model.parameters())))
        if len(steps) == 16 + 8:
            raise KeyboardInterrupt
        return training_step(self, model, inputs, *args)

    monkeypatch.setattr(Trainer, "training_step", spy)
    summary = json.loads(cli("experiment", text_file, "-o", tmp_path / "a", *SHORT, *TINY).stdout)
    assert steps[0] == steps[4] != steps[8] == steps[12]
    assert steps[3][0] == steps[7][0] and steps[3][1] != steps[7][1]
    assert summary["verdict"] in (tmp_path / "a/report.md").read_text()
    assert [Source.open(str(tmp_path / f"a/seed-1-{arm}")).saved_n for arm in ("stock", "ghost")] == [0, 1]
    assert cli("verify", tmp_path / "a/seed-1-ghost").stdout.endswith("PASSED\n")

    cli("experiment", text_file, "-o", tmp_path / "b", *SHORT, *TINY, status=1)
    cli("experiment", text_file, "-o", tmp_path / "b", *SHORT, *TINY, "--resume")
    assert len(steps) == 16 + 8 + 10
    results = json.loads((tmp_path / "a/results.json").read_text())
    assert json.loads((tmp_path / "b/results.json").read_text()) == results
    assert [found["step"] for found in results["runs"][1]["measurements"]] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("file", "model"), [("", None), ("config.json", "new llama")])
@pytest.mark.draws
def test_from_weights_or_a_config_on_the_built_in_text(cli, folder, tmp_path, file, model):
    run = cli("experiment", "-o", tmp_path, "--from", folder / file, "--seeds", 1, *SHORT, "--steps", 1)
    summary = json.loads(run.stdout)
    assert 0 <= run.stderr.find("fewer than 3 --seeds") < run.stderr.find("Seed 0")
    assert summary["settings"]["model"] == (model or str(folder))
    assert summary["verdict"] == "too few seeds to tell"
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.draws
def test_backcopy_names_its_arms_and_shows_a_learned_n(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(backcopy, "SEQUENCES", 64)
    options = ["--task", "backcopy", "--steps", 2, "--seeds", 1, "--also", "learned", "--weight-decay", 0.3]
    printed, report = cli("experiment", "-o", tmp_path, *options).stdout, (tmp_path / "report.md").read_text()
    assert all(part in printed and part in report for part in ("n = 1", "learned n", "n, by head", "a perfect model"))
    assert "ghost2" not in printed + report and re.search(r"weight decay *\| 0\.3", report)
    stock, ghost, _ = (
        torch.tensor(run["attention_map"]["weights"])
        for run in json.loads((tmp_path / "results.json").read_text())["runs"]
    )
    assert stock[:, 0].max() == 0 < ghost[:, 0].min() and ghost.sum(1).tolist() == pytest.approx([1] * 20, 1e-4)
    assert "its own data" in cli("experiment", "a.txt", "-o", tmp_path / "b", "--task", "backcopy", status=2).stderr


def test_backcopy_copies_after_triggers_and_its_perfect_loss_is_its_entropy(tmp_path, monkeypatch):
    monkeypatch.setattr(backcopy, "SEQUENCES", 1024)
    corpus = Corpus(backcopy.rows(32), backcopy.new_tokenizer(), 32)
    ids = next(corpus.batches(1024))["input_ids"]
    is_trigger = ids[:, 1:-1] < 3
    assert ids.shape == (1024, 32) and is_trigger.any() and ids[:, 2:][is_trigger].equal(ids[:, :-2][is_trigger])
    pairs = (33 * ids[:, :-1] + ids[:, 1:])[ids[:, :-1] >= 3].bincount(minlength=33**2).view(33, 33)
    counted = -(pairs * (pairs / pairs.sum(1, keepdim=True)).log()).nansum() / ids[:, 1:].numel()
    assert 0 < backcopy.perfect_loss(corpus) - counted < 0.03  # counts on the same data overfit a little


@pytest.mark.slow
def test_a_type_with_its_own_kind_of_tokenizer_reloads_with_the_ids_it_was_trained_on(text_file, tmp_path, caplog):
    zoo.tiny("qwen2", num_hidden_layers=1, vocab_size=1000).config.save_pretrained(tmp_path / "qwen")
    short = {"steps": 1, "seq_len": 32, "seeds": 1, "vocab_size": 400, "eval_tokens": 32, "eval_data": text_file}
    summary = ghostprefix.experiment(tmp_path / "out", text_file, origin=tmp_path / "qwen/config.json", **short)
    assert "vocab_size of 1,000 becomes 400" in caplog.text
    for arm in ("stock", "ghost"):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / f"out/seed-0-{arm}")
        assert Corpus(text_file, tokenizer, 32).digest == summary["settings"]["data"]
        assert tokenizer.decode(tokenizer("Names refer.")["input_ids"], skip_special_tokens=True) == "Names refer."
