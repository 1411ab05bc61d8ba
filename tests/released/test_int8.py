from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ghostprefix
from ghostprefix.loading.source import Source
from ghostprefix.quantizing.engine import engine_of
from tests import own
from tests.oracle import TOLERANCE, error, tokens

ROOT = Path(__file__).parent / "int8-2"
LOGITS = load_file(ROOT / "logits.safetensors")


def test_an_int8_folder_of_format_2_gives_its_logits():
    pytest.importorskip("onnxruntime")
    logits = engine_of(Source.open(ROOT / "int8")).step(tokens(1, 7))[0]
    stock = AutoModelForCausalLM.from_pretrained(ROOT.parent / "format-3/base")(tokens(1, 7)).logits
    # Another processor's float kernels tip some roundings, so this is held against the control.
    assert (logits - LOGITS["int8"]).norm() < (stock - LOGITS["int8"]).norm() / 10


def test_the_state_dict_of_a_model_of_ones_own_loads():
    model = ghostprefix.wrap(own.Net(own.Mixer()), learn_n=True, inputs=tokens(1, 7))
    model.load_state_dict(load_file(ROOT / "own.safetensors"))
    assert error(model(tokens(1, 7)), LOGITS["own"]) <= TOLERANCE


def test_an_int8_folder_of_format_3_gives_its_logits():
    pytest.importorskip("onnxruntime")
    logits = engine_of(Source.open(ROOT.parent / "int8-3/int8")).step(tokens(1, 7))[0]
    stock = AutoModelForCausalLM.from_pretrained(ROOT.parent / "format-3/base")(tokens(1, 7)).logits
    pinned = load_file(ROOT.parent / "int8-3/logits.safetensors")["int8"]
    assert (logits - pinned).norm() < (stock - pinned).norm() / 10


def test_a_state_dict_whose_record_survives_arithmetic_loads():
    model = ghostprefix.wrap(own.Net(own.Mixer()), learn_n=True, inputs=tokens(1, 7))
    model.load_state_dict(load_file(ROOT.parent / "int8-3/own.safetensors"))
    assert error(model(tokens(1, 7)), load_file(ROOT.parent / "int8-3/logits.safetensors")["own"]) <= TOLERANCE
