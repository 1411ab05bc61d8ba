import re
import runpy
from pathlib import Path

import pytest

from ghostprefix.loading.source import Source

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(monkeypatch, script, *arguments):
    monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize(("script", "needs"), [("trainer.py", "accelerate"), ("trl_lora.py", "trl")])
def test_training_examples_save_a_refitted_model(monkeypatch, cli, sunk, text_file, tmp_path, script, needs):
    pytest.importorskip(needs)
    run(monkeypatch, script, sunk, text_file, tmp_path)
    assert Source.open(str(tmp_path)).saved_n == 1
    assert "refit" in (tmp_path / ("adapter_config.json" if needs == "trl" else "config.json")).read_text()
    assert cli("verify", tmp_path).stdout.endswith("PASSED\n")


def test_compare(monkeypatch, folder, capsys):
    run(monkeypatch, "compare.py", folder)
    stock, ghost = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert ghost < stock == 100


def test_own_gpt(monkeypatch, text_file, capsys):
    run(monkeypatch, "own_gpt.py", text_file, 2)
    printed = capsys.readouterr().out
    stock, ghost = map(float, re.findall(r"ghost_attention (\S+)", printed))
    assert stock == 0 < ghost and printed.endswith("PASSED\n")


def test_encoder(monkeypatch, cli, bert_folder, tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "rows.csv").write_text("text,label\n" + "a good name,1\nan error,0\n" * 4)
    run(monkeypatch, "encoder.py", bert_folder, tmp_path / "rows.csv", tmp_path / "out")
    assert Source.open(tmp_path / "out").saved_n == 1
    assert cli("verify", tmp_path / "out").stdout.endswith("PASSED\n")


@pytest.mark.slow
def test_encoder_int8(monkeypatch, bert_folder, text_file, capsys):
    pytest.importorskip("onnxruntime")
    run(monkeypatch, "encoder_int8.py", bert_folder, text_file)
    stock, ghost = re.findall(r"perplexity (\S+) in float, (\S+) in int8", capsys.readouterr().out)
    assert stock[0] != ghost[0] and all(float(x) == pytest.approx(float(y), 0.2) for x, y in (stock, ghost))
