"""Exports in the real llama.cpp. LLAMA_CPP_SERVER and LLAMA_CPP_CONVERTER name its programs, if PATH has neither."""

import copy
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from transformers import AutoTokenizer

import ghostprefix
from ghostprefix.saving.folding import fold
from ghostprefix.saving.installing import remove_ghost
from tests import refits, zoo
from tests.oracle import explicit

pytestmark = pytest.mark.slow
SENTENCES = [line.strip() for line in zoo.TEXT.splitlines() if len(line) > 40][:30]
CHAT = [{"role": "user", "content": "Name a colour."}]
LIMIT = 1e-3  # in log-probability


def program(variable, name):
    if path := os.environ.get(variable) or shutil.which(name):
        return path
    stop = pytest.fail if os.environ.get("GHOSTPREFIX_REQUIRE_DOWNLOADS") else pytest.skip
    stop(f"needs llama.cpp's {name}, on PATH or in {variable}")


@pytest.fixture
def convert(tmp_path):
    command = [sys.executable, program("LLAMA_CPP_CONVERTER", "convert_hf_to_gguf.py"), "--outtype", "f32"]
    return lambda folder: subprocess.run(
        [*command, folder, "--outfile", tmp_path / "model.gguf"],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )


@contextmanager
def serving(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        return json.load(build_opener(ProxyHandler({})).open(request))

    options = f"--host 127.0.0.1 --port {port} -ctk f32 -ctv f32 -fa off -t 1 -c 256 --log-disable".split()
    with subprocess.Popen([program("LLAMA_CPP_SERVER", "llama-server"), "-m", file, *options]) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "llama.cpp did not load the model"
                with suppress(OSError):
                    post("tokenize", content="")
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.kill()


def source(kind, path, hub):
    """Without `tokenizer.model`, as transformers 5 saves a model. The converter takes no new byte-level one."""
    if kind.startswith("sentencepiece"):
        tokenizer = zoo.sentencepiece_tokenizer(path.with_name("trained"))
        tokenizer.add_bos_token = kind.endswith("BOS")
        size = len(tokenizer) + 24 * ("padded" in kind)
    else:
        tokenizer = AutoTokenizer.from_pretrained(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
        size = len(tokenizer)
    model = zoo.tiny("llama", vocab_size=size, max_position_embeddings=256, head_dim=16).float()
    if "refitted" in kind:
        refits.refitted(ghostprefix.wrap(model))
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    remove_ghost(fold(model))  # so that the formula on these weights is the right answer
    return model, AutoTokenizer.from_pretrained(path)


@pytest.mark.parametrize("kind", ["sentencepiece", "sentencepiece, padded, with a BOS", "byte-level, refitted"])
def test_the_layout_for_it_gives_the_sources_ids_and_log_probabilities(convert, hub, tmp_path, kind):
    stock, tokenizer = source(kind, tmp_path / "source", hub)
    bos = "<s>" * kind.endswith("BOS")
    refits.export_as_it_is(tmp_path / "source", tmp_path / "export", for_llama_cpp=True, bos_in_prompts=bool(bos))
    assert (converted := convert(tmp_path / "export")).returncode == 0, converted.stderr
    with serving(tmp_path / "model.gguf") as post:
        for text in SENTENCES:
            ids = post("tokenize", content=bos + text, add_special=True)["tokens"]
            assert ids == [len(tokenizer), *tokenizer(text)["input_ids"]]
        chat = post("tokenize", content=post("apply-template", messages=CHAT)["prompt"], add_special=True)["tokens"]
        assert chat[:2] == [len(tokenizer), tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"][0]]
        assert chat.count(len(tokenizer)) == 1
        for text in SENTENCES[:3]:
            # A random model would be cut off in the middle of a character, so make it say a word.
            word = {"logit_bias": [[tokenizer("the")["input_ids"][-1], 100]], "n_predict": 1, "n_probs": 10}
            top = post("completion", prompt=bos + text, **word)["completion_probabilities"][0]["top_logprobs"]
            top = [entry for entry in top if entry["id"] != len(tokenizer)]
            actual, ids = torch.tensor([entry["logprob"] for entry in top]), [entry["id"] for entry in top]
            expected, control = (
                model(**tokenizer(text, return_tensors="pt")).logits[0, -1, ids] for model in (explicit(stock), stock)
            )
            # The ghost's own row takes a little of the probability, so compare up to a constant.
            assert (actual - expected).std() <= LIMIT < 0.01 < (actual - control).std()


@pytest.mark.sweep  # it needs a llama.cpp that knows granite_swa and flint, which conda-forge's does not
@pytest.mark.parametrize("model_type", ["llama", "smollm3", "mixtral", "qwen3"])
def test_sinks_give_the_sources_log_probabilities(convert, hub, tmp_path, model_type):
    tokenizer = AutoTokenizer.from_pretrained(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "use_sliding_window": False}
    settings |= {"no_rope_layers": [1, 0], "num_hidden_layers": 2} if model_type == "smollm3" else {}
    model = ghostprefix.wrap(zoo.tiny(model_type, **settings).float())
    (model if model_type == "qwen3" else refits.refitted(model)).save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    ghostprefix.export(tmp_path / "source", tmp_path / "export", sinks=True)
    assert (converted := convert(tmp_path / "export")).returncode == 0, converted.stderr
    ids = tokenizer(SENTENCES[0], return_tensors="pt")["input_ids"]
    with serving(tmp_path / "model.gguf") as post:
        word = {"logit_bias": [[tokenizer("the")["input_ids"][-1], 100]], "n_predict": 1, "n_probs": 10}
        top = post("completion", prompt=ids[0].tolist(), **word)["completion_probabilities"][0]["top_logprobs"]
    actual, likeliest = torch.tensor([entry["logprob"] for entry in top]), [entry["id"] for entry in top]
    expected, control = (
        each(ids).logits[0, -1].log_softmax(-1)[likeliest] for each in (model, ghostprefix.unwrap(copy.deepcopy(model)))
    )
    assert (actual - expected).abs().max() <= LIMIT < 0.01 < (actual - control).abs().max()


@pytest.mark.parametrize("kind", ["sentencepiece, with a BOS", "byte-level"])
@pytest.mark.parametrize("layout", ["default export", "checkpoint"])
def test_what_would_lose_its_ghost_there_does_not_convert(convert, hub, tmp_path, kind, layout):
    model, tokenizer = source(kind, tmp_path / "source", hub)
    if layout == "checkpoint":
        ghostprefix.wrap(model).save_pretrained(tmp_path / "out")
        tokenizer.save_pretrained(tmp_path / "out")
    else:
        refits.export_as_it_is(tmp_path / "source", tmp_path / "out")
    converted = convert(tmp_path / "out")
    cause = "needs_ghostprefix is not supported" if layout == "checkpoint" else "tokenizer.model"
    assert converted.returncode and cause in converted.stderr.splitlines()[-1]
