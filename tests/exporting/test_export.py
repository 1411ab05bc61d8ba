import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.exporting import token
from tests import refits, zoo
from tests.oracle import TOLERANCE, error, explicit, gradients

TEXT = "Names refer to objects."
CHAT = [{"role": "user", "content": TEXT}]


def saved(path, tokenizer, model_type="llama", **settings):
    defaults = {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "tie_word_embeddings": True}
    defaults["num_hidden_layers"] = 2
    zoo.tiny(model_type, **defaults | settings).float().save_pretrained(path)
    if not (path / "tokenizer.model").exists():
        tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module", params=["tokenizer.json", "tokenizer.model with a BOS"])
def source(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("source")
    return saved(path, zoo.byte_level_tokenizer() if "json" in request.param else zoo.sentencepiece_tokenizer(path))


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    before = {file: file.read_bytes() for file in source.iterdir()}
    path = tmp_path_factory.mktemp("export")
    assert refits.export_as_it_is(source, path).passed
    assert {file: file.read_bytes() for file in source.iterdir()} == before
    return path


# Where the kind of tokenizer does not matter.
one_tokenizer = pytest.mark.parametrize("source", ["tokenizer.json"], indirect=True)


def opened(path):
    return AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)


def logits(model, ids):
    return model(torch.tensor([ids])).logits[0]


def prompts(tokenizer):
    return tokenizer(TEXT)["input_ids"], tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]


@pytest.mark.parametrize("n", [1, 3])
def test_a_stock_model_computes_softmax_n(source, exported, tmp_path, n):
    if n > 1:
        refits.export_as_it_is(source, exported := tmp_path, n=n)
    (stock, original), (model, tokenizer) = opened(source), opened(exported)
    for ids, with_ghosts in zip(prompts(original), prompts(tokenizer), strict=True):
        assert with_ghosts == [len(original)] * n + ids
        expected = logits(explicit(stock, n), ids)
        assert (
            error(logits(model, with_ghosts)[n:, :-1], expected)
            <= TOLERANCE
            < 0.01
            < error(logits(stock, ids), expected)
        )


@pytest.mark.parametrize("special", [True, False])
def test_one_ghost_however_the_text_is_tokenized(source, exported, special):
    original, tokenizer = AutoTokenizer.from_pretrained(source), AutoTokenizer.from_pretrained(exported)
    rendered = tokenizer.apply_chat_template(CHAT, tokenize=False)
    encoded = tokenizer([TEXT, rendered], add_special_tokens=special)["input_ids"]
    assert encoded == [[len(original), *ids] for ids in prompts(original)]
    assert tokenizer.decode(encoded[0], skip_special_tokens=True) == TEXT
    assert original.get_vocab().items() < tokenizer.get_vocab().items()


def test_verify_passes_it(cli, exported):
    assert "ghost first: chat" in cli("verify", exported).stdout


def test_a_sentencepiece_chat_that_starts_with_a_word(tmp_path):
    original = zoo.sentencepiece_tokenizer(tmp_path)
    (saved(tmp_path, original) / "chat_template.jinja").write_text("user: {{ messages[0]['content'] }}")
    refits.export_as_it_is(tmp_path, path := tmp_path.with_name(f"{tmp_path.name}-export"))
    assert prompts(opened(path)[1])[1] == [len(original), *prompts(opened(tmp_path)[1])[1]]


def test_the_ghost_is_never_the_likeliest_token_and_is_suppressed(exported):
    model, tokenizer = opened(exported)
    chances = model.lm_head(torch.randn(999, 64, generator=torch.Generator().manual_seed(0))).softmax(-1)
    assert chances[:, -1].max() <= 1 / len(tokenizer)
    assert model.generation_config.suppress_tokens == [len(tokenizer) - 1]


def test_the_card_tells_an_engine_with_the_ghost_from_one_without(exported):
    model, tokenizer = opened(exported)
    ids, card = tokenizer("Once upon a")["input_ids"], (exported / "README.md").read_text()
    right, wrong = (logits(model, tokens)[-1].log_softmax(-1) for tokens in (ids, ids[1:]))
    assert str(ids) in card
    card = " ".join(card.split())
    assert f"| this model | {right.max():.3f} |" in card
    assert f"| ghost missing | {wrong[right.argmax()]:.3f} |" in card


