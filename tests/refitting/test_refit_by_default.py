"""No default gives a stock model the ghost without its refit, or keeps a model that the ghost has broken."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix import UnsupportedModelError
from tests import zoo
from tests.oracle import TOLERANCE, error, tokens

PROMPT = "The name of the class"
SMALL = ("--tokens", 32, "--seq-len", 16, "--json")


def opened(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, **options), AutoTokenizer.from_pretrained(path)


@pytest.fixture(scope="module")
def refitted(sunk, tmp_path_factory):
    model, tokenizer = opened(sunk)
    assert ghostprefix.refit(model, tokenizer)["kept"]
    model.save_pretrained(path := tmp_path_factory.mktemp("refitted"))
    tokenizer.save_pretrained(path)
    return path


def test_export_refits_and_its_ghost_cannot_be_switched_off(cli, sunk, refitted, tmp_path):
    cli("export", sunk, "-o", tmp_path)
    model, tokenizer = opened(tmp_path)
    ids = tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    assert error(model(ids).logits[:, 1:, :-1], ghostprefix.load(refitted)(ids[:, 1:]).logits) <= 10 * TOLERANCE
    assert "written into its weights" in cli("generate", tmp_path, PROMPT, "--no-ghost", status=2).stderr


def test_generate_refits(sunk, refitted):
    texts = [ghostprefix.generate(path, PROMPT, ghost=True, max_new_tokens=8) for path in (sunk, refitted)]
    assert texts[0] == texts[1] != ghostprefix.generate(sunk, PROMPT, ghost=True, refit=False, max_new_tokens=8)


def test_attention_refits_for_the_call_and_needs_a_tokenizer_for_that(sunk, refitted):
    model, tokenizer = opened(sunk)
    before, expected = zoo.fingerprint(model), ghostprefix.attention(refitted, PROMPT)["layers"]
    assert ghostprefix.attention(model, PROMPT, tokenizer=tokenizer)["layers"] == expected
    assert ghostprefix.attention(sunk, PROMPT, refit=False)["layers"] != expected and zoo.fingerprint(model) == before
    with pytest.raises(ValueError, match="needs its `tokenizer`"):
        ghostprefix.attention(model, tokens(1, 5))


def test_outliers_compares_the_published_model_with_its_refit_and_says_which_is_stock(cli, sunk, refitted):
    ours, saved = (json.loads(cli("outliers", x, "--compare", *SMALL).stdout)["models"] for x in (sunk, refitted))
    assert [each["perplexity"] for each in ours] == [each["perplexity"] for each in saved]
    assert [ours[0]["name"], saved[0]["name"]] == [str(sunk), f"{refitted}, ghost off"]


def test_finetune_does_not_call_a_model_with_its_ghost_off_stock(cli, refitted, text_file, tmp_path):
    pytest.importorskip("accelerate")
    table = cli("finetune", refitted, text_file, "-o", tmp_path, "--steps", 1, "--seq-len", 16, "--eval-tokens", 32)
    assert "ghost off, before" in table.stdout and "\nstock" not in table.stdout


def test_where_no_refit_is_possible_a_costly_ghost_is_refused(cli, sunk, text_file, tmp_path, monkeypatch):
    def impossible(*_):
        raise UnsupportedModelError("of its layout")

    monkeypatch.setattr("ghostprefix.refitting.choosing.choose", impossible)
    model, tokenizer = opened(sunk)
    with pytest.raises(UnsupportedModelError, match=r"gets no refit, because of its layout\. Use `wrap`"):
        ghostprefix.refit(model, tokenizer, [zoo.TEXT], seq_len=16)
    assert not ghostprefix.is_wrapped(model)
    commands = [("generate", sunk, PROMPT, "--ghost"), ("export", sunk, "-o", tmp_path / "out")]
    for command in (*commands, ("finetune", sunk, text_file, "-o", tmp_path / "out", "--seq-len", 16, "--steps", 1)):
        assert "Use --no-refit" in cli(*command, status=2).stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("ghost", [None, {"n": 2, "learn_n": True}])
@pytest.mark.parametrize("calls", [3, 22])
def test_an_interrupted_refit_leaves_the_model_as_it_came(sunk, ghost, calls):
    model, tokenizer = opened(sunk)
    model = ghostprefix.wrap(model, **ghost) if ghost else model
    expected, weights, left = model(tokens(1, 9)).logits, [*model.parameters()], iter(range(calls))

    def interrupt(*_):
        if next(left, None) is None:
            raise KeyboardInterrupt

    with model.get_input_embeddings().register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        ghostprefix.refit(model, tokenizer, [zoo.TEXT[:1000]], seq_len=64)
    assert model(tokens(1, 9)).logits.equal(expected) and torch.is_grad_enabled()
    assert all(now is then for now, then in zip(model.parameters(), weights, strict=True))


def test_a_model_that_overflows_in_float16_is_told_so(sunk):
    model, tokenizer = opened(sunk, dtype=torch.float16)
    model.model.layers[0].mlp.down_proj.weight.data[3] = 6e4
    with pytest.raises(ValueError, match=r"overflows in float16\. Refit it in float32 or bfloat16"):
        ghostprefix.refit(model, tokenizer, [zoo.TEXT[:900]], seq_len=16)


@pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="towers are tested from transformers 5 on")
def test_gemma_3_with_its_vision_tower_is_refitted_and_saved(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ghostprefix.refitting.refit._helps", lambda *_: True)
    model = zoo.tiny("gemma3").float()
    model.resize_token_embeddings(320, mean_resizing=False)
    assert ghostprefix.refit(model, AutoTokenizer.from_pretrained(folder), ["One.", "And two."] * 9)["kept"]
    model.save_pretrained(tmp_path)
    assert error(ghostprefix.load(tmp_path)(tokens(1, 9)).logits, model(tokens(1, 9)).logits) <= TOLERANCE
