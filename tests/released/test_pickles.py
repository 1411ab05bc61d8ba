"""Pickles and saved folders name our classes by their modules, and open after those have moved."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ghostprefix
from tests.oracle import TOLERANCE, error

ROOT = Path(__file__).with_name("pickles-85b1880")
PINNED = json.loads((ROOT / "pinned.json").read_text())


@pytest.mark.skipif(transformers.__version__[0] != PINNED["transformers"][0], reason="holds objects of another version")
@pytest.mark.parametrize("name", ["by-layer", "sinks", "encoder", "patched"])
def test_a_pickle_with_any_kind_of_hook_runs_and_saves(name, tmp_path):
    outputs, model = load_file(ROOT / "outputs.safetensors"), torch.load(ROOT / f"{name}.pickle", weights_only=False)
    model.save_pretrained(tmp_path)
    for each in (
        model,
        ghostprefix.load(tmp_path),
        ghostprefix.wrap(torch.load(ROOT / f"{name}.pickle", weights_only=False)),
    ):
        assert ghostprefix.is_wrapped(each)
        assert error(each(outputs["ids"])[0], outputs[name]) <= TOLERANCE
    assert not ghostprefix.is_wrapped(ghostprefix.unwrap(model))


def test_the_stub_in_saved_folders_finds_its_class():
    exec(PINNED["stub"], names := {})
    assert names["GhostConfig"].from_pretrained(ROOT.with_name("format-3") / "checkpoint").model_type == "llama"
