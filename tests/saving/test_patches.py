"""Importing ghostprefix leaves other people's models alone."""

import sys
import types
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.saving import patches
from tests.oracle import tokens

PACKAGE = str(Path(ghostprefix.__file__).parent)


@pytest.fixture
def saved(folder, tmp_path):
    ghostprefix.load(folder).save_pretrained(tmp_path / "saved")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def our_code_in(call):
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {file for file in files if file.startswith(PACKAGE)}


def test_a_stock_models_call_runs_none_of_our_code(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert not our_code_in(lambda: model.generate(tokens(1, 3), max_new_tokens=2))
    assert our_code_in(lambda: ghostprefix.wrap(model)(tokens(1, 3)))
    ghostprefix.unwrap(model)
    assert not our_code_in(lambda: model(tokens(1, 3)))


def test_a_forward_may_have_a_keyword_named_model(llama):
    class Mine(LlamaForCausalLM):
        def forward(self, input_ids, model):
            return model

    assert Mine(llama.config)(tokens(1, 3), model="a") == ghostprefix.wrap(Mine(llama.config))(tokens(1, 3), model="a")


def test_every_patch_finds_its_method_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/saving.md").read_text(encoding="utf-8")
    for patch in patches.PATCHES:
        assert f"`{patch.method}`" in manual
        if find_spec(patch.module.partition(".")[0]) and ".experimental." not in patch.module:
            assert attrgetter(patch.method)(import_module(patch.module)).__code__.co_filename.startswith(PACKAGE)


@pytest.mark.parametrize("feature", [patches.SAVING, patches.LOADING])
def test_a_renamed_method_stops_only_what_needs_it(folder, saved, tmp_path, monkeypatch, feature):
    monkeypatch.setattr(patches, "_not_found", [])
    library = types.ModuleType("transformers.gone")
    library.Model = type("Model", (), {})
    patches._apply(patches.Patch(feature, library.__name__, "Model.renamed", "checkpoints.save_model"), library)
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "stock")
    model = ghostprefix.load(folder)
    uses = {
        patches.SAVING: lambda: model.save_pretrained(tmp_path / "a"),
        patches.LOADING: lambda: ghostprefix.load(saved),
    }
    with pytest.raises(
        UnsupportedModelError, match=rf"{feature} with the ghost needs transformers\.gone\.Model\.renamed"
    ):
        uses.pop(feature)()
    uses.popitem()[1]()


def test_an_engine_with_its_own_attention_gets_no_class_that_it_knows(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    [name] = AutoConfig.from_pretrained(saved).architectures
    assert name == "LlamaForCausalLM_needs_ghostprefix"
    for model in (getattr(transformers, name).from_pretrained(saved), ghostprefix.load(saved)):  # the first as TRL does
        assert ghostprefix.is_wrapped(model) and model.config.architectures == ["LlamaForCausalLM"]


def test_ctranslate2_is_refused(saved, tmp_path):
    converter = pytest.importorskip("ctranslate2.converters").TransformersConverter(str(saved))
    with pytest.raises(UnsupportedModelError, match="ctranslate2 would run this model without"):
        converter.convert(str(tmp_path / "out"))


def test_a_saved_model_that_cannot_get_its_ghost_does_not_run_until_it_can(saved):
    model = AutoModelForCausalLM.from_pretrained(saved, attn_implementation="formula_1")
    for call in (model, model.forward):
        with pytest.raises(UnsupportedModelError, match="formula_1"):
            call(tokens(1, 3))
    model.set_attn_implementation("sdpa")
    assert torch.equal(model(tokens(1, 3)).logits, ghostprefix.load(saved)(tokens(1, 3)).logits)
