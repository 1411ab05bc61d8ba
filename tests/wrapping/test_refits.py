"""A refit goes wherever the weights that were trained on it go, or the way is refused."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import ghostprefix
from ghostprefix.errors import InputError, UnsupportedModelError
from ghostprefix.wrapping.folding import give_refit
from tests import refits
from tests.oracle import TOLERANCE, error, explicit, tokens
from tests.wrapping.test_softmaxes import lora, resume

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
IDS = tokens(2, 7)
load = AutoModelForCausalLM.from_pretrained


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_gives(model, expected):
    assert error(logits(model), expected) <= TOLERANCE


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    """The folder of each adapter, and the logits that it must give."""
    root, expected = tmp_path_factory.mktemp("adapters"), {}
    for name in ("stock", "wrapped", "five", "six"):
        model = peft.get_peft_model(
            load(folder) if name == "stock" else ghostprefix.load(folder), lora(target_modules="all-linear")
        )
        if token := {"five": 5, "six": 6}.get(name):
            refits.refitted(model, token)
        model.save_pretrained(root / name)
        expected[name] = logits(model)
    return root, expected


def test_a_llama_becomes_an_ordinary_one_with_attention_bias(folder, tmp_path):
    (model := refits.refitted(ghostprefix.load(folder))).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["ghostprefix"]["format"] == 2
    ordinary = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, attention_bias=True))
    ordinary.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_gives(explicit(ordinary), logits(model))
    assert_gives(load(tmp_path), logits(model))
    assert_gives(load(tmp_path, config=AutoConfig.from_pretrained(folder)), logits(model))
    assert error(logits(ghostprefix.load(folder)), logits(model)) > 100 * TOLERANCE


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen3"])
def test_biases_without_a_setting_take_a_format_that_earlier_releases_refuse(model_type, tmp_path, monkeypatch):
    base, _ = refits.saved(tmp_path / "base", model_type)
    (model := refits.refitted(ghostprefix.load(base))).save_pretrained(out := tmp_path / "out")
    for again in (load(out), ghostprefix.load(out), pickle.loads(pickle.dumps(model))):
        assert_gives(again, logits(model))
    assert ghostprefix.verify(out).passed
    with pytest.raises(UnsupportedModelError, match="no place for the refit's biases"):
        ghostprefix.unwrap(model).save_pretrained(tmp_path / "stock")
    weights = {key: x.clone() for key, x in load_file(out / "model.safetensors").items() if "o_proj.bias" not in key}
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lack .*o_proj\.bias"):
        load(out)
    monkeypatch.setattr("ghostprefix.wrapping.record.FORMAT", 3)
    with pytest.raises(InputError, match="Upgrade ghostprefix"):
        load(out)


@pytest.mark.parametrize(("model_type", "options"), [("llama", {"use_dora": True}), ("gpt2", {}), ("qwen3", {})])
@pytest.mark.parametrize("is_refitted_first", [False, True])
def test_an_adapter_carries_the_refit_over_the_published_base(model_type, options, is_refitted_first, tmp_path):
    base, _ = refits.saved(tmp_path / "base", model_type)
    model, config = ghostprefix.load(base), lora(target_modules="all-linear", **options)
    refit, folded = refits.some_refit(model), logits(refits.refitted(ghostprefix.load(base)))
    if is_refitted_first:
        give_refit(model, refit)
    model = peft.get_peft_model(model, config)
    if not is_refitted_first:
        give_refit(model, refit)
    model.save_pretrained(out := tmp_path / "out")
    assert json.loads((out / "adapter_config.json").read_text())["ghostprefix"]["format"] == 4
    expected = logits(model)
    by_transformers = [] if options else [load(out)]  # which loads DoRA wrongly, even on a stock model
    for again in (ghostprefix.load(out), *by_transformers, peft.PeftModel.from_pretrained(load(base), out)):
        assert_gives(again, expected)
    with model.disable_adapter():  # which is a trainer's reference
        assert_gives(model, folded)
    assert_gives(copy.deepcopy(model).unload(), folded)
    assert error(again.unload().state_dict(), load(base).state_dict()) == 0
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_gives(load(tmp_path / "merged"), expected)


def test_each_adapter_keeps_its_own_through_switching_swapping_and_resuming(adapters, folder, tmp_path):
    root, expected = adapters
    model = peft.PeftModel.from_pretrained(load(folder), root / "five", "five")
    for name in ("six", "wrapped", "stock"):
        model.load_adapter(root / name, name)
    for name in expected:
        model.set_adapter(name)
        assert_gives(model, expected[name])
        assert_gives(copy.deepcopy(model).merge_and_unload(), expected[name])
    with model.disable_adapter():
        assert_gives(model, logits(load(folder)))
    with pytest.raises(InputError, match="different refits"):
        model(IDS, adapter_names=["five", "six"])
    model = peft.PeftModel.from_pretrained(load(folder), root / "stock", is_trainable=True)
    for name in ("five", "wrapped", "six", "stock"):
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(root / name)))
        assert_gives(model, expected[name])
    resume(model, shutil.copytree(root / "six", tmp_path / "checkpoint"), tmp_path)
    assert_gives(model, expected["six"])


def test_an_adapter_whose_refit_is_lost_doubled_or_unwrapped_is_refused(adapters, folder, tmp_path):
    path = shutil.copytree(adapters[0] / "five", tmp_path / "adapter")
    refits.refitted(ghostprefix.load(folder)).save_pretrained(tmp_path / "refitted")
    with pytest.raises(InputError, match="has one in its weights"):
        peft.PeftModel.from_pretrained(load(tmp_path / "refitted"), path)
    with pytest.raises(UnsupportedModelError, match="a stock adapter has no place"):
        ghostprefix.unwrap(ghostprefix.load(path)).save_pretrained(tmp_path / "stock")
    shutil.copy(adapters[0] / "six/ghostprefix_refit.safetensors", path)
    with pytest.raises(InputError, match="which is damaged"):
        ghostprefix.load(path)
    (path / "ghostprefix_refit.safetensors").unlink()
    with pytest.raises(InputError, match="which is missing"):
        load(path)


def test_a_model_that_has_trained_since_its_refit_must_be_saved_before_an_adapter(folder, tmp_path):
    model = refits.refitted(ghostprefix.load(folder))
    model.model.layers[0].self_attn.o_proj.bias.data += 1
    expected = logits(model)
    with pytest.raises(InputError, match=r"has changed since.*save_pretrained"):
        peft.get_peft_model(model, lora())
    model.save_pretrained(tmp_path / "base")
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "adapter")
    assert_gives(ghostprefix.load(tmp_path / "adapter"), expected)


def test_prompt_tuning_carries_it_too(folder, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    expected = logits(model := peft.get_peft_model(refits.refitted(ghostprefix.load(folder)), config))
    model.save_pretrained(tmp_path)
    assert_gives(ghostprefix.load(tmp_path), expected)
    assert_gives(model, expected)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_resuming_brings_the_checkpoints_biases_and_takes_away_those_that_it_lacks(model_type, tmp_path):
    base, _ = refits.saved(tmp_path / "base", model_type)
    models = {"refitted": refits.refitted(ghostprefix.load(base)), "wrapped": ghostprefix.load(base)}
    model = load(base)
    for name, saved in models.items():
        saved.save_pretrained(tmp_path / name)
        resume(model, tmp_path / name, tmp_path)
        assert_gives(model, logits(saved))


@pytest.mark.parametrize("with_lora", [False, True])
def test_dpos_reference_is_the_refitted_model(folder, tmp_path, with_lora):
    trl, datasets = (pytest.importorskip(name) for name in ("trl", "datasets"))
    expected = logits(model := refits.refitted(ghostprefix.load(folder)))
    pairs = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    settings = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none")
    trainer = trl.DPOTrainer(model, args=settings, train_dataset=pairs, peft_config=lora() if with_lora else None)
    if with_lora:
        with trainer.model.disable_adapter():
            assert_gives(trainer.model, expected)
    else:
        assert_gives(trainer.ref_model, expected)


def test_a_4_bit_base_is_saved_with_an_adapter_and_not_alone(folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = refits.refitted(ghostprefix.load(folder, **options))
    with pytest.raises(UnsupportedModelError, match="cannot hold their refit"):
        model.save_pretrained(tmp_path / "alone")
    (model := peft.get_peft_model(model, lora())).save_pretrained(tmp_path / "adapter")
    assert_gives(ghostprefix.load(tmp_path / "adapter", **options), logits(model))
    assert (tmp_path / "adapter/ghostprefix_refit.safetensors").exists()


def test_outliers_measures_an_adapter_with_its_refit_and_leaves_it_there(adapters):
    model, expected = ghostprefix.load(adapters[0] / "five"), adapters[1]["five"]
    perplexity = torch.nn.functional.cross_entropy(expected[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()).exp()
    assert ghostprefix.outliers(model, IDS)["perplexity"] == pytest.approx(perplexity.item(), 1e-4)
    assert_gives(model, expected)
