import copy
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

IDS = tokens(2, 7)


def with_record(folder, destination, record):
    config = shutil.copytree(folder, destination) / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "ghostprefix": record}))
    return destination


@pytest.mark.parametrize("n", [1, 3])
def test_round_trip(llama, tmp_path, n):
    expected = explicit(llama, n)(IDS).logits
    copy.deepcopy(ghostprefix.wrap(llama, n=n)).save_pretrained(tmp_path)
    assert "ghostprefix.load" in (tmp_path / "README.md").read_text()
    for model in ghostprefix.load(tmp_path), ghostprefix.wrap(AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert error(model(IDS).logits, expected) <= TOLERANCE


@pytest.mark.parametrize(("record", "message"), [({"format": 99}, "Upgrade"), ({"format": 1, "n": 0}, "damaged")])
def test_a_newer_or_damaged_record_is_refused(folder, tmp_path, cli, record, message):
    path = with_record(folder, tmp_path / "m", record)
    with pytest.raises(ValueError, match=message):
        ghostprefix.load(path)
    assert message in cli("generate", path, "Hi", status=2).stderr


def test_load_wraps_a_stock_model_and_passes_arguments_on(folder):
    model = ghostprefix.load(folder, dtype=torch.float64, attn_implementation="eager")
    assert ghostprefix.is_wrapped(model)
    assert (model.dtype, model.config._attn_implementation) == (torch.float64, "eager")


def test_an_unwrapped_model_saves_no_record(folder, tmp_path):
    ghostprefix.load(folder).save_pretrained(tmp_path / "a")
    ghostprefix.unwrap(ghostprefix.load(tmp_path / "a")).save_pretrained(tmp_path / "b")
    assert "ghostprefix" not in (tmp_path / "b/config.json").read_text()


def test_a_classifier_keeps_its_head(tmp_path):
    model = ghostprefix.wrap(zoo.tiny("llama", head=AutoModelForSequenceClassification))
    model.save_pretrained(tmp_path)
    assert error(ghostprefix.load(tmp_path)(IDS).logits, model(IDS).logits) <= TOLERANCE


@pytest.mark.parametrize("order", ["wrap first", "adapter first"])
def test_adapter_folder(folder, tmp_path, order):
    peft = pytest.importorskip("peft")
    model = AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    if order == "wrap first":
        model = peft.get_peft_model(ghostprefix.wrap(model, n=2), config)
    else:
        model = ghostprefix.wrap(peft.get_peft_model(model, config), n=2)
    model.save_pretrained(tmp_path)
    assert error(ghostprefix.load(tmp_path)(IDS).logits, model(IDS).logits) <= TOLERANCE


def test_wrapping_on_the_meta_device(llama):
    with torch.device("meta"):
        model = ghostprefix.wrap(AutoModelForCausalLM.from_config(llama.config))
    model.load_state_dict(llama.state_dict(), assign=True)
    model.model.rotary_emb = llama.model.rotary_emb
    assert error(model(IDS).logits, explicit(llama)(IDS).logits) <= TOLERANCE
