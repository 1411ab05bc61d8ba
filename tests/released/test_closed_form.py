"""Record format 4 and run folder 3, which hold a refit in closed form."""

from pathlib import Path

import pytest
import torch.nn.functional as F
from safetensors.torch import load_file

import ghostprefix
from tests.oracle import TOLERANCE, error
from tests.released import test_released as released
from tests.released.test_released import pinned  # noqa: F401

pytestmark = pytest.mark.parametrize("pinned", [Path(__file__).with_name("refits-format-4")], ids=[""], indirect=True)


@pytest.mark.parametrize("name", ["lora", "mistral", "qwen3"])
def test_a_model_opens_and_survives_being_saved_again(pinned, name):  # noqa: F811
    released.test_a_model_opens_and_survives_being_saved_again(pinned, name)


def test_a_run_is_reported_and_resumes(pinned, cli):  # noqa: F811
    released.test_a_finished_run_is_reported_and_left_alone(pinned, cli, "lora")
    released.test_an_interrupted_run_resumes_to_the_weights_that_its_release_reached(pinned, cli, "lora")


def test_a_token_export_with_biases_gives_the_logits_of_its_source(pinned):  # noqa: F811
    pins = load_file("logits.safetensors")
    logits = ghostprefix.load("export")(F.pad(pins["ids"], (40, 0), value=300)).logits
    assert error(logits[:, 40:, :300], pins["lora"]) <= 10 * TOLERANCE
