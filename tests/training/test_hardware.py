"""Precision, memory and devices, as far as one CPU can show them."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import ghostprefix
from ghostprefix.errors import InputError
from ghostprefix.loading import loader as memory
from ghostprefix.loading.loader import Loader
from ghostprefix.loading.merging import merging
from ghostprefix.loading.source import Source
from ghostprefix.options import Loading
from ghostprefix.training import sharding
from tests.oracle import tokens

peft = pytest.importorskip("peft")
SHORT = {"steps": 1, "seq_len": 32, "eval_tokens": 32, "refit": False}


@pytest.fixture
def finetune(folder, text_file, tmp_path):
    return lambda **options: ghostprefix.finetune(folder, tmp_path / "out", text_file, **SHORT | options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("options", [{}, {"lora": True, "overrides": {"lora.modules_to_save": ["lm_head"]}}])
def test_weights_that_train_in_half_precision_are_refused(finetune, no_weights, dtype, options):
    with pytest.raises(InputError, match="lose most of their updates"):
        finetune(dtype=dtype, **options)


def test_mixed_precision_moves_every_weight_that_half_precision_would_not(finetune, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 sets it, for every later test
    finetune(overrides={"bf16": True})
    before, after = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "out"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert (before[name] != after[name]).float().mean() > 0.99
    assert (before[name].bfloat16() != after[name].bfloat16()).float().mean() < 0.5


def test_scoring_does_not_repack_4_bit_weights(finetune, monkeypatch):
    modules = pytest.importorskip("bitsandbytes.nn.modules")
    monkeypatch.setattr(modules, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(modules, "_convert_weight_packed_for_cpu", lambda *_: pytest.fail("they were repacked"))
    assert finetune(load_in_4bit=True, overrides={"eval_strategy": "steps"})["steps"] == 1


def test_the_memory_check_counts_what_training_needs(finetune, folder, no_weights, monkeypatch):
    weights = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "available_memory", lambda device: 3 * weights)
    with pytest.raises(InputError, match="Try --lora, or --gradient-checkpointing") as refusal:
        finetune(batch_size=1, seq_len=2)
    assert "bfloat16" not in str(refusal.value)
    with pytest.raises(InputError, match="Try --load-in-4bit"):
        finetune(lora=True, batch_size=64)


def test_a_model_for_a_gpu_is_loaded_straight_onto_it(folder, monkeypatch):
    asked, load = [], Source.stock_model
    monkeypatch.setattr(Source, "stock_model", lambda source, device_map, **_: asked.append(device_map) or load(source))
    monkeypatch.setattr(memory, "available_memory", lambda device: None)
    vars(loading := Loader(Loading()))["target"] = torch.device("cuda:1")
    loading.model(Source.open(folder), n=0)
    assert asked == [{"": torch.device("cuda:1")}]


def test_a_switched_off_adapter_is_measured_without_a_copy(llama):
    model = peft.get_peft_model(llama, peft.LoraConfig(target_modules="all-linear"))
    own = {id(weight) for weight in model.parameters()}
    with model.disable_adapter(), merging(model) as plain:
        assert {id(weight) for weight in plain.parameters()} < own


@pytest.mark.parametrize("refits", [False, True])
def test_layer_by_layer_holds_one_layer_on_the_device_and_changes_no_result(folder, text_file, monkeypatch, refits):
    def run(model):
        if refits:
            tokenizer = Source.open(folder).tokenizer()
            return ghostprefix.refit(model, tokenizer, text_file, seq_len=16, n=40)["perplexity"]
        return model(tokens(1, 7)).logits.sum().item()

    def move(module, place, *rest):
        if place == device:
            away.update(module.modules())
            most.append(sum(layer in away for layer in model.model.layers))
            return module
        away.difference_update(module.modules())
        return to(module, place, *rest)

    expected, model = run(AutoModelForCausalLM.from_pretrained(folder)), AutoModelForCausalLM.from_pretrained(folder)
    device, to, away, most, ran_at_home = torch.device("cuda"), nn.Module.to, set(), [], []
    monkeypatch.setattr(nn.Module, "to", move)
    for linear in (model.lm_head, *(layer.mlp.up_proj for layer in model.model.layers)):
        linear.register_forward_pre_hook(lambda m, _, own=linear: ran_at_home.append(m is own and m not in away))
    with sharding.streamed(model, device):
        assert run(model) == expected is not None
    assert max(most) == 1 and not away and ran_at_home and not any(ran_at_home)
