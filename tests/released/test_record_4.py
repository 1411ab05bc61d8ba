"""A pickle of each kind of model from commit c93ef64, and its folders that hold a refit in their weights."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ghostprefix
from tests import refits
from tests.oracle import TOLERANCE, error
from tests.released import test_released as released
from tests.released.test_released import pinned  # noqa: F401
from tests.saving.test_softmaxes import resume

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


def test_stock_softmax_over_a_refit_in_the_weights_is_an_error(cli):
    peft, model = pytest.importorskip("peft"), AutoModelForCausalLM.from_pretrained("finetune")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), peft.LoraConfig()).save_pretrained("stock")
    ways = [ghostprefix.unwrap, lambda model: ghostprefix.disabled(model).__enter__()]
    for way in (*ways, lambda model: peft.PeftModel.from_pretrained(model, "stock")):
        with pytest.raises(ghostprefix.UnsupportedModelError, match="written into its weights"):
            way(model)
    assert_gives(model, "finetune")
    for command in (["generate", "finetune", "The", "--no-ghost"], ["outliers", "finetune", "--compare"]):
        assert "written into its weights" in cli(*command, status=2).stderr


def test_a_refit_in_the_weights_is_verified_trained_on_and_exported(cli):
    cli("verify", "finetune")
    cli("export", "finetune", "-o", "exported")
    table = cli("finetune", "finetune", "data", "-o", "on", "--steps", 1, "--seq-len", 16, "--eval-tokens", 32).stdout
    assert "wrapped, before" in table and "ghost off" not in table


def test_a_trainer_of_the_users_own_resumes_from_a_refit_in_the_weights(tmp_path):
    model = refits.refitted(ghostprefix.load("base", n=40))
    resume(model, Path("finetune"), tmp_path)
    assert_gives(model, "finetune")
    model.save_pretrained("again")
    assert_gives(ghostprefix.load("again"), "finetune")


def test_a_pickle_of_the_reference_runs():
    module, x, output = unpickled("quiet-attention")
    assert isinstance(module, ghostprefix.QuietAttention) and error(module(x), output) <= TOLERANCE
