"""Weights run with the softmax that they were trained with, whichever way they came."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import ghostprefix
from ghostprefix.errors import InputError, UnsupportedModelError
from ghostprefix.ghost import learned_in
from tests import own, zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

peft = pytest.importorskip("peft")
IDS = tokens(2, 7)
load = AutoModelForCausalLM.from_pretrained


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, r=2, **options)


def assert_has(model, n):
    """`n` is 0, a number, or the ln n of each layer. The same weights are run by the formula."""
    plain = ghostprefix.unwrap(copy.deepcopy(model))
    formula = (lambda attention: n[attention.layer_idx].exp().view(-1, 1, 1)) if isinstance(n, list) else n
    with torch.no_grad():
        assert (
            error(model.eval()(IDS).logits, (explicit(plain, formula) if n else plain).eval()(IDS).logits) <= TOLERANCE
        )


def learn(model, by=1.0):
    for log_n in learned_in(model).values():
        log_n.data += by * torch.arange(len(log_n))
    return [log_n.detach().clone() for log_n in learned_in(model).values()]


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    root, log_n = tmp_path_factory.mktemp("adapters"), None
    for name, options in {"stock": None, "one": {}, "two": {"n": 2}, "learned": {"learn_n": True}}.items():
        model = peft.get_peft_model(load(folder) if options is None else ghostprefix.load(folder, **options), lora())
        log_n = learn(model)
        model.save_pretrained(root / name)
    return root, log_n


def resume(model, checkpoint, tmp_path):
    """Its step is at a learning rate of 0."""
    (checkpoint / "trainer_state.json").write_text('{"global_step": 1, "train_batch_size": 8}')
    options = {"max_steps": 2, "learning_rate": 0.0, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path / "run", save_strategy="no", **options)
    Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}]).train(str(checkpoint))


@pytest.mark.parametrize("loader", [ghostprefix.load, peft.AutoPeftModelForCausalLM.from_pretrained])
def test_each_adapter_and_the_base_keep_their_own(adapters, loader, tmp_path):
    model = loader(adapters[0] / "two")
    model.load_adapter(adapters[0] / "stock", "other")
    for name, n in (("other", 0), ("default", 2)):
        model.set_adapter(name)
        assert_has(model, n)
    with model.disable_adapter():
        assert_has(model, 0)
    model.save_pretrained(tmp_path)
    assert ["ghostprefix" in (path / "adapter_config.json").read_text() for path in (tmp_path, tmp_path / "other")] == [
        1,
        0,
    ]
    for use in (lambda: model(IDS, adapter_names=["default", "other"]), lambda: model.add_adapter("c", lora())):
        with pytest.raises(InputError, match="one at a time"):
            use()
    assert not ghostprefix.is_wrapped(copy.deepcopy(model).unload())
    assert_has(copy.deepcopy(model).merge_and_unload(adapter_names=["other"]), 0)
    assert_has(copy.deepcopy(model).merge_and_unload(), 2)
    assert_has(ghostprefix.wrap(model).unload(), 2)


def by_hotswap(model, path):
    pytest.importorskip("peft.utils.hotswap").hotswap_adapter(model, str(path), "default")


def by_state_dict(model, path):
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(path)))


@pytest.mark.parametrize("swap", [by_hotswap, by_state_dict, lambda model, path: model.load_adapter(path, "default")])
def test_exchanging_an_adapters_weights(adapters, swap):
    root, log_n = adapters
    model = peft.AutoPeftModelForCausalLM.from_pretrained(root / "stock")
    for name, n in (("one", 1), ("stock", 0), ("learned", log_n), ("two", 2)):
        swap(model, root / name)
        assert_has(model, n)
    with pytest.raises(InputError, match="trained with n=1, and this model has n=2"):
        swap(ghostprefix.wrap(model), root / "one")


def test_an_adapter_that_has_lost_its_config_cannot_bring_its_learned_n(adapters, tmp_path):
    model = ghostprefix.load(adapters[0] / "learned")
    (shutil.copytree(adapters[0] / "learned", tmp_path / "a") / "adapter_config.json").unlink()
    with pytest.raises(InputError, match=r"has no adapter_config\.json"):
        model.load_adapter(tmp_path / "a", "default")


def test_a_learned_n_trains_with_its_adapter_and_leaves_the_references_alone(folder):
    base = ghostprefix.load(folder, learn_n=True)
    at_first, model = learn(base), peft.get_peft_model(base, lora())
    copied = learn(model, 0.2)
    model.add_adapter("ref", lora())
    assert_has(model, learn(model, 0.2))
    with model.disable_adapter():
        assert_has(model, at_first)
    model.set_adapter("ref")
    assert_has(model, copied)
    assert_has(model.unload(), at_first)


def test_replicated_layers_keep_their_n(folder, tmp_path):
    config = lora(layer_replication=[[1, 2], [0, 2]])
    with pytest.raises(InputError, match="Add the adapter, and then `wrap`"):
        peft.get_peft_model(ghostprefix.load(folder, learn_n=True), config)
    model = ghostprefix.wrap(peft.get_peft_model(load(folder), config), learn_n=True)
    for index, log_n in enumerate(learned_in(model).values()):
        log_n.data += index
    model.save_pretrained(tmp_path)
    assert error(ghostprefix.load(tmp_path)(IDS).logits, model(IDS).logits) <= TOLERANCE


def test_the_record_beside_the_weights_beats_a_config(folder, tmp_path):
    log_n = learn(model := ghostprefix.load(folder, learn_n=True))
    model.save_pretrained(tmp_path)
    assert_has(load(tmp_path, config=AutoConfig.from_pretrained(folder)), log_n)
    assert_has(load(folder, config=AutoConfig.from_pretrained(tmp_path)), 0)
    with pytest.warns(UserWarning, match="learned is discarded"):
        ghostprefix.load(tmp_path, n=2)
    weights = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items() if "ghost" not in key}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="lack ghost_log_n"):
        load(tmp_path)


def test_resuming_brings_the_checkpoints_softmax(folder, tmp_path):
    ghostprefix.load(folder, n=2).save_pretrained(checkpoint := tmp_path / "checkpoint")
    resume(model := load(folder), checkpoint, tmp_path)
    assert_has(model, 2)
    with pytest.raises(InputError, match="trained with n=2, and this model has n=3"):
        resume(ghostprefix.load(folder, n=3), checkpoint, tmp_path)
    (checkpoint / "config.json").unlink()
    save_file(ghostprefix.wrap(own.net()).state_dict(), checkpoint / "model.safetensors")
    with pytest.raises(InputError, match="Wrap the model as it was"):
        resume(own.net(), checkpoint, tmp_path)


@pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="encoders are tested from transformers 5 on")
def test_a_composite_with_one_part_wrapped_is_not_saved(tmp_path):
    model = zoo.tiny("llava")
    ghostprefix.wrap(model.model.vision_tower, allow_untested=True)
    with pytest.raises(UnsupportedModelError, match="only a part"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
