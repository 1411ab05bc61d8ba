"""Exports and int8 graphs of refitted models, against the model that was saved."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.quantizing.engine import Engine
from tests import refits, zoo
from tests.oracle import TOLERANCE, error, tokens

peft = pytest.importorskip("peft")
TEXT = "The name of the class"
WHOLE_CONTEXT = {"sliding_window": None}
needs_5 = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="needs transformers 5")


def saved(root, model_type="llama", *, n=1, lora=False, **settings):
    settings |= WHOLE_CONTEXT if "sliding_window" in zoo.config_fields(model_type) else {}
    settings |= {"use_sliding_window": False} if model_type.startswith("qwen") else {}
    settings |= {"vocab_size": 321} if model_type == "qwen2" else {}  # its tokenizer's class adds a token
    base, tokenizer = refits.saved(root / "base", model_type, **settings)
    model = refits.refitted(ghostprefix.load(base, n=n))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model.save_pretrained(root / "source")
    tokenizer.save_pretrained(root / "source")
    return root / "source", model.eval()(torch.tensor([tokenizer(TEXT)["input_ids"]])).logits


def stock_logits(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert not ghostprefix.is_wrapped(model)
    return model(torch.tensor([tokenizer(TEXT)["input_ids"]])).logits


CASES = [("llama", "llama"), ("gemma", "gemma"), ("phi3", "llama"), ("mistral", "llama"), ("qwen2", "llama")]
CASES += [("helium", "llama"), ("granite", "granite"), *[("mixtral", "granitemoe")] * (not zoo.IS_TRANSFORMERS_4)]


@pytest.mark.parametrize("case", zoo.few(3, CASES), ids="-".join)
def test_a_ghost_token_cancels_the_biases(tmp_path, case):
    source, expected = saved(tmp_path, case[0], n=2, lora=case[0] == "llama", tie_word_embeddings=True)
    assert ghostprefix.export(source, out := tmp_path / "out").passed
    assert error(stock_logits(out)[:, 2:, :-1], expected) <= 10 * TOLERANCE
    assert AutoModelForCausalLM.from_pretrained(out).config.model_type == case[1]


@needs_5
@pytest.mark.parametrize("model_type", zoo.few(1, ["mistral", "llama", "gemma", "phi3", "qwen2", "mixtral"]))
def test_sinks_take_the_biases_as_they_are(tmp_path, model_type):
    source, expected = saved(tmp_path, model_type, lora=model_type == "mistral")
    assert ghostprefix.export(source, tmp_path / "out", sinks=True).passed
    assert error(stock_logits(tmp_path / "out"), expected) <= 10 * TOLERANCE


def test_a_token_export_with_biases_opens_verifies_and_refuses_what_would_spoil_it(cli, text_file, tmp_path):
    source, expected = saved(tmp_path)
    ghostprefix.export(source, out := tmp_path / "out")
    model, ids = ghostprefix.load(out), torch.tensor([AutoTokenizer.from_pretrained(out)(TEXT)["input_ids"]])
    assert error(model(inputs_embeds=model.get_input_embeddings()(ids)).logits[:, 1:, :-1], expected) <= 10 * TOLERANCE
    assert ghostprefix.generate(out, TEXT, max_new_tokens=3) == ghostprefix.generate(source, TEXT, max_new_tokens=3)
    with pytest.raises(ghostprefix.UnsupportedModelError, match="too few"):
        model(ids[:, 1:])
    with pytest.raises(ghostprefix.UnsupportedModelError, match="Train its source"):
        model.train()(ids)
    assert "Train its source" in cli("finetune", out, text_file, "-o", tmp_path / "a", "--seq-len", 16, status=2).stderr
    assert ghostprefix.export(out, tmp_path / "half", dtype="bfloat16").passed
    weights = {name: weight.clone() for name, weight in load_file(out / "model.safetensors").items()}
    weights["model.layers.1.self_attn.v_proj.bias"] *= 1.1
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    assert "first not zero in model.layers.1.self_attn.v_proj" in cli("verify", out, status=1).stdout


def test_a_bias_behind_the_keys_norm_is_merged_and_no_stock_model_takes_it(cli, tmp_path):
    source, expected = saved(tmp_path, "qwen3", lora=True)
    for options in ([], ["--sinks"]):
        assert "a bias at a norm" in cli("export", source, "-o", tmp_path / "out", *options, status=2).stderr
    ghostprefix.export(source, tmp_path / "out", merge=True)
    ids = torch.tensor([AutoTokenizer.from_pretrained(source)(TEXT)["input_ids"]])
    assert error(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, expected) <= TOLERANCE


@needs_5
@pytest.mark.parametrize("model_type", zoo.few(2, ["qwen3", "phi3", "llama", "gpt2"]))
def test_int8_is_far_nearer_to_it_than_to_the_model_without_its_refit(tmp_path, monkeypatch, model_type):
    pytest.importorskip("onnxscript")
    monkeypatch.setattr("ghostprefix.quantizing.calibration.STEPS", 2)
    source, ids = saved(tmp_path, model_type, lora=model_type == "qwen3")[0], tokens(2, 7)
    ghostprefix.quantize(source, tmp_path / "out", tokens=512, eval_tokens=32, seq_len=32)
    right, wrong = (ghostprefix.load(path)(ids).logits for path in (source, tmp_path / "base"))
    assert (Engine(tmp_path / "out/model.onnx").step(ids)[0] - right).norm() < (wrong - right).norm() / 3
