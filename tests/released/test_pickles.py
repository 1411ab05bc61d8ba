"""Pickles and saved folders name our classes by their modules, and open after those have moved."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ghostprefix
from tests.oracle import TOLERANCE, error
from tests.released.folders import restored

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


def test_the_stub_in_saved_folders_finds_its_class(tmp_path):
    exec(PINNED["stub"], names := {})
    assert (
        names["GhostConfig"].from_pretrained(restored("format-3", tmp_path / "old") / "checkpoint").model_type
        == "llama"
    )


def test_a_module_that_only_pickles_name_offers_no_function():
    assert not hasattr(import_module("ghostprefix.wrapping.state"), "record_of")
    with pytest.raises(ModuleNotFoundError):
        import_module("ghostprefix.recipes")
