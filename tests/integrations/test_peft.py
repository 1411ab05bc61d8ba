import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import ghostprefix
from tests import zoo
from tests.oracle import assert_exact, tokens

peft = pytest.importorskip("peft")
IDS = tokens(2, 9)
LORA = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**LORA),
    "dora": lambda: peft.LoraConfig(**LORA, use_dora=True),
    "lora_bias": lambda: peft.LoraConfig(**LORA, lora_bias=True),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def adapted(model, method):
    torch.manual_seed(0)
    return peft.get_peft_model(model, CONFIGS[method]()).to(model.dtype)


def trained(model):
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer, losses = torch.optim.SGD(weights.values(), lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(input_ids=IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    return losses, weights


@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize("order", zoo.few(1, ["wrap first", "adapter first"]))
def test_training_and_generation(llama, method, order):
    def run(model):
        if order == "adapter first" and ghostprefix.is_wrapped(model):
            model = ghostprefix.wrap(adapted(ghostprefix.unwrap(model), method))
        else:
            model = adapted(model, method)
        result = trained(model)
        options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        return result, model.eval().generate(input_ids=IDS, attention_mask=torch.ones_like(IDS), **options).logits

    assert_exact(llama, run)


@pytest.mark.parametrize("method", ["lora", "dora", "lora_bias"])
def test_after_merging(llama, method, tmp_path):
    def run(model):
        trained(model := adapted(model, method))
        (merged := model.merge_and_unload()).save_pretrained(tmp_path)
        assert ("ghostprefix" in (tmp_path / "config.json").read_text()) == ghostprefix.is_wrapped(merged)
        return merged(IDS).logits

    assert_exact(llama, run)


@pytest.mark.parametrize("method", zoo.few(1, CONFIGS))
def test_verify_checks_the_adapter_too(llama, method):
    trained(model := adapted(ghostprefix.wrap(llama), method))
    report = ghostprefix.verify(model)
    assert report.passed, report


def test_lora_on_a_4_bit_base(folder):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map="cpu")

    def run(model):
        torch.manual_seed(0)
        return trained(peft.get_peft_model(model, CONFIGS["lora"]()).train())

    assert_exact(base, run)
