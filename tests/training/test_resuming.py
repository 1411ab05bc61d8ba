"""A run that was killed resumes with all its weights, whatever they are called on disk."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer

import ghostprefix
from ghostprefix.errors import InputError
from ghostprefix.ghost.transformers import tested
from tests import zoo
from tests.oracle import error

pytest.importorskip("peft")
WITH_TOWERS = sorted(
    tested.tested_types() & set(zoo.LISTS["image-text-to-text"]) - {*zoo.EXACT_DECODERS, "shieldgemma2"}
)
SHORT = {"steps": 3, "seq_len": 16, "batch_size": 1, "lr": 1e-2, "eval_tokens": 16, "refit": False}


@pytest.fixture
def finetune(text_file, tmp_path, monkeypatch):
    def run(model, into, *, is_killed=False, **options):
        options |= SHORT | {"overrides": {"save_steps": 1}}
        if not is_killed:
            return ghostprefix.finetune(model, tmp_path / into, text_file, **options)
        step = Trainer.training_step
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Trainer, "training_step", lambda s, *a: 1 / 0 if s.state.global_step == 2 else step(s, *a))
            ghostprefix.finetune(model, tmp_path / into, text_file, **options)

    return run


def saved(path, model_type):
    """Save a model with a tokenizer, or skip the test if its names on disk are those in memory."""
    model = zoo.tiny(model_type).float()
    model.resize_token_embeddings(384, mean_resizing=False)
    model.save_pretrained(path)
    zoo.byte_level_tokenizer().save_pretrained(path)
    on_disk, in_memory = load_file(path / "model.safetensors"), model.state_dict()
    if all(name in in_memory and in_memory[name].equal(weight) for name, weight in on_disk.items()):
        pytest.skip("it is saved as it is in memory")
    return path


@pytest.mark.parametrize("model_type", zoo.first(["mixtral"], [*zoo.EXACT_DECODERS, *WITH_TOWERS]))
def test_weights_that_are_renamed_on_disk_come_back(finetune, tmp_path, model_type):
    base = saved(tmp_path / "base", model_type)
    finetune(base, "whole")
    finetune(base, "resumed", is_killed=True)
    finetune(base, "resumed", resume=True)
    assert error(*(load_file(tmp_path / name / "model.safetensors") for name in ("resumed", "whole"))) == 0


@pytest.mark.parametrize("lora", zoo.few(1, [False, True]))
def test_a_weight_that_does_not_load_is_an_error(finetune, folder, tmp_path, lora):
    finetune(folder, "out", is_killed=True, lora=lora)
    [file] = (tmp_path / "out/checkpoints/checkpoint-2").glob("*model.safetensors")
    whole = {name: weight.clone() for name, weight in load_file(file).items()}
    faults = {
        r"lacks \d+ of the model's weights, such as .*v_proj": {k: x for k, x in whole.items() if "v_proj" not in k},
        r"no place for, such as .*stray": whole | {"model.stray": torch.zeros(1)},
    }
    for message, weights in faults.items():
        save_file(weights, file, {"format": "pt"})
        with pytest.raises(InputError, match=message):
            finetune(folder, "out", resume=True, lora=lora)


@pytest.mark.parametrize("place", ["checkpoints", ".saving"])
def test_a_users_own_folder_that_has_the_name_of_ours_is_refused(finetune, folder, tmp_path, place):
    (mine := tmp_path / "out" / place / "epoch3.pt").parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match="is not empty"):
        finetune(folder, "out")
    assert mine.read_text() == "mine"