def test_a_padded_vocabulary_does_not_grow(tmp_path):
    refits.export_as_it_is(
        saved(tmp_path / "a", zoo.byte_level_tokenizer(), "qwen3", vocab_size=384, use_sliding_window=False),
        tmp_path / "b",
    )
    assert opened(tmp_path / "b")[0].config.vocab_size == 384


@one_tokenizer
def test_lora_is_merged(source, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        ghostprefix.load(source), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "lora")
    refits.export_as_it_is(tmp_path / "lora", tmp_path / "export")
    merged, tokenizer = opened(tmp_path / "export")
    ids = prompts(tokenizer)[0]
    stock = ghostprefix.unwrap(model)
    expected = logits(explicit(stock), ids[1:])
    assert error(logits(merged, ids)[1:, :-1], expected) <= TOLERANCE < 0.01 < error(logits(stock, ids[1:]), expected)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("stablelm", {}, "it has biases, and norms that take off a mean"),
        ("gpt2", {}, "learned or fixed positions"),
        ("mistral", {}, "sliding window of 4 tokens"),
    ],
)
def test_refusals_name_the_cause_and_leave_nothing(cli, tmp_path, model_type, settings, cause):
    path = saved(tmp_path / "source", zoo.byte_level_tokenizer(), model_type, **settings)
    assert cause in cli("export", "--no-refit", path, "-o", tmp_path / "out", status=2).stderr
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (lambda model: model.model.embed_tokens.weight.data[-1].add_(1), "zero embedding"),
        (lambda model: model.model.norm.weight.data[0].add_(0.01), "as the source: logits"),
        (lambda model: setattr(model.generation_config, "eos_token_id", 7), "as the source: end tokens"),
    ],
)
def test_an_export_that_fails_its_check_does_not_appear(folder, tmp_path, monkeypatch, fault, check):
    convert = token.with_ghost_token

    def faulty(*arguments):
        model, record = convert(*arguments)
        fault(model)
        return model, record

    monkeypatch.setattr(token, "with_ghost_token", faulty)
    with pytest.raises(UnsupportedModelError, match=rf"{check} .* FAIL"):
        refits.export_as_it_is(folder, tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_nothing_is_overwritten(cli, folder):
    assert "is not empty" in cli("export", "--no-refit", folder, "-o", folder, status=2).stderr
    assert "outside the model's own" in cli("export", "--no-refit", folder, "-o", folder / "out", status=2).stderr


@pytest.mark.parametrize("cause", ["row is not zero", "ghost is missing", "ghost is doubled"])
def test_verify_names_what_broke(cli, exported, tmp_path, cause):
    path = shutil.copytree(exported, tmp_path / "copy")
    if "row" in cause:
        weights = load_file(path / "model.safetensors")
        weights["model.embed_tokens.weight"][-1, 0] = 1e-3
        save_file(weights, path / "model.safetensors", {"format": "pt"})
    else:
        spec = json.loads((path / "tokenizer.json").read_text(encoding="utf-8"))
        rule = spec["normalizer"]["normalizers"][-1]
        rule["content"] = rule["content"].replace("<|ghost|>", "" if "missing" in cause else "<|ghost|>" * 2)
        (path / "tokenizer.json").write_text(json.dumps(spec))
    assert cause in cli("verify", path, status=1).stdout


@one_tokenizer
def test_load_and_wrap_add_no_second_ghost_and_refuse_input_without_the_first(exported):
    stock, tokenizer = opened(exported)
    ids = prompts(tokenizer)[0]
    for model in ghostprefix.load(exported), ghostprefix.wrap(ghostprefix.wrap(opened(exported)[0])):
        assert ghostprefix.verify(model, tokenizer=tokenizer).passed
        assert torch.equal(logits(model, ids), logits(stock, ids))
        for wrong, message in ((ids[1:], "too few"), (ids[:1] + ids, "too many")):
            with pytest.raises(UnsupportedModelError, match=message):
                logits(model, wrong)
        with pytest.raises(UnsupportedModelError, match="cannot be disabled"), ghostprefix.disabled(model):
            pass


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_loaded_export_generates_for_a_padded_batch(exported, cache):
    stock, tokenizer = opened(exported)
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(["Hi", TEXT], padding=True, padding_side="left", return_tensors="pt")
    options = {**inputs, "max_new_tokens": 3, "cache_implementation": cache}
    assert torch.equal(ghostprefix.load(exported).generate(**options), stock.generate(**options))


@pytest.mark.slow
def test_a_deep_export_trains_through_ghostprefix_and_not_without(tmp_path):
    refits.export_as_it_is(
        saved(tmp_path / "a", zoo.byte_level_tokenizer(), num_hidden_layers=32, hidden_size=16, head_dim=4),
        tmp_path / "b",
    )
    stock, tokenizer = opened(tmp_path / "b")
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]

    def gradients_of(model, ids, labels):
        model(ids, labels=labels).loss.backward()
        return gradients(model)

    expected = gradients_of(explicit(stock).double(), ids[:, 1:], ids[:, 1:])
    labels = ids.index_fill(1, torch.arange(2), -100)
    assert error(gradients_of(ghostprefix.load(tmp_path / "b").double(), ids, labels), expected) <= TOLERANCE
    assert not all(gradient.isfinite().all() for gradient in gradients_of(stock, ids, labels).values())


