import json

import pytest
from transformers import AutoTokenizer

import ghostprefix
from ghostprefix.measuring.report import overview

SMALL = ("--seq-len", 32, "--tokens", 64)


@pytest.fixture
def saved(folder, tmp_path):
    path = tmp_path / "_$\\bad{$ \x1b<b>"
    ghostprefix.load(folder).save_pretrained(path)
    AutoTokenizer.from_pretrained(folder).save_pretrained(path)
    return path


def test_models_run_as_saved_and_compare_shows_both_ways(cli, folder, saved, text_file):
    def measured(*arguments):
        models = json.loads(cli("outliers", *arguments, "--data", text_file, "--json", *SMALL).stdout)["models"]
        return [(m["n"], m["perplexity"], m["max_inf_norm"], m["mean_kurtosis"]) for m in models]

    stock, ghost = measured(folder, saved)
    assert (stock[0], ghost[0]) == (0, 1) and stock[1] != ghost[1]
    assert measured(folder, "--compare", "--no-refit") == measured(saved, "--compare", "--no-refit") == [stock, ghost]


@pytest.mark.draws
def test_names_stay_text_in_the_table_and_the_figure(cli, saved, tmp_path):
    pytest.importorskip("matplotlib")
    output = cli("outliers", saved, "--compare", "--no-refit", "--layers", "--plot", tmp_path / "a.svg", *SMALL).stdout
    assert "\\x1b<b> + ghost" in output and "(Pearson)" in output and "(excess)" in output
    drawing = (tmp_path / "a.svg").read_text()
    assert "\x1b" not in drawing and "<b>" not in drawing and "&lt;b&gt; + ghost" in drawing


def test_token_text_is_escaped(cli, folder):
    [result] = json.loads(cli("outliers", folder, "--json", *SMALL).stdout)["models"]
    result["outliers"]["top"] = [{"text": "\x1b[2J\n", "share": 0.5}]
    assert r"'\x1b[2J\n' 50.0%" in overview([result])


def test_a_bad_figure_name_fails_first(cli):
    pytest.importorskip("matplotlib")
    assert "ends in .png" in cli("outliers", "none", "--plot", "a.doc", status=2).stderr
