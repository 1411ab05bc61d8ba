"""A pickle of each kind of model from commit c93ef64, and its folders that hold a refit in their weights."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import ghostprefix
from tests.oracle import TOLERANCE, error
from tests.released import test_released as released
from tests.released.test_released import pinned  # noqa: F401

pytestmark = [
    pytest.mark.parametrize("pinned", [Path(__file__).with_name("refits-c93ef64")], ids=[""], indirect=True),
    pytest.mark.usefixtures("its_transformers"),
]


@pytest.fixture
def its_transformers(pinned):  # noqa: F811
    released.require_its_transformers(pinned)


def unpickled(name):
    return torch.load(f"{name}.pickle", weights_only=False)


def assert_gives(model, name):
    pins = load_file("logits.safetensors")
    ids = F.pad(pins["ids"], (40 * (name == "token"), 0), value=300)
    assert error(model(input_ids=ids)[0], pins[name]) <= TOLERANCE


@pytest.mark.parametrize(
    "name", ["wrapped", "refitted", "refitted-qwen3", "refitted-gpt2-lora", "two-adapters", "token", "sinks", "encoder"]
)
def test_a_pickle_runs_and_is_saved_whole(name):
    model = unpickled(name)
    assert ghostprefix.is_wrapped(model)
    assert_gives(model, name)
    model = model.merge_and_unload() if hasattr(model, "peft_config") else model
    model.save_pretrained("again")
    assert_gives(ghostprefix.load("again"), name)


def test_each_adapter_in_a_pickle_keeps_its_ghost():
    (model := unpickled("two-adapters")).set_adapter("stock")
    assert_gives(model, "stock adapter")


@pytest.mark.parametrize("name", ["own", "by-hand", "multihead"])
def test_a_pickle_of_a_model_of_ones_own_runs(name):
    pins = load_file("logits.safetensors")
    assert error(unpickled(name)(pins["ids"] % 96), pins[name]) <= TOLERANCE


def test_a_full_run_opens_is_reported_and_resumes(pinned, cli):  # noqa: F811
    released.test_a_model_opens_and_survives_being_saved_again(pinned, "finetune")
    released.test_a_finished_run_is_reported_and_left_alone(pinned, cli, "finetune")
    released.test_an_interrupted_run_resumes_to_the_weights_that_its_release_reached(pinned, cli, "finetune")
