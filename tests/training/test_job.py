"""What `finetune`, `handover` and `experiment` share."""

import errno
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer

import ghostprefix
from ghostprefix.errors import InputError, TrainingError
from tests import zoo

pytest.importorskip("peft")
pytest.importorskip("matplotlib")
PLAIN = {"refit": False}
SHORT = {"steps": 6, "seq_len": 32, "lr": 1e-2, "eval_tokens": 64, "overrides": {"save_steps": 2}}


@pytest.fixture
def base(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "base")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def finetune(base, text_file, out):
    return lambda data=text_file, into=out, **options: ghostprefix.finetune(base, into, data, **SHORT | PLAIN | options)


@pytest.fixture(params=zoo.few(1, ["finetune", "handover", "experiment"]))
def command(request, base, text_file, out):
    if request.param == "experiment":
        return lambda **options: ghostprefix.experiment(out, text_file, origin=base, seeds=1, **SHORT | options)
    return lambda **options: getattr(ghostprefix, request.param)(base, out, text_file, **SHORT | PLAIN | options)


@pytest.fixture
def at_step(monkeypatch):
    """Calls `action` once, when training reaches that step."""

    def arrange(step, action):
        original, pending = Trainer.training_step, [action]

        def training_step(trainer, *args):
            if trainer.state.global_step == step and pending:
                pending.pop()()
            return original(trainer, *args)

        monkeypatch.setattr(Trainer, "training_step", training_step)

    return arrange


@pytest.fixture
def interrupt(at_step):
    def stop():
        raise KeyboardInterrupt

    def run(command, **options):
        at_step(5, stop)
        with pytest.raises(KeyboardInterrupt):
            command(**options)

    return run


def test_a_second_run_on_one_folder_is_refused(command, at_step, out):
    def second():
        for resume in (False, True):
            with pytest.raises(InputError, match="another process is writing"):
                command(resume=resume)
        raise KeyboardInterrupt

    at_step(0, second)
    with pytest.raises(KeyboardInterrupt):
        command()
    command(resume=True)
    assert not list(out.rglob(".*"))


def test_a_killed_process_leaves_no_stale_lock(finetune, out):
    code = "import sys, pathlib; from ghostprefix.output.files import claimed\n"
    code += "with claimed(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="another process"):
            finetune()
        holder.kill()
    assert finetune()["steps"] == 6


@pytest.mark.parametrize(
    "overrides", zoo.few(1, [{"gradient_accumulation_steps": 8}, {"num_train_epochs": 0.1}, {"max_steps": 21}])
)
def test_the_schedule_fits_the_steps_that_are_taken(finetune, out, overrides):
    steps = finetune(steps=None, seq_len=8, batch_size=4, overrides=overrides)["steps"]
    arguments = torch.load(out / "training_args.bin", weights_only=False)
    assert 20 <= steps < 50 and (arguments.warmup_steps, arguments.save_steps) == (steps // 20, 10)


def test_resuming_refuses_changed_weights(command, interrupt, base):
    interrupt(command)
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][40, 9] += 1e-3
    save_file(weights, base / "changed", {"format": "pt"})
    (base / "changed").replace(base / "model.safetensors")
    with pytest.raises(InputError, match="other weights"):
        command(resume=True)


def test_resuming_refuses_other_settings(finetune, interrupt):
    interrupt(finetune)
    for name, value in {"revision": "v2", "dtype": "bfloat16", "lr": 1e-3, "overrides": {}}.items():
        with pytest.raises(InputError, match=f"had {name}="):
            finetune(resume=True, **{name: value})
    assert finetune(resume=True, dtype="float32")["steps"] == 6


def test_a_finished_run_that_lost_its_result_says_so(command, out):
    result = command()
    assert command(resume=True) == json.loads(json.dumps(result))
    next(file for name in ("model.safetensors", "results.json") if (file := out / name).exists()).unlink()
    with pytest.raises(InputError, match=r"has finished, but .* is missing"):
        command(resume=True)


def test_a_run_inside_its_data_folder_does_not_read_itself(finetune, interrupt, text_file, tmp_path):
    (data := tmp_path / "data").mkdir()
    shutil.copy(text_file, data)
    interrupt(finetune, data=data, into=data / "runs/a")
    assert finetune(data=data, into=data / "runs/a", resume=True) == finetune()


def test_after_a_loss_that_is_not_finite_the_run_goes_on_at_a_lower_rate(finetune, monkeypatch):
    compute_loss, rates = Trainer.compute_loss, []

    def overflowing(trainer, *args, **kwargs):
        rates.append(rate := trainer.optimizer.param_groups[0]["lr"])
        return compute_loss(trainer, *args, **kwargs) * (
            torch.nan if trainer.state.global_step == 4 and rate > 1e-3 else 1
        )

    monkeypatch.setattr(Trainer, "compute_loss", overflowing)
    with pytest.raises(TrainingError, match="Pass --resume with a lower --lr"):
        finetune()
    assert finetune(resume=True, lr=1e-3)["steps"] == 6
    assert rates[5:] == pytest.approx([1e-3 * (6 - step) / 6 for step in range(2, 6)])


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(finetune, interrupt, out, tmp_path):
    interrupt(finetune)
    for name in ("optimizer.pt", "scheduler.pt", "model.safetensors", "trainer_state.json"):
        whole = (file := out / "checkpoints/checkpoint-4" / name).read_bytes()
        file.unlink() if name == "scheduler.pt" else file.write_bytes(b"")
        with pytest.raises(InputError, match=f"checkpoint-4: {name} is (damaged|missing)"):
            finetune(resume=True)
        file.write_bytes(whole)
    shutil.rmtree(file.parent)
    assert finetune(resume=True) == finetune(into=tmp_path / "whole")


@pytest.mark.parametrize("call", zoo.few(1, [2, 3]), ids=["a checkpoint", "the result"])
def test_a_full_disk_is_named_and_loses_nothing(finetune, monkeypatch, tmp_path, call):
    save_model, calls = Trainer.save_model, iter(range(1, 99))

    def filling(*args, **kwargs):
        if next(calls) == call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return save_model(*args, **kwargs)

    monkeypatch.setattr(Trainer, "save_model", filling)
    with pytest.raises(InputError, match=r"cannot write to .* No space left"):
        finetune()
    assert finetune(resume=True) == finetune(into=tmp_path / "whole")


def test_a_run_that_fails_with_nothing_to_keep_leaves_nothing(finetune, at_step, out):
    at_step(0, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        finetune()
    assert not out.exists()


def test_the_evaluation_loss_is_shown(cli, base, text_file, out):
    options = ("--steps", 2, "--seq-len", 32, "--eval-tokens", 32, "--set", "eval_strategy=steps")
    assert "step 1/2  evaluation loss" in cli("handover", base, text_file, "-o", out, "--no-refit", *options).stderr


def test_bad_settings_stop_every_command_before_its_work(command, no_weights, out):
    with pytest.raises(InputError, match="bad training argument"):
        command(overrides={"lr_scheduler_kwargs": {"turns": 2}, "lr_scheduler_type": "cosine"})
    assert not out.exists()
