"""Runs that began with the least-squares refit, and all else that commit 8d0053d was the first to offer."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ghostprefix
from tests.oracle import TOLERANCE, error
from tests.released import test_released as released
from tests.released.test_released import pinned  # noqa: F401

pytestmark = pytest.mark.parametrize("pinned", [Path(__file__).with_name("refits-8d0053d")], ids=[""], indirect=True)


@pytest.mark.parametrize("name", ["finetune", "lora", "handover"])
def test_a_run_opens_is_reported_and_resumes(pinned, cli, name):  # noqa: F811
    released.test_a_finished_run_is_reported_and_left_alone(pinned, cli, name)
    released.test_an_interrupted_run_resumes_to_the_weights_that_its_release_reached(pinned, cli, name)
    released.assert_gives_its_logits(ghostprefix.load(name), name)


@pytest.mark.parametrize("name", ["own", "multihead"])
def test_a_pickle_of_a_model_of_ones_own_runs(pinned, name):  # noqa: F811
    released.require_its_transformers(pinned)
    logits, model = load_file("logits.safetensors"), torch.load(f"{name}.pickle", weights_only=False)
    assert ghostprefix.is_wrapped(model) and error(model(logits["ids"] % 96), logits[name]) <= TOLERANCE


@pytest.mark.slow
def test_every_function_flag_and_key_is_still_offered(pinned):  # noqa: F811
    released.test_all_that_was_offered_still_is(pinned)
