import copy
import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.exporting import layout, sinks
from ghostprefix.verification.reference.swap import explicit_softmax
from tests import refits, zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

pytestmark = pytest.mark.skipif("granite_swa" not in CONFIG_MAPPING, reason="this transformers has no granite_swa")
IDS = tokens(2, 12)  # longer than the windows
MAPPED = """arcee cwm ernie4_5 exaone gemma granite granitemoe granitemoeshared helium internlm3 iquestcoder llama
ministral mistral mixtral phi3 qwen2 seed_oss smollm3""".split()
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.1}


def saved(path, model_type, dtype=torch.float32, **settings):
    sizes = {name: 384 for name in zoo.config_fields(model_type) if "vocab_size" in name}
    (model := zoo.tiny(model_type, **sizes | settings).to(dtype)).save_pretrained(path)
    zoo.byte_level_tokenizer().save_pretrained(path)
    return model


def opened(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, **options)


@pytest.fixture(scope="module")
def exported(folder, tmp_path_factory):
    refits.export_as_it_is(folder, path := tmp_path_factory.mktemp("sinks"), sinks=True, n=2)
    return path


@pytest.mark.parametrize(
    ("model_type", "settings", "n"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "tie_word_embeddings": True}, 1),
        ("qwen2", {}, 3),
        ("qwen3", {"use_sliding_window": False}, 2),
        ("mistral", {}, 2),
        ("granite", GRANITE, 1),
    ],
)
def test_a_stock_model_computes_softmax_n_with_the_sources_tokenizer(tmp_path, model_type, settings, n):
    stock = saved(tmp_path / "a", model_type, **settings)
    refits.export_as_it_is(tmp_path / "a", tmp_path / "b", sinks=True, n=n)
    expected = explicit(stock, n)(IDS).logits
    assert error(opened(tmp_path / "b")(IDS).logits, expected) <= TOLERANCE < 0.01 < error(stock(IDS).logits, expected)
    before, after = (AutoTokenizer.from_pretrained(tmp_path / name) for name in "ab")
    assert (after(zoo.TEXT)["input_ids"], after.get_vocab()) == (before(zoo.TEXT)["input_ids"], before.get_vocab())
    assert not list((tmp_path / "b").glob("*.py"))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", zoo.EXACT_DECODERS)
def test_every_type_is_exact_or_refused_as_expected(tmp_path, model_type):
    stock = saved(tmp_path / "a", model_type)
    if model_type not in MAPPED:
        with pytest.raises(UnsupportedModelError, match=f"cannot export {model_type} with --sinks"):
            refits.export_as_it_is(tmp_path / "a", tmp_path / "b", sinks=True)
        return
    refits.export_as_it_is(tmp_path / "a", tmp_path / "b", sinks=True, n=2)
    with explicit_softmax(stock, 2):
        expected = stock(tokens(2, 60)).logits
    assert error(opened(tmp_path / "b")(tokens(2, 60)).logits, expected) <= TOLERANCE


@pytest.mark.parametrize(("model_type", "uses_it"), [("llama", False), ("mistral", True), ("qwen2", True)])
def test_a_window_longer_than_the_text_of_the_check(tmp_path, model_type, uses_it):
    stock = saved(tmp_path / "a", model_type, sliding_window=200, max_position_embeddings=256)
    refits.export_as_it_is(tmp_path / "a", tmp_path / "b", sinks=True)
    model, ids = opened(tmp_path / "b"), tokens(1, 250)
    assert "sliding_attention" in model.config.layer_types and model.config.sliding_window == (200 if uses_it else 256)
    assert error(model(ids).logits, explicit(stock)(ids, use_cache=False).logits) <= TOLERANCE


