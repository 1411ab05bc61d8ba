import copy
import json
import math

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.ghost import learned_in, sdpa
from ghostprefix.ghost.transformers import attention
from tests import flash, zoo
from tests.ghost.test_backends import CALLS, padded, plain, static_cache
from tests.oracle import TOLERANCE, error, explicit, tokens

BY_LAYER = [0, 2, 0.5, 1]


def of_layer(attention):
    return BY_LAYER[attention.layer_idx]


def learned(model):
    ghostprefix.wrap(model, n=0.5, learn_n=True)
    for index, log_n in enumerate(learned_in(model).values()):
        log_n.data += torch.arange(len(log_n)) - index / 2
    return model


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize(("n", "formula"), [(0.5, 0.5), (BY_LAYER, of_layer)])
@pytest.mark.parametrize("call", [*CALLS, static_cache])
def test_equals_the_formula(llama, call, n, formula, backend):
    expected = call(explicit(llama, formula))
    assert error(call(ghostprefix.wrap(flash.on_backend(llama.float(), backend), n=n)), expected) <= TOLERANCE
    assert error(call(flash.on_backend(llama, "sdpa")), expected) > 0.01


@pytest.mark.parametrize("call", [plain, padded, CALLS[-1]])
def test_a_learned_n_and_its_gradient_equal_the_formulas(llama, call):
    model = learned(copy.deepcopy(llama))
    own = list(learned_in(model).values())
    twins = [log_n.detach().clone().requires_grad_() for log_n in own]
    expected, actual = call(explicit(llama, lambda a: twins[a.layer_idx].exp().view(-1, 1, 1))), call(model)
    slopes = [torch.autograd.grad(logits.square().sum(), n) for logits, n in ((actual, own), (expected, twins))]
    assert error([actual, slopes[0]], [expected, slopes[1]]) <= TOLERANCE < 0.01 < error(call(llama), expected)


def test_the_spare_token_for_cuda_leaves_n_alone(llama, monkeypatch):
    monkeypatch.setattr(attention, "_has_tail_bug", lambda device: True)
    expected = explicit(llama, 0.5)(tokens(1, 32)).logits
    assert error(ghostprefix.wrap(llama, n=0.5)(tokens(1, 32)).logits, expected) <= TOLERANCE


def test_a_whole_n_adds_no_parameter_and_takes_flash(llama, monkeypatch):
    flash.install(monkeypatch)
    model = ghostprefix.wrap(flash.on_backend(llama), n=[0, 2.0, 1, 1])
    assert model.state_dict().keys() == llama.state_dict().keys()
    assert error(padded(model), padded(explicit(llama, lambda a: [0, 2, 1, 1][a.layer_idx]))) <= TOLERANCE


@pytest.mark.parametrize("backend", ["flash_attention_2", "flex_attention"])
@pytest.mark.parametrize("options", [{"n": 0.5}, {"learn_n": True}])
def test_a_back_end_without_a_float_mask_is_refused_at_wrap_and_later(llama, backend, options):
    model = flash.on_backend(llama, backend)
    before = zoo.fingerprint(model)
    with pytest.raises(UnsupportedModelError, match="mask of floats"):
        ghostprefix.wrap(model, **options)
    assert zoo.fingerprint(model) == before
    with pytest.raises(UnsupportedModelError, match="mask of floats"):
        plain(flash.on_backend(ghostprefix.wrap(llama, **options), "flash_attention_2"))


@pytest.mark.parametrize("n", [0, -1, math.nan, math.inf, True, "1", [0, 0, 0, 0], [1, 1], [1, -1, 1, 1]])
def test_a_bad_n_changes_nothing(llama, n):
    before = zoo.fingerprint(llama)
    with pytest.raises(ValueError, match=r"n must be|entries"):
        ghostprefix.wrap(llama, n=n, learn_n=True)
    assert zoo.fingerprint(llama) == before


def test_verify_proves_it_and_leaves_nothing_behind(llama, monkeypatch):
    before = zoo.fingerprint(llama)
    assert ghostprefix.verify(llama, n=BY_LAYER, learn_n=True).passed and zoo.fingerprint(llama) == before
    assert ghostprefix.verify(learned(llama)).passed
    attend = sdpa.attend
    monkeypatch.setattr(sdpa, "attend", lambda count, n, *args, **kwargs: attend(count, n.detach(), *args, **kwargs))
    [failed] = [check for check in ghostprefix.verify(llama).checks if not check.passed]
    assert failed.name == "gradients" and failed.detail.endswith("ghost_log_n")
    assert zoo.fingerprint(ghostprefix.unwrap(llama)) == before


@pytest.mark.parametrize("kind", [0.5, BY_LAYER, "learned"])
def test_a_checkpoint_keeps_it(llama, tmp_path, kind):
    model = learned(llama) if kind == "learned" else ghostprefix.wrap(llama, n=kind)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["ghostprefix"]["format"] == 5
    for load in (ghostprefix.load, AutoModelForCausalLM.from_pretrained):
        assert error(plain(ghostprefix.wrap(load(tmp_path, dtype="auto"))), plain(model)) <= TOLERANCE
    states = AutoModel.from_pretrained(tmp_path, dtype="auto")(tokens(2, 9))[0]
    assert error(states, model.model(tokens(2, 9))[0]) <= TOLERANCE
    fixed = ghostprefix.load(tmp_path, n=2, learn_n=False, dtype="auto")
    assert error(plain(fixed), plain(explicit(ghostprefix.unwrap(model), 2))) <= TOLERANCE and not learned_in(fixed)


