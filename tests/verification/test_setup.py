"""A report says what it was run on."""

import hashlib

import torch

import ghostprefix
from tests import own, zoo
from tests.oracle import tokens


def test_a_folder_is_named_by_the_digest_of_its_files(tmp_path):
    zoo.tiny("llama", num_hidden_layers=1).float().save_pretrained(tmp_path)
    report = ghostprefix.verify(tmp_path)
    digest, setup = hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest(), report.to_dict()["setup"]
    assert setup["sha256"] == {"model.safetensors": digest} and setup["input"] == "int64 [1, 24]"
    assert (setup["dtype"], setup["computed_in"]) == ("float32", "float64 and float32")
    for shown in (digest, f"torch {torch.__version__.partition('+')[0]}", setup["device"], "kept its quality"):
        assert shown in str(report)


def test_a_model_in_memory_is_named_by_its_parameters():
    model, ids = own.net(own.Mixer()), tokens(2, 5)
    first, again = (ghostprefix.verify(model, inputs=ids).setup for _ in range(2))
    model.head.bias.data += 1
    assert first == again != ghostprefix.verify(model, inputs=ids).setup and first.input == "int64 [2, 5]"
