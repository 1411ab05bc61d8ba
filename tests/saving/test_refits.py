"""A refit is part of the ghost. It goes wherever that goes, and leaves the published weights alone."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ghostprefix
from ghostprefix.errors import InputError
from ghostprefix.running import keep_4_bit_weights_trainable
from ghostprefix.saving.folding import fold
from ghostprefix.saving.installing import give_refit
from tests import refits, zoo
from tests.oracle import TOLERANCE, error, explicit, tokens
from tests.saving.test_softmaxes import lora, resume

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
IDS = tokens(2, 7)
load = AutoModelForCausalLM.from_pretrained


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_gives(model, expected):
    assert error(logits(model), expected) <= TOLERANCE


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    """The folder of each adapter, and the logits that it must give."""
    root, expected = tmp_path_factory.mktemp("adapters"), {}
    for name in ("stock", "wrapped", "five", "six"):
        model = peft.get_peft_model(
            load(folder) if name == "stock" else ghostprefix.load(folder), lora(target_modules="all-linear")
        )
        if token := {"five": 5, "six": 6}.get(name):
            refits.refitted(model, token)
        model.save_pretrained(root / name)
        expected[name] = logits(model)
    return root, expected


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3"])
def test_without_the_ghost_it_is_the_published_model_also_after_saving(model_type, tmp_path, monkeypatch):
    base, _ = refits.saved(tmp_path / "base", model_type)
    (model := refits.refitted(ghostprefix.load(base))).save_pretrained(out := tmp_path / "out")
    published, expected = logits(load(base)), logits(explicit(load(base)))
    assert error(logits(model), expected) > 100 * TOLERANCE
    assert (out / "model.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()
    assert ghostprefix.verify(out).passed
    given_a_config = load(out, config=AutoConfig.from_pretrained(base))
    for again in (load(out), ghostprefix.load(out), given_a_config, pickle.loads(pickle.dumps(model))):
        assert_gives(again, logits(model))
        with ghostprefix.disabled(again):
            assert logits(again).equal(published)
        assert logits(ghostprefix.unwrap(again)).equal(published)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Upgrade ghostprefix"):
        patch.setattr("ghostprefix.saving.record.FORMAT", 4)
        load(out)
    again.save_pretrained(out)
    assert not list(out.glob("*ghostprefix*")) and logits(load(out)).equal(published)


def test_a_checkpoint_that_has_lost_its_refit_does_not_open(folder, tmp_path):
    refits.refitted(ghostprefix.load(folder)).save_pretrained(tmp_path)
    (tmp_path / "ghostprefix_refit.safetensors").unlink()
    for route in (load, lambda path: AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))):
        with pytest.raises(InputError, match="which is missing"):
            route(tmp_path)


def test_a_refit_made_inside_disabled_waits_for_the_ghost(folder):
    model = ghostprefix.load(folder)
    with ghostprefix.disabled(model):
        assert logits(refits.refitted(model)).equal(logits(load(folder)))


def test_a_layer_cannot_lose_its_ghost_and_keep_its_refit(folder, tmp_path):
    refits.refitted(ghostprefix.load(folder)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="layer 0 is refitted, so its n cannot be 0"):
        ghostprefix.load(tmp_path, n=[0, 1])


COPIES = {
    "projections": lambda: lora(target_modules=["q_proj"], modules_to_save=["k_proj", "down_proj"]),
    "blocks": lambda: lora(target_modules=["lm_head"], modules_to_save=["self_attn", "mlp"]),
    "norms": lambda: peft.LNTuningConfig(task_type="CAUSAL_LM", target_modules=["k_norm"]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("copied", zoo.few(1, COPIES))
@pytest.mark.parametrize("is_refitted_first", [False, True])
def test_it_counts_once_in_pefts_copies_of_modules(copied, is_refitted_first, tmp_path):
    if copied == "blocks" and zoo.IS_TRANSFORMERS_4:
        pytest.skip("the PEFT of that time cannot copy a module that is called by keywords")
    base, _ = refits.saved(tmp_path / "base", "qwen3")
    model = refits.refitted(ghostprefix.load(base)) if is_refitted_first else load(base)
    expected, config = logits(refits.refitted(ghostprefix.load(base))), COPIES[copied]()
    config.init_lora_weights = True
    model = peft.get_peft_model(model, config)
    if not is_refitted_first:
        refits.refitted(ghostprefix.wrap(model))
    model.save_pretrained(tmp_path / "adapter")
    for each in (model, ghostprefix.load(tmp_path / "adapter"), copy.deepcopy(model).merge_and_unload()):
        assert_gives(each, expected)
        with ghostprefix.disabled(each):
            assert_gives(each, logits(load(base)))
    with model.disable_adapter():
        assert_gives(model, expected)


@pytest.mark.parametrize("order", [[1], [1, 0, 0]])
def test_a_layer_that_is_removed_or_repeated_takes_its_share_along(folder, tmp_path, order):
    def rearranged(model):
        layers = [copy.deepcopy(model.model.layers[i], {id(model.config): model.config}) for i in order]
        model.model.layers, model.config.num_hidden_layers = torch.nn.ModuleList(layers), len(order)
        for index, layer in enumerate(layers):
            layer.self_attn.layer_idx = index
        return model

    model = rearranged(refits.refitted(ghostprefix.load(folder)))
    with ghostprefix.disabled(model):
        assert_gives(model, logits(rearranged(load(folder))))
    model.save_pretrained(tmp_path)
    expected = logits(rearranged(fold(refits.refitted(ghostprefix.load(folder)))))
    assert_gives(model, expected)
    assert_gives(load(tmp_path), expected)


def test_layers_that_peft_replicates_keep_theirs(folder, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", layer_replication=[[1, 2], [0, 2]])
    expected = logits(peft.get_peft_model(fold(refits.refitted(ghostprefix.load(folder))), copy.deepcopy(config)))
    (model := peft.get_peft_model(refits.refitted(ghostprefix.load(folder)), config)).save_pretrained(tmp_path)
    assert_gives(model, expected)
    assert_gives(ghostprefix.load(tmp_path), expected)


def test_a_projection_that_is_replaced_gets_its_bias_once(folder):
    expected = logits(model := refits.refitted(ghostprefix.load(folder)))
    first, second = (layer.self_attn for layer in model.model.layers)
    first.k_proj, second.k_proj = load(folder).model.layers[0].self_attn.k_proj, copy.deepcopy(second.k_proj)
    second.v_proj = torch.nn.Sequential(second.v_proj)
    assert_gives(model, expected)


def test_it_holds_with_a_layer_on_disk(folder, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "disk"}
    expected = logits(refits.refitted(ghostprefix.load(folder)))
    assert_gives(model := refits.refitted(ghostprefix.load(folder, **options)), expected)
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(tmp_path / "out")
    assert_gives(load(tmp_path / "out", **options), expected)


def test_a_model_that_shares_the_config_is_not_refitted(folder):
    model = refits.refitted(ghostprefix.load(folder))
    twin = ghostprefix.wrap(type(model)(model.config))
    twin.load_state_dict(model.state_dict())
    assert_gives(twin, logits(ghostprefix.load(folder)))


@pytest.mark.parametrize(
    "with_adapters", zoo.few(1, [False] if zoo.IS_TRANSFORMERS_4 else [False, True], pytest.mark.sweep)
)
def test_it_compiles_without_a_graph_break(adapters, folder, with_adapters):
    torch.compiler.reset()
    model = ghostprefix.load(adapters[0] / "five" if with_adapters else folder)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_gives(compiled, logits(model))
    for token in () if with_adapters else (5, 6):  # the compiler must notice each new refit
        expected = logits(refits.refitted(model, token))
        assert_gives(compiled, expected)


@pytest.mark.parametrize(("model_type", "options"), [("llama", {"use_dora": True}), ("gpt2", {}), ("qwen3", {})])
@pytest.mark.parametrize("is_refitted_first", [False, True])
def test_an_adapter_carries_the_refit_over_the_published_base(model_type, options, is_refitted_first, tmp_path):
    base, _ = refits.saved(tmp_path / "base", model_type)
    model, config = ghostprefix.load(base), lora(target_modules="all-linear", **options)
    refit, folded = refits.some_refit(model), logits(fold(refits.refitted(ghostprefix.load(base))))
    if is_refitted_first:
        give_refit(model, refit)
    model = peft.get_peft_model(model, config)
    if not is_refitted_first:
        give_refit(model, refit)
    model.save_pretrained(out := tmp_path / "out")
    assert json.loads((out / "adapter_config.json").read_text())["ghostprefix"]["format"] == 5
    expected = logits(model)
    by_transformers = [] if options else [load(out)]  # which loads DoRA wrongly, even on a stock model
    for again in (ghostprefix.load(out), *by_transformers, peft.PeftModel.from_pretrained(load(base), out)):
        assert_gives(again, expected)
    with model.disable_adapter():  # which is a trainer's reference
        assert_gives(model, folded)
    assert_gives(copy.deepcopy(model).unload(), folded)
    assert error(again.unload().state_dict(), load(base).state_dict()) == 0
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_gives(load(tmp_path / "merged"), expected)


def test_each_adapter_keeps_its_own_through_switching_swapping_and_resuming(adapters, folder, tmp_path):
    root, expected = adapters
    model = peft.PeftModel.from_pretrained(load(folder), root / "five", "five")
    for name in ("six", "wrapped", "stock"):
        model.load_adapter(root / name, name)
    for name in expected:
        model.set_adapter(name)
        assert_gives(model, expected[name])
        wide = copy.deepcopy(model).double()  # in which merging rounds nothing
        assert error(logits(wide), logits(wide.merge_and_unload())) <= TOLERANCE
    with model.disable_adapter():
        assert_gives(model, logits(load(folder)))
    with pytest.raises(InputError, match=r"and refit .* one at a time"):
        model(IDS, adapter_names=["five", "six"])
    model = peft.PeftModel.from_pretrained(load(folder), root / "stock", is_trainable=True)
    for name in ("five", "wrapped", "six", "stock"):
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(root / name)))
        assert_gives(model, expected[name])
    resume(model, shutil.copytree(root / "six", tmp_path / "checkpoint"), tmp_path)
    assert_gives(model, expected["six"])


def test_on_a_refitted_base_each_adapter_runs_as_it_was_trained_unless_a_ghost_is_asked_for(adapters, folder, tmp_path):
    root, expected = adapters
    refits.refitted(ghostprefix.load(folder), token=6).save_pretrained(tmp_path)
    for name in expected:
        assert_gives(peft.PeftModel.from_pretrained(load(tmp_path), root / name), expected[name])
    asked = refits.refitted(ghostprefix.load(folder), token=6)
    on_each = (peft.PeftModel.from_pretrained(base, root / "stock") for base in (asked, ghostprefix.load(tmp_path)))
    assert error(*map(logits, on_each)) <= TOLERANCE < error(logits(asked), expected["stock"]) / 100


def test_an_adapter_whose_refit_is_lost_or_exchanged_is_refused(adapters, tmp_path):
    path = shutil.copytree(adapters[0] / "five", tmp_path / "adapter")
    shutil.copy(adapters[0] / "six/ghostprefix_refit.safetensors", path)
    with pytest.raises(InputError, match="which is damaged"):
        ghostprefix.load(path)
    (path / "ghostprefix_refit.safetensors").unlink()
    with pytest.raises(InputError, match="which is missing"):
        load(path)


def test_an_adapter_names_the_folder_that_a_trained_model_was_saved_in(folder, tmp_path):
    model = refits.refitted(ghostprefix.load(folder))
    model.model.layers[0].self_attn.o_proj.weight.data += 0.1
    expected = logits(model)
    model.save_pretrained(tmp_path / "base")
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "adapter")
    assert_gives(ghostprefix.load(tmp_path / "adapter"), expected)


def test_prompt_tuning_carries_it_too(folder, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    expected = logits(model := peft.get_peft_model(refits.refitted(ghostprefix.load(folder)), config))
    model.save_pretrained(tmp_path)
    assert_gives(ghostprefix.load(tmp_path), expected)
    assert_gives(model, expected)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_resuming_brings_the_checkpoints_refit_or_takes_it_away(model_type, tmp_path):
    base, _ = refits.saved(tmp_path / "base", model_type)
    models = {"refitted": refits.refitted(ghostprefix.load(base)), "wrapped": ghostprefix.load(base)}
    model = load(base)
    for name, saved in models.items():
        saved.save_pretrained(tmp_path / name)
        resume(model, tmp_path / name, tmp_path)
        assert_gives(model, logits(saved))


@pytest.mark.parametrize("with_lora", [False, True])
def test_dpos_reference_is_the_refitted_model(folder, tmp_path, with_lora):
    trl, datasets = (pytest.importorskip(name) for name in ("trl", "datasets"))
    expected = logits(model := refits.refitted(ghostprefix.load(folder)))
    pairs = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    settings = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none")
    trainer = trl.DPOTrainer(model, args=settings, train_dataset=pairs, peft_config=lora() if with_lora else None)
    if with_lora:
        with trainer.model.disable_adapter():
            assert_gives(trainer.model, expected)
    else:
        assert_gives(trainer.ref_model, expected)


def test_a_4_bit_model_is_saved_with_it_alone_and_under_an_adapter(folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    def opened(path, **options):
        keep_4_bit_weights_trainable(model := ghostprefix.load(path, device_map="cpu", **options))
        return model

    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    (model := refits.refitted(opened(folder, **options))).save_pretrained(tmp_path / "alone")
    assert_gives(opened(tmp_path / "alone"), logits(model))
    assert error(logits(opened(folder, **options)), logits(model)) > 100 * TOLERANCE
    (model := peft.get_peft_model(model, lora())).save_pretrained(tmp_path / "adapter")
    assert_gives(opened(tmp_path / "adapter", **options), logits(model))


def test_outliers_measures_an_adapter_with_its_refit_and_leaves_it_there(adapters):
    model, expected = ghostprefix.load(adapters[0] / "five"), adapters[1]["five"]
    perplexity = torch.nn.functional.cross_entropy(expected[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()).exp()
    assert ghostprefix.outliers(model, IDS)["perplexity"] == pytest.approx(perplexity.item(), 1e-4)
    assert_gives(model, expected)
