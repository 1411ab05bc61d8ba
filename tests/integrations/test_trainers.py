"""Each stack trains the ghost, the formula and stock softmax, and every loss and final weight is compared."""

import copy
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ghostprefix
from tests import zoo
from tests.oracle import assert_exact, error, explicit, tokens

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


def test_trainer_in_mixed_precision(llama, tmp_path):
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


@pytest.mark.parametrize("recipe", ["copy", "lora"])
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


def test_dpo_reloads_its_default_reference_without_the_ghost(trl, folder, tmp_path):
    """The trap that the README warns of."""
    arguments = trl.DPOConfig(tmp_path, **COMMON)
    trainer = trl.DPOTrainer(ghostprefix.load(folder), args=arguments, train_dataset=dataset(PAIRS))
    assert not ghostprefix.is_wrapped(trainer.ref_model)
    ghostprefix.wrap(trainer.ref_model)
    assert trained(trainer)[0][0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("follows_recipe", [True, False])
def test_grpo_starts_without_divergence_from_a_wrapped_reference(trl, folder, tmp_path, follows_recipe):
    arguments = trl.GRPOConfig(
        tmp_path, **COMMON | {"max_steps": 1}, beta=0.1, num_generations=2, max_completion_length=4
    )
    prompts = dataset([{"prompt": pair["prompt"]} for pair in PAIRS])
    trainer = trl.GRPOTrainer(
        ghostprefix.load(folder), lambda completions, **_: [*map(len, completions)], arguments, prompts
    )
    if follows_recipe:
        ghostprefix.wrap(trainer.ref_model)
    trainer.train()
    assert (trainer.state.log_history[0]["kl"] < 1e-6) == follows_recipe


def test_lm_eval(folder):
    hflm = pytest.importorskip("lm_eval.models.huggingface").HFLM
    instance = pytest.importorskip("lm_eval.api.instance").Instance

    def scores(model):
        evaluator = hflm(model, tokenizer=AutoTokenizer.from_pretrained(folder), batch_size=2)
        requests = [instance("loglikelihood", {}, (s[:9], s[9:]), 0) for s in SENTENCES[:4]]
        return [score for score, _ in evaluator.loglikelihood(requests, disable_tqdm=True)]

    assert_exact(AutoModelForCausalLM.from_pretrained(folder), scores)
