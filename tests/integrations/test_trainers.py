"""Each stack trains the ghost, the formula and stock softmax, and every loss and final weight is compared."""

import copy
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ghostprefix
from ghostprefix.ghost import learned_in
from tests import flash, zoo
from tests.oracle import TOLERANCE, assert_exact, error, explicit, tokens

pytest.importorskip("accelerate")
# Adam would magnify rounding in gradients that are near zero.
COMMON = {"max_steps": 4, "learning_rate": 0.1, "optim": "sgd", "logging_steps": 1, "per_device_train_batch_size": 2}
COMMON |= {"report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True, "save_steps": 2}
ROWS = [{"input_ids": ids, "labels": ids} for ids in tokens(16, 12)]
SENTENCES = [line for line in zoo.TEXT.splitlines() if len(line) > 30][:16]
PAIRS = [{"prompt": s[:12], "chosen": s[12:30], "rejected": s[30:11:-1]} for s in SENTENCES]


def trained(trainer, **options):
    trainer.train(**options)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 4
    return torch.tensor(losses), dict(trainer.model.named_parameters())


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}])
def test_trainer(llama, tmp_path, options):
    arguments = TrainingArguments(tmp_path, **COMMON, **options)
    assert_exact(llama, lambda model: trained(Trainer(model, arguments, train_dataset=ROWS)))


