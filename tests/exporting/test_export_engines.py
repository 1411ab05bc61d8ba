"""Token exports, in engines that know nothing of ghostprefix."""

import json
import subprocess
import sys

import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from tests import refits, zoo

pytestmark = [pytest.mark.download, pytest.mark.slow]
TEXT = "The capital of France is Paris, and the capital of Italy is"
CHAT = [{"role": "user", "content": "Name a colour."}]
LIMIT = 1e-3  # in log-probability
WITHOUT_GHOSTPREFIX = """
import json, sys
sys.modules["ghostprefix"] = None
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, text, chat, output = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
prompts = text, tokenizer.apply_chat_template(json.loads(chat), tokenize=False)
with torch.no_grad():
    torch.save([model(**tokenizer(p, return_tensors="pt")).logits[0].log_softmax(-1) for p in prompts], output)
"""


def prompts(tokenizer):
    return tokenizer(TEXT)["input_ids"], tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]


@pytest.fixture(scope="module", params=["real and refitted", "tiny, without biases"])
def case(request, hub, tmp_path_factory):
    """The export, and for each prompt its ids and the log-probabilities of softmax_1 and of stock softmax."""
    name, root = hub("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path_factory.mktemp("engines")
    tokenizer = AutoTokenizer.from_pretrained(name)
    if request.param == "real and refitted":
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with torch.no_grad():
            refits.refitted(ghostprefix.wrap(model), tokenizer.convert_tokens_to_ids("~"))
    else:
        model = ghostprefix.wrap(zoo.tiny("llama", vocab_size=len(tokenizer), max_position_embeddings=256).float())
    model.save_pretrained(root / "source")
    tokenizer.save_pretrained(root / "source")
    refits.export_as_it_is(root / "source", root / "export")
    inputs = [torch.tensor([ids]) for ids in prompts(tokenizer)]
    with torch.no_grad():
        expected = [model(ids).logits[0].log_softmax(-1) for ids in inputs]
        ghostprefix.unwrap(model)
        stock = [model(ids).logits[0].log_softmax(-1) for ids in inputs]
    return root / "export", list(zip(prompts(tokenizer), expected, stock, strict=True))


def test_stock_transformers(case, tmp_path):
    folder, references = case
    subprocess.run(
        [sys.executable, "-c", WITHOUT_GHOSTPREFIX, folder, TEXT, json.dumps(CHAT), tmp_path / "a"], check=True
    )
    for actual, (_, expected, stock) in zip(torch.load(tmp_path / "a"), references, strict=True):
        assert (actual[1:, :-1] - expected).abs().max() <= LIMIT < 0.2 < (stock - expected).abs().max()


def test_ctranslate2(case, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    folder, references = case
    ctranslate2.converters.TransformersConverter(str(folder)).convert(str(tmp_path), force=True)
    engine, tokenizer = (
        ctranslate2.Generator(str(tmp_path), compute_type="float32"),
        AutoTokenizer.from_pretrained(folder),
    )
    for ids, (_, expected, stock) in zip(prompts(tokenizer), references, strict=True):
        actual = torch.tensor(numpy.array(engine.forward_batch([ids], return_log_probs=True)))[0]
        assert (actual[1:, :-1] - expected).abs().max() <= LIMIT < 0.2 < (stock - expected).abs().max()