def test_outliers_and_generate_treat_an_export_as_the_wrapped_source(cli, source, exported, text_file):
    expected = ghostprefix.outliers(ghostprefix.load(source), opened(source)[1], text_file, tokens=1)["layers"]
    for model in opened(exported)[0], ghostprefix.load(exported):
        assert ghostprefix.outliers(model, opened(exported)[1], text_file, tokens=1)["layers"] == expected
    printed = cli("outliers", exported, "--data", text_file, "--tokens", 1, "--json").stdout
    assert json.loads(printed)["models"][0]["layers"] == expected
    for options in (("--max-new-tokens", 9), ("--max-new-tokens", 9, "--chat")):
        assert (
            cli("generate", exported, TEXT, *options).stdout
            == cli("generate", source, TEXT, "--ghost", "--no-refit", *options).stdout
        )


@pytest.mark.parametrize("options", [(), ("--lora",)])
@one_tokenizer
def test_a_fine_tuned_export_is_still_one(cli, exported, text_file, tmp_path, options):
    pytest.importorskip("peft")
    cli("finetune", exported, text_file, "-o", tmp_path / "a", "--steps", 2, "--seq-len", 32, *options)
    assert "zero embedding" in cli("verify", tmp_path / "a").stdout
    assert cli("export", "--no-refit", tmp_path / "a", "-o", tmp_path / "b").stdout.endswith("PASSED\n")


def test_the_layout_for_llama_cpp(cli, source, tmp_path):
    if (source / "tokenizer.model").exists():
        assert (
            "raw prompts would lose their <s>"
            in cli("export", "--no-refit", source, "-o", tmp_path, "--for-llama-cpp", status=2).stderr
        )
    cli("export", "--no-refit", source, "-o", tmp_path, "--for-llama-cpp", "--bos-in-prompts")
    original, tokenizer = opened(source)[1], opened(tmp_path)[1]
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert (config["bos_token"], config["add_bos_token"]) == ("<|ghost|>", True)
    assert prompts(tokenizer)[1] == [len(original), *prompts(original)[1]]
    assert (
        "softmax_1 alone" in cli("export", source, "-o", tmp_path / "b", "--for-llama-cpp", "--n", 2, status=2).stderr
    )


@pytest.mark.parametrize("token_id", [9999, -1, "7"])
@one_tokenizer
def test_a_token_id_out_of_range_is_named(cli, exported, tmp_path, token_id):
    config = shutil.copytree(exported, tmp_path / "copy") / "config.json"
    fields = json.loads(config.read_text())
    config.write_text(json.dumps(fields | {"ghostprefix": fields["ghostprefix"] | {"token_id": token_id}}))
    assert "token_id" in cli("verify", config.parent, status=2).stderr


ADAPTERS = {
    "a tied head": {"target_modules": ["lm_head", "q_proj"]},
    "tied embeddings": {"target_modules": ["embed_tokens"]},
    "a copy of a tied head": {"modules_to_save": ["lm_head"]},
    "an added token": {"target_modules": ["q_proj"]},
}


