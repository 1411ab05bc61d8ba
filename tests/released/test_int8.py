from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ghostprefix
from ghostprefix.models.source import Source
from tests import own
from tests.oracle import TOLERANCE, error, tokens

PINS = Path(__file__).parent
each_format = pytest.mark.parametrize("root", [PINS / "int8-2", PINS / "int8-3"], ids=lambda root: root.name)


@each_format
def test_an_int8_folder_gives_its_logits(root):
    pytest.importorskip("onnxruntime")
    logits, pinned = (
        Source.open(root / "int8").in_its_engine().step(tokens(1, 7))[0],
        load_file(root / "logits.safetensors"),
    )
    stock = AutoModelForCausalLM.from_pretrained(PINS / "format-3/base")(tokens(1, 7)).logits
    # Another processor's float kernels tip some roundings, so this is held against the control.
    assert (logits - pinned["int8"]).norm() < (stock - pinned["int8"]).norm() / 10


@each_format
def test_the_state_dict_of_a_model_of_ones_own_loads(root):
    model = ghostprefix.wrap(own.Net(own.Mixer()), learn_n=True, inputs=tokens(1, 7))
    model.load_state_dict(load_file(root / "own.safetensors"))
    assert error(model(tokens(1, 7)), load_file(root / "logits.safetensors")["own"]) <= TOLERANCE
