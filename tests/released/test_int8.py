import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ghostprefix
from ghostprefix.loading.source import Source
from ghostprefix.quantizing.engine import engine_of
from tests import own
from tests.oracle import TOLERANCE, error, tokens
from tests.released.folders import restored

pytestmark = pytest.mark.parametrize("release", ["int8-2", "int8-3"])


def test_an_int8_folder_gives_its_logits(release, tmp_path):
    pytest.importorskip("onnxruntime")
    root, base = restored(release, tmp_path / "int8"), restored("format-3", tmp_path / "source") / "base"
    logits = engine_of(Source.open(root / "int8")).step(tokens(1, 7))[0]
    stock = AutoModelForCausalLM.from_pretrained(base)(tokens(1, 7)).logits
    pinned = load_file(root / "logits.safetensors")["int8"]
    # Another processor's float kernels tip some roundings, so this is held against the control.
    assert (logits - pinned).norm() < (stock - pinned).norm() / 10


def test_the_state_dict_of_a_model_of_ones_own_loads(release, tmp_path):
    root = restored(release, tmp_path / "released")
    model = ghostprefix.wrap(own.Net(own.Mixer()), learn_n=True, inputs=tokens(1, 7))
    model.load_state_dict(load_file(root / "own.safetensors"))
    assert error(model(tokens(1, 7)), load_file(root / "logits.safetensors")["own"]) <= TOLERANCE