def test_half_precision_stays_but_for_the_sinks_and_for_norms_that_it_would_round(tmp_path):
    for model_type, dtype in {"llama": torch.bfloat16, "gemma": torch.float32}.items():
        saved(tmp_path / model_type, model_type, torch.bfloat16)
        refits.export_as_it_is(tmp_path / model_type, out := tmp_path / f"{model_type}-sinks", sinks=True, n=3)
        weights = load_file(out / "model.safetensors")
        assert weights["model.norm.weight"].dtype == dtype
        assert weights["model.layers.0.self_attn.sinks"].tolist() == pytest.approx([math.log(3)] * 4, rel=1e-7)
        assert ghostprefix.verify(out).passed


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("mistral", (), "--sinks takes it"),
        ("gpt2", (), "Nor with --sinks"),
        ("olmo2", ("--sinks",), "no place for its model.layers.0.self_attn.q_norm.weight. It can be exported without"),
    ],
)
def test_a_refusal_says_whether_the_other_kind_takes_the_model(cli, tmp_path, model_type, options, message):
    saved(tmp_path / "a", model_type, use_sliding_window=False)
    assert message in cli("export", "--no-refit", tmp_path / "a", "-o", tmp_path / "b", *options, status=2).stderr


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_with_biases_is_exported_both_ways_and_not_merged_for_training(cli, folder, text_file, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(ghostprefix.load(folder), peft.LoraConfig(task_type="CAUSAL_LM", lora_bias=True))
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data.normal_(std=0.1)
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert ghostprefix.export(adapter, tmp_path / "token").passed
    assert "cannot be merged" in cli("finetune", adapter, text_file, "-o", tmp_path / "a", status=2).stderr
    cli("export", "--no-refit", adapter, "-o", tmp_path / "a", "--sinks")
    assert error(opened(tmp_path / "a")(IDS).logits, model(IDS).logits) <= TOLERANCE


def test_load_verify_generate_and_outliers_add_no_second_ghost(cli, folder, exported, text_file):
    model = ghostprefix.load(exported)
    assert ghostprefix.is_wrapped(model) and torch.equal(model(IDS).logits, opened(exported)(IDS).logits)
    assert "sinks are ln 2" in cli("verify", exported).stdout
    short = {"prompt": "Names", "max_new_tokens": 12}
    assert ghostprefix.generate(exported, **short) == ghostprefix.generate(folder, n=2, refit=False, **short)
    assert ghostprefix.generate(exported, ghost=False, **short) == ghostprefix.generate(folder, **short)

    def measured(*arguments):
        printed = cli(
            "outliers", *arguments, "--compare", "--no-refit", "--data", text_file, "--tokens", 1, "--json"
        ).stdout
        return [m[key] for m in json.loads(printed)["models"] for key in ("n", "perplexity", "ghost_attention")]

    assert measured(exported) == pytest.approx(expected := measured(folder, "--n", 2), rel=1e-5)
    found = ghostprefix.outliers(opened(exported), AutoTokenizer.from_pretrained(exported), text_file, tokens=1)
    assert [found[key] for key in ("n", "perplexity", "ghost_attention")] == pytest.approx(expected[3:], rel=1e-5)


@pytest.mark.parametrize("options", [(), pytest.param(("--lora",), marks=pytest.mark.sweep)])
def test_a_fine_tuned_export_is_still_one(cli, exported, text_file, tmp_path, options):
    pytest.importorskip("peft")
    short = (text_file, "--steps", 2, "--seq-len", 32, "--lr", 1e-2)
    cli("finetune", exported, *short, "-o", tmp_path / "a", *options)
    cli("finetune", tmp_path / "a", *short, "-o", tmp_path / "b")
    for name in "ab":
        assert "sinks are ln 2" in cli("export", tmp_path / name, "-o", tmp_path / f"{name}-export").stdout


def test_sinks_that_moved_are_named(cli, exported, tmp_path):
    (model := opened(exported)).model.layers[1].self_attn.sinks.data[2] += 0.1
    model.save_pretrained(tmp_path)
    assert "a sink has moved" in cli("verify", tmp_path, status=1).stdout
    with pytest.raises(UnsupportedModelError, match="no longer ln 2"):
        ghostprefix.load(tmp_path)


def test_a_qwen3_has_what_flints_loaders_need(tmp_path):
    stock = saved(tmp_path / "a", "qwen3", use_sliding_window=False, tie_word_embeddings=True)
    refits.export_as_it_is(tmp_path / "a", tmp_path / "b", sinks=True)
    names, config = load_file(tmp_path / "b/model.safetensors"), json.loads((tmp_path / "b/config.json").read_text())
    assert {"model.layers.0.self_attn.softmax_offset", "lm_head.weight"} <= names.keys()
    assert (config["no_rope_layer_indices"], config["router_score_function"]) == ([], "sigmoid")
    assert error(opened(tmp_path / "b")(IDS).logits, explicit(stock, 1)(IDS).logits) <= TOLERANCE


def test_an_export_that_an_engine_would_run_wrongly_says_so(tmp_path, caplog):
    saved(tmp_path / "a", "llama", attention_bias=True, head_dim=8)
    refits.export_as_it_is(tmp_path / "a", tmp_path / "b", sinks=True)
    for text in (caplog.text, (tmp_path / "b/README.md").read_text()):
        assert "SGLang drops its biases" in text and "drops its head_dim" in text


def test_the_config_suits_other_engines(tmp_path):
    saved(
        tmp_path / "a",
        "smollm3",
        num_hidden_layers=4,
        no_rope_layers=[1, 1, 1, 0],
        use_sliding_window=False,
        layer_types=["full_attention"] * 4,
    )
    refits.export_as_it_is(tmp_path / "a", tmp_path / "b", sinks=True)
    config = json.loads((tmp_path / "b/config.json").read_text())
    assert config["no_rope_layers"] == [1, 1, 1, 0]  # or llama.cpp would rotate the last layer
    assert config["layer_types"] == ["sliding_attention", "full_attention"] * 2


def test_the_stock_model_shares_its_sources_weights_even_if_loading_copies_them(monkeypatch):
    source = zoo.tiny("llama", tie_word_embeddings=True)
    config, weights = sinks.laid_out(source, None, has_own_window=False)
    cls = transformers.GraniteSWAForCausalLM
    load = cls.from_pretrained
    monkeypatch.setattr(cls, "from_pretrained", lambda *args, **kwargs: copy.deepcopy(load(*args, **kwargs)))
    model = next(layout.candidates(config, weights, source))
    assert {x.data_ptr() for x in source.parameters()} <= {x.data_ptr() for x in model.parameters()}
    assert model.lm_head.weight is model.model.embed_tokens.weight
