from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ghostprefix
from tests import own
from tests.oracle import error, tokens
from tests.released.write_record_6 import wrapped

ROOT = Path(__file__).with_name("record-6")


def test_a_model_with_the_users_word_loads():
    model, state = wrapped(own.Net(own.Mixer(), own.ByHand())), load_file(ROOT / "own.safetensors")
    model.load_state_dict(state)
    for each in (model, torch.load(ROOT / "own.pickle", weights_only=False)):
        assert error(each(tokens(1, 7)), load_file(ROOT / "logits.safetensors")["own"]) <= 1e-5
    with pytest.raises(ValueError, match="the same `is_attention`"):
        ghostprefix.wrap(own.Net(own.Mixer(), own.ByHand()), n=2).load_state_dict(state)
