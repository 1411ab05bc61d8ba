"""Results in IPython, which is what a notebook runs."""

import json
import pickle
import sys

import pytest
import torch

import ghostprefix
from tests import zoo

pytest.importorskip("matplotlib")
shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
capture_output = pytest.importorskip("IPython.utils.capture").capture_output


@pytest.fixture
def displayed(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which the shell replaces
    running = shell.instance()

    def outputs_of(result):
        with capture_output() as captured:
            sys.modules["IPython"].display.display(result)
        return {kind: content for output in captured.outputs[::-1] for kind, content in output.data.items()}

    yield outputs_of
    running.history_manager.end_session()
    shell.clear_instance()


@pytest.mark.draws
@pytest.mark.parametrize("name", zoo.few(2, ["outliers", "attention", "experiment"]))
def test_a_dictionary_shows_its_commands_table_and_a_figure(displayed, cli, folder, text_file, tmp_path, name):
    short = {"steps": 1, "seeds": 1, "layers": 1, "width": 32, "seq_len": 16, "eval_tokens": 32, "resume": True}
    arguments, options = {
        "outliers": ([folder], {"data": text_file, "tokens": 32, "seq_len": 16}),
        "attention": ([folder, "Hello there"], {}),
        "experiment": ([tmp_path / "out"], short),
    }[name]
    result = getattr(ghostprefix, name)(*arguments, **options)
    flags = [f"--{key.replace('_', '-')}" + (value is not True) * f"={value}" for key, value in options.items()]
    printed = cli(name, *["-o"] * (name == "experiment"), *arguments, *flags).stdout
    shown = displayed(result)
    assert len(shown["text/plain"]) > 100 and printed.startswith(shown["text/plain"]) and shown["image/png"]
    assert isinstance(result, dict) and type(pickle.loads(pickle.dumps(result))) is dict and json.dumps(result)


def test_a_report_shows_its_table(displayed, llama):
    assert displayed(report := ghostprefix.verify(llama))["text/plain"] == str(report)


def test_a_script_gets_a_plain_dictionary(llama, folder):
    assert type(ghostprefix.attention(llama, torch.tensor([[3, 4]]), refit=False)) is dict
