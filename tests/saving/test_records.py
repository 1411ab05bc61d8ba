"""The record survives each way of saving, and is obeyed or reported on loading."""

import copy
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

import ghostprefix
from ghostprefix.loading.source import Source
from tests.oracle import TOLERANCE, error, explicit, tokens
from tests.released.folders import restored

peft = pytest.importorskip("peft")
IDS = tokens(2, 7)


@pytest.fixture
def saved(folder, tmp_path):
    ghostprefix.load(folder, n=2).save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture
def adapter(folder, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base")
    peft.get_peft_model(ghostprefix.load(base, n=2), lora()).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def lora(**options):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "init_lora_weights": False} | options)


def assert_computes(model, folder, n):
    assert error(model(IDS).logits, explicit(AutoModelForCausalLM.from_pretrained(folder), n)(IDS).logits) <= TOLERANCE


def edit(path, change):
    weights = load_file(path)
    change(weights)
    save_file(weights, draft := path.with_suffix(".new"), {"format": "pt"})
    draft.replace(path)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_a_config_saved_on_its_own(folder, tmp_path, duplicate):
    model = duplicate(ghostprefix.load(folder, n=2))
    model.config.save_pretrained(tmp_path / "a")
    AutoConfig.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert Source.open(tmp_path / "b").saved_n == 2


def test_a_stock_model_that_shares_the_config_stays_stock(llama, tmp_path):
    twin = LlamaForCausalLM(ghostprefix.wrap(llama).config)
    twin(IDS)
    twin.save_pretrained(tmp_path)
    assert not ghostprefix.is_wrapped(twin) and "ghostprefix" not in (tmp_path / "config.json").read_text()


def test_a_head_over_a_wrapped_backbone_is_saved_with_the_record(llama, tmp_path):
    ghostprefix.wrap(llama.model, n=2)
    llama.save_pretrained(tmp_path)
    assert Source.open(tmp_path).saved_n == 2


def test_unwrapping_and_saving_over_the_folder_leaves_a_stock_one(saved):
    ghostprefix.unwrap(copy.deepcopy(AutoModelForCausalLM.from_pretrained(saved))).save_pretrained(saved)
    assert not any(b"ghostprefix" in file.read_bytes() for file in saved.iterdir())


@pytest.mark.parametrize("build", [AutoModelForCausalLM.from_config, LlamaForCausalLM])
def test_a_model_built_from_a_saved_config_runs_with_the_ghost(folder, saved, build):
    model = build(AutoConfig.from_pretrained(saved))
    model.load_state_dict(load_file(saved / "model.safetensors"))
    assert_computes(model.forward, folder, 2)


def test_the_ghost_that_loading_brings_gives_way_to_one_that_is_asked_for(folder, saved):
    model = AutoModelForCausalLM.from_pretrained(saved)
    assert ghostprefix.verify(model, n=3).passed
    assert_computes(model, folder, 2)
    assert_computes(ghostprefix.wrap(model, n=3), folder, 3)


@pytest.mark.parametrize("name", ["checkpoint", "adapter", "adapter-added-later"])
def test_format_1_opens_with_its_ghost_through_the_auto_classes(monkeypatch, tmp_path, name):
    monkeypatch.chdir(restored("format-1", tmp_path / "released"))
    pins = load_file("logits.safetensors")
    assert error(AutoModelForCausalLM.from_pretrained(name)(pins["ids"]).logits, pins[name]) <= TOLERANCE


def test_a_named_adapter_added_later_and_an_adapters_config_on_its_own(folder, tmp_path):
    model = peft.get_peft_model(ghostprefix.load(folder, n=2), lora(), adapter_name="first")
    model.add_adapter("second", lora())
    model.save_pretrained(tmp_path)
    model.peft_config["second"].save_pretrained(tmp_path / "second")
    assert [Source.open(tmp_path / name).saved_n for name in ("first", "second")] == [2, 2]
    stock = AutoModelForCausalLM.from_pretrained(folder)
    assert ghostprefix.is_wrapped(peft.PeftModel.from_pretrained(stock, tmp_path, subfolder="second"))


def test_an_adapter_is_refused_by_a_model_that_was_given_another_n(folder, adapter):
    with pytest.raises(ValueError, match="trained with n=2, and this model has n=3"):
        peft.PeftModel.from_pretrained(ghostprefix.load(folder, n=3), adapter)


def test_an_adapter_is_not_opened_by_name_on_a_base_that_has_changed(cli, adapter, tmp_path):
    cli("verify", adapter)
    edit(adapter.with_name("base") / "model.safetensors", lambda weights: weights["model.norm.weight"][3].add_(0.01))
    assert "not those that the adapter" in cli("export", adapter, "-o", tmp_path / "out", status=2).stderr
    with pytest.warns(UserWarning, match="not those that the adapter"):
        AutoModelForCausalLM.from_pretrained(adapter)


def test_an_adapter_on_a_base_that_was_merged_in_memory_needs_that_base(folder, adapter, tmp_path, recwarn):
    model = peft.get_peft_model(ghostprefix.load(adapter).merge_and_unload(), lora())
    model.save_pretrained(second := tmp_path / "second")
    with pytest.raises(ValueError, match="trained or merged in memory"):
        ghostprefix.export(second, tmp_path / "out")
    ghostprefix.load(adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    for base in (ghostprefix.load(adapter).merge_and_unload(), ghostprefix.load(tmp_path / "merged")):
        assert error(peft.PeftModel.from_pretrained(base, second)(IDS).logits, model(IDS).logits) <= TOLERANCE
    assert not [each for each in recwarn if "not those" in str(each.message)]


@pytest.mark.parametrize("file", ["base/model.safetensors", "adapter/adapter_model.safetensors"])
def test_missing_weights_under_or_in_an_adapter_are_refused(cli, adapter, tmp_path, file):
    edit(tmp_path / file, lambda weights: weights.pop(next(key for key in weights if "v_proj" in key)))
    assert "v_proj" in cli("verify", adapter, status=2).stderr
    assert "v_proj" in cli("export", adapter, "-o", tmp_path / "out", status=2).stderr


@pytest.mark.parametrize("trust", [False, True])
def test_no_code_from_the_folder_runs(saved, folder, tmp_path, monkeypatch, trust):
    (saved / "needs_ghostprefix.py").write_text("raise SystemExit('the stub ran')")
    assert_computes(ghostprefix.load(saved, trust_remote_code=trust), folder, 2)
    (tmp_path / "planted.py").write_text("raise SystemExit('parent_library ran')")
    monkeypatch.syspath_prepend(tmp_path)
    (model := peft.get_peft_model(ghostprefix.load(folder), lora(task_type=None))).save_pretrained(tmp_path / "a")
    config = json.loads((path := tmp_path / "a/adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"auto_mapping": config["auto_mapping"] | {"parent_library": "planted"}}))
    assert error(ghostprefix.load(path.parent)(IDS).logits, model(IDS).logits) <= TOLERANCE