@pytest.mark.parametrize("kind", zoo.few(1, ADAPTERS))
def test_an_adapter_is_exported_and_trained_on_as_it_is_loaded(cli, text_file, tmp_path, kind):
    peft = pytest.importorskip("peft")
    model, tokenizer = opened(saved(tmp_path / "base", zoo.byte_level_tokenizer()))
    if kind == "an added token":
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **ADAPTERS[kind])
    model = peft.get_peft_model(ghostprefix.wrap(model), config)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data.mul_(0.5)
    model.save_pretrained(adapter := tmp_path / "adapter")
    tokenizer.save_pretrained(adapter)
    ids, size = tokenizer(TEXT + tokenizer.pad_token)["input_ids"], len(tokenizer)
    expected = logits(model, ids)[:, :size]
    cli("export", "--no-refit", adapter, "-o", tmp_path / "export")
    assert error(logits(opened(tmp_path / "export")[0], [size, *ids])[1:, :size], expected) <= TOLERANCE
    cli("finetune", adapter, text_file, "-o", tmp_path / "tuned", "--steps", 1, "--seq-len", 16, "--lr", 1e-12)
    assert error(logits(ghostprefix.load(tmp_path / "tuned"), ids)[:, :size], expected) <= TOLERANCE


def test_the_end_token_that_an_adapter_learned_stops_it_everywhere(cli, text_file, tmp_path):
    pytest.importorskip("peft")
    base = saved(tmp_path / "base", zoo.byte_level_tokenizer(), eos_token_id=7)
    cli("finetune", base, text_file, "-o", adapter := tmp_path / "adapter", "--lora", "--steps", 1, "--seq-len", 16)
    assert set(opened(adapter)[0].generation_config.eos_token_id) == {2, 7}
    (adapter / "generation_config.json").unlink()  # format 1 has none
    cli("export", "--no-refit", adapter, "-o", tmp_path / "export")
    for model in ghostprefix.load(adapter), opened(tmp_path / "export")[0]:
        assert set(model.generation_config.eos_token_id) == {2, 7}


@pytest.mark.parametrize("settings", [{"temperature": 0.6}, {"pad_token_id": -1}])
def test_generation_settings_that_transformers_would_not_save_are_kept(cli, folder, tmp_path, settings):
    (shutil.copytree(folder, tmp_path / "a") / "generation_config.json").write_text(json.dumps(settings))
    cli("export", "--no-refit", tmp_path / "a", "-o", tmp_path / "b")
    assert settings.items() <= json.loads((tmp_path / "b/generation_config.json").read_text()).items()


@one_tokenizer
def test_noise_on_the_embeddings_of_a_loaded_export_is_refused(exported, tmp_path):
    pytest.importorskip("accelerate")
    ids = opened(exported)[1](TEXT)["input_ids"]
    arguments = TrainingArguments(tmp_path, max_steps=1, neftune_noise_alpha=5, report_to="none", use_cpu=True)
    with pytest.raises(UnsupportedModelError, match="NEFTune"):
        Trainer(ghostprefix.load(exported), arguments, train_dataset=[{"input_ids": ids, "labels": ids}]).train()


def test_an_export_without_its_record_gets_no_second_ghost(cli, exported, tmp_path):
    config = shutil.copytree(exported, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"ghostprefix": None}))
    with pytest.raises(UnsupportedModelError, match="has lost its"):
        ghostprefix.wrap(opened(config.parent)[0])
    (config.parent / "generation_config.json").unlink()
    assert "has lost its" in cli("verify", config.parent, status=2).stderr


def test_an_export_without_its_tokenizer_fails(cli, exported, tmp_path):
    path = shutil.copytree(exported, tmp_path / "copy", ignore=shutil.ignore_patterns("tokenizer*.json", "*.model"))
    assert "there is none to put the ghost first" in cli("verify", path, status=1).stdout
    assert ghostprefix.verify(ghostprefix.load(exported)).passed and not ghostprefix.verify(ghostprefix.load(path))


def test_a_text_pair_is_an_error_and_not_two_ghosts(exported):
    with pytest.raises(BaseException, match="no entry found"):  # a Rust panic, which is no Exception
        opened(exported)[1]("One", "Two")
