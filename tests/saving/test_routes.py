"""Each kind of folder, by each route, in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow
IDS = tokens(1, 7)


@pytest.fixture(scope="module")
def saved(folder, tmp_path_factory):
    """The root of the folders, and what each must give."""
    root, tokenizer = tmp_path_factory.mktemp("routes"), AutoTokenizer.from_pretrained(folder)
    expected = {"tokenizer": tokenizer("Names refer.")["input_ids"]}
    torch.save(IDS, root / "ids")

    def stock(name="stock"):
        return ghostprefix.unwrap(AutoModelForCausalLM.from_pretrained(root / name))

    def save(name, model, n):
        inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        expected[name] = (explicit(inner, n) if n else inner)(IDS)[0]
        assert not n or error(inner(IDS)[0], expected[name]) > 0.01
        (ghostprefix.wrap(model, n=n) if n else model).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)

    lora = {"task_type": "CAUSAL_LM", "init_lora_weights": False}
    save("stock", AutoModelForCausalLM.from_pretrained(folder), 0)
    save("checkpoint", stock(), 2)
    save("unwrapped", stock("checkpoint"), 0)
    save("adapter", peft.get_peft_model(stock(), peft.LoraConfig(**lora)), 3)
    save("adapter-on-checkpoint", peft.get_peft_model(stock("checkpoint"), peft.LoraConfig(**lora)), 3)
    save("classifier", zoo.tiny("llama", head=AutoModelForSequenceClassification).float(), 2)
    return root, expected


def results_when(condition, root):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(root / "modules")}
    script = Path(__file__).with_name("routes.py")
    subprocess.run([sys.executable, script, condition, root], env=environment, stdin=subprocess.DEVNULL, check=True)
    return torch.load(root / condition.replace(":", ""))


def assert_right(results, expected):
    assert results and {route: result for route, result in results.items() if isinstance(result, str)} == {}
    for route, logits in results.items():
        assert error(logits, expected[route.partition(":")[0]]) <= TOLERANCE, route


@pytest.mark.parametrize("condition", ["imported first", "imported last"])
def test_once_ghostprefix_is_imported_every_route_is_right(saved, condition):
    results = results_when(condition, saved[0])
    assert_right(results, saved[1])
    assert not list(saved[0].glob("modules/**/needs_ghostprefix.py"))  # the stub did not run


@pytest.mark.parametrize("condition", ["not imported", "not installed"])
def test_otherwise_every_route_is_loud(saved, condition):
    results = results_when(condition, saved[0])
    right = {"tokenizer", "unwrapped: auto"}
    assert_right({route: results.pop(route) for route in right & results.keys()}, saved[1])
    for route, message in results.items():
        # transformers words this one itself. Following it gives the ghost, or an error that names ghostprefix.
        asks_for_trust = not route.startswith("adapter:") and "trusted" not in route
        assert isinstance(message, str), route
        assert "ghostprefix" in message.lower() or (asks_for_trust and "trust_remote_code=True" in message), route


@pytest.mark.parametrize("route", zoo.first(["by its config"], ["by its config", "auto", "pipeline"]))
def test_trusting_the_folder_is_enough(saved, route):
    assert_right(results_when(f"trusted: {route}", saved[0]), saved[1])