def test_trainer_in_mixed_precision(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 sets it, for every later test

    def updates(model, bf16):
        arguments = TrainingArguments(tmp_path, **COMMON | {"bf16": bf16})
        losses, weights = trained(Trainer(model, arguments, train_dataset=ROWS))
        return losses, torch.cat([(weights[name] - p).flatten() for name, p in llama.named_parameters()])

    llama.float()
    losses, expected = updates(explicit(llama), False)
    ghost_losses, ghost = updates(ghostprefix.wrap(copy.deepcopy(llama)), True)
    stock = updates(copy.deepcopy(llama), True)[1]
    assert error(ghost_losses, losses) < torch.finfo(torch.bfloat16).eps
    assert 10 * (ghost - expected).norm() < (stock - expected).norm()


def test_trainer_resumes(llama, tmp_path):
    def resumed(model):
        fresh, arguments = copy.deepcopy(model), TrainingArguments(tmp_path, **COMMON)
        whole = trained(Trainer(model, arguments, train_dataset=ROWS))
        assert ghostprefix.is_wrapped(model) == ("ghostprefix" in (tmp_path / "checkpoint-2/config.json").read_text())
        trainer = Trainer(fresh, arguments, train_dataset=ROWS)
        result = trained(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert error(result, whole) == 0
        return result

    assert_exact(llama, resumed)


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize(
    "options", [{}, {"packing": True, "max_length": 128}, {"padding_free": True, "max_length": None}]
)
def test_sft(trl, folder, tmp_path, options):
    def run(model):
        arguments = trl.SFTConfig(tmp_path, **COMMON, **options)
        data, tokenizer = dataset([{"text": s} for s in SENTENCES]), AutoTokenizer.from_pretrained(folder)
        return trained(trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer))

    assert_exact(AutoModelForCausalLM.from_pretrained(folder), run)


@pytest.mark.parametrize("recipe", zoo.few(1, ["copy", "lora"]))
def test_dpo(trl, folder, tmp_path, recipe):
    def run(model):
        torch.manual_seed(0)
        lora = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM")
        reference = {"ref_model": copy.deepcopy(model)} if recipe == "copy" else {"peft_config": lora}
        arguments = trl.DPOConfig(tmp_path, **COMMON)
        losses, weights = trained(trl.DPOTrainer(model, args=arguments, train_dataset=dataset(PAIRS), **reference))
        assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
        return losses, weights

    assert_exact(AutoModelForCausalLM.from_pretrained(folder), run, tolerance=1e-4)


def preference_trainer(trl, kind, model, tmp_path, options=(), **more):
    if kind == "DPO":
        return trl.DPOTrainer(
            model, args=trl.DPOConfig(tmp_path, **COMMON, **dict(options)), train_dataset=dataset(PAIRS), **more
        )
    if kind == "KTO":
        return trl.KTOTrainer(model, args=trl.KTOConfig(tmp_path, **COMMON), train_dataset=dataset(PAIRS))
    settings = {"max_steps": 1, "beta": 0.1, "num_generations": 2, "max_completion_length": 4, **dict(options)}
    prompts = dataset([{"prompt": pair["prompt"]} for pair in PAIRS])
    rewards, arguments = (
        lambda completions, **_: [*map(len, completions)],
        trl.GRPOConfig(tmp_path, **COMMON | settings),
    )
    return trl.GRPOTrainer(model, rewards, arguments, prompts)


WHEN = ["wrapped stock", "saved", "saved, with another n", "wrapped late", "unwrapped"]
USUAL = [*(("DPO", when) for when in WHEN), ("KTO", WHEN[0]), ("GRPO", WHEN[0])]


@pytest.mark.parametrize(
    "case", zoo.first(USUAL, [(k, w) for k in ("DPO", "KTO", "GRPO") for w in WHEN]), ids=", ".join
)
def test_the_default_reference_starts_as_the_model_does(trl, folder, tmp_path, case):
    kind, when = case
    ghostprefix.load(folder, n=2).save_pretrained(saved := tmp_path / "saved")
    AutoTokenizer.from_pretrained(folder).save_pretrained(saved)
    model = {
        "wrapped stock": lambda: ghostprefix.load(folder),
        "saved": lambda: str(saved),
        "saved, with another n": lambda: ghostprefix.load(saved, n=3),
        "wrapped late": lambda: AutoModelForCausalLM.from_pretrained(folder),
        "unwrapped": lambda: ghostprefix.unwrap(ghostprefix.load(saved)),
    }[when]()
    trainer = preference_trainer(trl, kind, model, tmp_path)
    if when == "wrapped late":
        ghostprefix.wrap(trainer.model)
    trainer.train()
    first = trainer.state.log_history[0]
    assert ghostprefix.is_wrapped(trainer.model) == ghostprefix.is_wrapped(trainer.ref_model) == (when != "unwrapped")
    at_zero_divergence = {"DPO": ("loss", math.log(2)), "KTO": ("loss", 0.5), "GRPO": ("kl", 0)}[kind]
    assert first[at_zero_divergence[0]] == pytest.approx(at_zero_divergence[1], abs=1e-5)


def test_a_reference_that_the_user_chose_is_left_alone_with_a_warning(trl, folder, tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(folder)
    trainer = preference_trainer(trl, "DPO", ghostprefix.load(folder), tmp_path, ref_model=stock)
    with pytest.warns(UserWarning, match="`ref_model` given has 0"):
        assert trained(trainer)[0][0] != pytest.approx(math.log(2), abs=1e-3)


def test_reference_scores_from_before_wrapping_are_refused(trl, folder, tmp_path):
    trainer = preference_trainer(trl, "DPO", str(folder), tmp_path, {"precompute_ref_log_probs": True})
    ghostprefix.wrap(trainer.model)
    with pytest.raises(ghostprefix.UnsupportedModelError, match="Wrap first"):
        trainer.train()


def test_rollouts_through_vllm_are_refused(trl, folder, tmp_path):
    with pytest.raises(ghostprefix.UnsupportedModelError, match="vLLM would sample"):
        preference_trainer(trl, "GRPO", ghostprefix.load(folder), tmp_path, {"use_vllm": True, "vllm_mode": "colocate"})


def test_a_trainers_model_card_does_not_take_an_adapters_record_away(trl, folder, tmp_path):
    lora = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM")
    data, arguments = dataset([{"text": s} for s in SENTENCES]), trl.SFTConfig(tmp_path, **COMMON)
    trainer = trl.SFTTrainer(ghostprefix.load(folder, n=2), arguments, train_dataset=data, peft_config=lora)
    trainer.save_model()
    trainer.create_model_card()
    assert ghostprefix.verify(tmp_path).n == 2


def test_lm_eval(folder):
    hflm = pytest.importorskip("lm_eval.models.huggingface").HFLM
    instance = pytest.importorskip("lm_eval.api.instance").Instance

    def scores(model):
        evaluator = hflm(model, tokenizer=AutoTokenizer.from_pretrained(folder), batch_size=2)
        requests = [instance("loglikelihood", {}, (s[:9], s[9:]), 0) for s in SENTENCES[:4]]
        return [score for score, _ in evaluator.loglikelihood(requests, disable_tqdm=True)]

    assert_exact(AutoModelForCausalLM.from_pretrained(folder), scores)


@pytest.mark.slow
def test_sft_packs_several_rows_under_flash_attention(folder, tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    flash.install(monkeypatch)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    rows = datasets.Dataset.from_dict(
        {"text": [zoo.TEXT[start : start + 20 + start % 30] for start in range(0, 900, 41)]}
    )
    settings = {"packing": True, "max_length": 48, "per_device_train_batch_size": 3, "max_steps": 1, "bf16": False}
    arguments = trl.SFTConfig(str(tmp_path), use_cpu=True, report_to="none", **settings)
    model, tokenizer = ghostprefix.wrap(flash.on_backend(stock)), AutoTokenizer.from_pretrained(folder)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    batch = next(iter(trainer.get_train_dataloader()))
    inputs = {name: batch[name] for name in ("input_ids", "position_ids")} | {"use_cache": False}
    expected = explicit(stock)(**inputs).logits
    assert len(expected) == 3 and "cu_seq_lens_q" in batch
    assert (
        error(model(**batch, use_cache=False).logits, expected) <= TOLERANCE < error(stock(**inputs).logits, expected)
    )
    assert trainer.train().global_step == 1


@pytest.mark.parametrize("with_lora", [False, True])
def test_dpos_reference_has_a_learned_n_of_its_own(trl, folder, tmp_path, with_lora):
    model = ghostprefix.load(folder, n=2, learn_n=True)
    start, lora = model(tokens(2, 9)).logits, pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM")
    options = {} if with_lora else {"sync_ref_model": True, "ref_model_sync_steps": 4, "ref_model_mixup_alpha": 1.0}
    trainer = preference_trainer(trl, "DPO", model, tmp_path, options, peft_config=lora if with_lora else None)
    assert trained(trainer)[0][0] == pytest.approx(math.log(2), abs=1e-4)
    assert error([*learned_in(model).values()], [torch.full([4], math.log(2))] * 2) > 1e-3
    if with_lora:
        with trainer.model.disable_adapter():
            assert error(trainer.model.eval()(tokens(2, 9)).logits, start) <= TOLERANCE
    else:
        assert error(learned_in(trainer.ref_model), learned_in(model)) <= TOLERANCE