@pytest.mark.parametrize("wraps_first", [True, False])
def test_it_trains_and_is_saved_with_an_adapter(folder, tmp_path, wraps_first):
    peft = pytest.importorskip("peft")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(learned(model) if wraps_first else model, peft.LoraConfig(task_type="CAUSAL_LM"))
    model = model if wraps_first else learned(model)
    start = plain(model)
    model(tokens(2, 9), labels=tokens(2, 9)).loss.backward()
    torch.optim.SGD(learned_in(model).values(), lr=10).step()
    model.save_pretrained(tmp_path)
    loaders = [ghostprefix.load, peft.AutoPeftModelForCausalLM.from_pretrained, AutoModelForCausalLM.from_pretrained]
    assert max(error(plain(load(str(tmp_path))), plain(model)) for load in loaders) <= TOLERANCE
    assert error(start, plain(model)) > 1e-3


@pytest.mark.parametrize(
    "options",
    zoo.first(
        [["--n", "0,2"], ["--learn-n", "--lora"]],
        [["--n", "0.5"], ["--n", "0,2"], ["--learn-n"], ["--learn-n", "--lora"]],
    ),
)
def test_the_commands_carry_it_to_an_export(cli, folder, text_file, tmp_path, options):
    pytest.importorskip("peft")
    short = ["--steps", 3, "--seq-len", 16, "--eval-tokens", 64, "--lr", 0.05, "--no-refit"]
    cli("finetune", folder, text_file, "-o", tmp_path / "tuned", *short, *options)
    model = ghostprefix.load(tmp_path / "tuned")
    assert [bool(log_n.abs().min() > 0.001) for log_n in learned_in(model).values()] == [True] * 2 * (
        "--learn-n" in options
    )
    cli("verify", tmp_path / "tuned")
    cli("outliers", tmp_path / "tuned", "--tokens", 64, "--seq-len", 32)
    assert "--sinks takes any n" in cli("export", tmp_path / "tuned", "-o", tmp_path / "token", status=2).stderr
    if not zoo.IS_TRANSFORMERS_4:
        cli("export", tmp_path / "tuned", "-o", tmp_path / "sinks", "--sinks")
        assert error(plain(AutoModelForCausalLM.from_pretrained(tmp_path / "sinks")), plain(model)) <= TOLERANCE
        cli("verify", tmp_path / "sinks")


@pytest.mark.slow
def test_an_experiment_compares_several(cli, text_file, tmp_path):
    pytest.importorskip("matplotlib")
    short = ["--steps", 2, "--seq-len", 16, "--eval-tokens", 32, "--seeds", 1, "--layers", 1, "--width", 32]
    printed = cli(
        "experiment", text_file, "-o", tmp_path, *short, "--also", "0.5", "--also", "learned", "--json"
    ).stdout
    assert [arm["name"] for arm in json.loads(printed)["also"]] == ["softmax_0.5", "softmax_n, n learned from 1"]
    assert ghostprefix.verify(tmp_path / "seed-0-ghost2").n == 0.5
    assert learned_in(ghostprefix.load(tmp_path / "seed-0-ghost3"))


@pytest.mark.parametrize("options", [{"n": 0.5}, {"learn_n": True}])
def test_under_sdpa_it_takes_the_kernel_without_a_mask(llama, options):
    with torch.profiler.profile(record_shapes=True) as profile:
        ghostprefix.wrap(llama, **options)(tokens(1, 9))
    calls = [event.input_shapes for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert [shapes[3] for shapes in calls] == [[]] * 4


def test_a_learned_n_keeps_its_precision_through_casts_and_loading(llama, tmp_path):
    values = [log_n.detach().float() + 1e-4 for log_n in learned_in(learned(llama.float())).values()]
    for log_n, value in zip(learned_in(llama).values(), values, strict=True):
        log_n.data = value.clone()
    llama.bfloat16().save_pretrained(tmp_path)
    for model in (llama, copy.deepcopy(llama).half(), AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16")):
        assert error(list(learned_in(model).values()), values) == 0


def test_a_learned_n_starts_where_it_was_told_to_after_the_meta_device(llama):
    with torch.device("meta"):
        model = ghostprefix.wrap(AutoModelForCausalLM.from_config(llama.config), n=0.5, learn_n=True)
    model.to_empty(device="cpu").init_weights()
    assert torch.cat(list(learned_in(model).values())).exp().unique().tolist() == [0.5]


def test_a_trainer_does_not_decay_a_learned_n(llama, tmp_path):
    pytest.importorskip("accelerate")
    trainer = Trainer(learned(llama), TrainingArguments(tmp_path, weight_decay=0.1, use_cpu=True, report_to=[]))
    trainer.create_optimizer()
    decay = {id(p): group["weight_decay"] for group in trainer.optimizer.param_groups for p in group["params"]}
    assert [decay[id(p)] for p in (*learned_in(llama).values(), llama.lm_head.weight)] == [0, 0, 0, 0, 0.1]
