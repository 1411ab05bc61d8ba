import json

import pytest
from transformers import AutoTokenizer, Trainer

import ghostprefix
from ghostprefix.data.corpus import Corpus
from ghostprefix.models.source import Source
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
    summary = json.loads(
        cli("experiment", "-o", tmp_path, "--from", folder / file, "--seeds", 1, *SHORT, "--steps", 1).stdout
    )
    assert summary["settings"]["model"] == (model or str(folder))
    assert summary["verdict"] == "one seed cannot tell"
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_type_with_its_own_kind_of_tokenizer_reloads_with_the_ids_it_was_trained_on(text_file, tmp_path, caplog):
    zoo.tiny("qwen2", num_hidden_layers=1, vocab_size=1000).config.save_pretrained(tmp_path / "qwen")
    short = {"steps": 1, "seq_len": 32, "seeds": 1, "vocab_size": 400, "eval_tokens": 32, "eval_data": text_file}
    summary = ghostprefix.experiment(tmp_path / "out", text_file, origin=tmp_path / "qwen/config.json", **short)
    assert "vocab_size of 1,000 becomes 400" in caplog.text
    for arm in ("stock", "ghost"):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / f"out/seed-0-{arm}")
        assert Corpus.read(text_file, tokenizer, 32).digest == summary["settings"]["data"]
        assert tokenizer.decode(tokenizer("Names refer.")["input_ids"], skip_special_tokens=True) == "Names refer."
