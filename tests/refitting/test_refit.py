import copy
import weakref

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import ghostprefix
from ghostprefix.data.corpus import Corpus
from ghostprefix.ghost import Refit
from ghostprefix.refitting import choosing
from ghostprefix.running import largest_activations
from ghostprefix.saving.state import active_ghost
from tests import own, zoo
from tests.oracle import TOLERANCE, error, explicit, tokens


def opened(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, **options), AutoTokenizer.from_pretrained(path)


@torch.no_grad()
def perplexity(model, ids):
    return model(ids, labels=ids).loss.exp().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_wins_back_what_wrapping_costs_and_reports_true_figures(sunk, caplog, dtype):
    model, tokenizer = opened(sunk, dtype=dtype)
    stock, random_state = copy.deepcopy(model.train()).eval(), torch.get_rng_state()
    result = ghostprefix.refit(model, tokenizer, [zoo.TEXT], seq_len=16)
    assert model.training and torch.get_rng_state().equal(random_state)
    scored = Corpus([zoo.TEXT], tokenizer, 16, max_tokens=33 * 16)
    ids, models = next(scored.batches(99))["input_ids"], {"_stock": stock, "_before": explicit(stock), "": model.eval()}
    for kind, each in models.items():
        assert result[f"perplexity{kind}"] == pytest.approx(
            perplexity(each, ids), rel=4 * torch.finfo(dtype).eps + 1e-4
        )
    assert (
        result["kept"]
        and result["perplexity"] - result["perplexity_stock"]
        < (result["perplexity_before"] - result["perplexity_stock"]) / 3
    )
    with torch.no_grad():
        then, now = (each(ids).logits[:, :-1].float().log_softmax(-1) for each in (stock, model))
    assert result["divergence"] == pytest.approx((then.exp() * (then - now)).sum(-1).mean().item(), rel=0.1)
    assert result["same_top_token"] == pytest.approx(
        (then.argmax(-1) == now.argmax(-1)).float().mean().item(), abs=0.03
    )
    cost, divergence, largest = caplog.records[-1].getMessage().splitlines()
    assert f"{result['divergence']:.3f}, and {result['same_top_token']:.0%}" in divergence
    assert f"{result['perplexity'] / result['perplexity_stock'] - 1:+.1%}" in cost
    assert f"to {result['largest_activation']:.2f}" in largest
    assert ghostprefix.verify(model).passed


@pytest.mark.parametrize("n", zoo.few(1, [[0, 1], 0.5, 3], pytest.mark.sweep))
def test_any_n_and_no_bias_in_a_layer_that_stays_stock(sunk, n):
    model, tokenizer = opened(sunk)
    assert ghostprefix.refit(model, tokenizer, [zoo.TEXT], n=n, seq_len=16)["kept"] and ghostprefix.verify(model).passed
    assert ("0.self_attn.k_proj.bias" in active_ghost(model).refit.changes) != isinstance(n, list)


def test_a_model_that_it_does_not_help_is_only_wrapped_and_told_why(sunk, caplog, monkeypatch):
    def assert_is_left(model, reason):
        before = copy.deepcopy(model.state_dict())
        result = ghostprefix.refit(model, tokenizer, [zoo.TEXT], seq_len=16)
        assert not result["kept"] and reason in result["reason"] and reason in caplog.records[-1].getMessage()
        assert ghostprefix.is_wrapped(model) and error(dict(model.state_dict()), dict(before)) == 0

    model, tokenizer = opened(sunk)
    ghostprefix.refit(model, tokenizer, [zoo.TEXT], seq_len=16)
    assert_is_left(model, "refitted already")
    assert_is_left(zoo.tiny("deepseek_v3", vocab_size=320).float(), "one latent vector")
    model = opened(sunk)[0]
    for layer in model.model.layers:  # the ghost now gets nothing, and wrapping costs nothing
        layer.self_attn.k_proj.bias.data[15::16] += 120
    expected = model(tokens(1, 9)).logits
    harmful = Refit({"0.self_attn.o_proj.bias": torch.arange(64.0)})
    monkeypatch.setattr(choosing, "choose", lambda *_: choosing.Choice(harmful, 5, []))
    assert_is_left(model, "with a refit, perplexity is")
    assert error(model(tokens(1, 9)).logits, expected) < 100 * TOLERANCE


@pytest.mark.parametrize("kind", zoo.few(1, ["Llama 2", "Llama 3"]))
def test_the_ghost_takes_a_boss_job_and_every_way_out_reads_it_as_a_plain_word(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("ghostprefix.refitting.refit._helps", lambda *_: True)
    tokenizer = zoo.sentencepiece_tokenizer(tmp_path) if kind == "Llama 2" else zoo.with_bos(zoo.byte_level_tokenizer())
    model = zoo.tiny("llama", vocab_size=len(tokenizer), num_hidden_layers=1, tie_word_embeddings=True).float()
    model.model.embed_tokens.weight.data[1] = 0
    # Random weights have no sink to choose by, so take the first candidate.
    monkeypatch.setattr(choosing, "min", lambda *given, key=None: given[0][0] if key else min(given), raising=False)
    assert ghostprefix.refit(model, tokenizer, [zoo.TEXT[:99]])["token"] == "<s>"
    newline = tokenizer("\n")["input_ids"][-1]
    ids = tokenizer("The name", return_tensors="pt")["input_ids"]
    logits = model(ids).logits
    assert ids[0, 0] == 1 and logits.equal(model(ids.where(ids != 1, newline)).logits)
    assert not logits[..., 1].any()  # the tied head still has the BOS's own row
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    ghostprefix.export(tmp_path, out := tmp_path.with_name(f"{tmp_path.name}-export"), sinks=not zoo.IS_TRANSFORMERS_4)
    exported, its_tokenizer = opened(out)
    found = exported(its_tokenizer("The name", return_tensors="pt")["input_ids"]).logits
    assert error(found[:, -ids.shape[1] :, : len(tokenizer)], logits) <= 10 * TOLERANCE


def test_of_a_chat_only_the_answers_are_scored(sunk):
    model, tokenizer = opened(sunk)
    chat = [{"role": "user", "content": zoo.TEXT[:200]}, {"role": "assistant", "content": "The name"}]
    result = ghostprefix.refit(model, tokenizer, [{"messages": chat}])
    assert result["scored_tokens"] == len(tokenizer("The name</s>")["input_ids"])


@pytest.mark.parametrize("head", zoo.few(1, [AutoModelForSequenceClassification, AutoModel]))
def test_a_classifier_or_an_embedding_model_on_a_decoder_is_refitted(sunk, tmp_path, head):
    model, tokenizer = head.from_pretrained(sunk), AutoTokenizer.from_pretrained(sunk)
    ids = tokenizer(zoo.TEXT[:60], return_tensors="pt")["input_ids"]
    stock, wrapped = model.base_model(ids)[0], explicit(model).base_model(ids)[0]
    result = ghostprefix.refit(model, tokenizer, [zoo.TEXT[:900]], seq_len=16)
    assert result["kept"] and result["perplexity"] is None and result["cosine_before"] < result["cosine"]
    assert (model.base_model(ids)[0] - stock).norm() < (wrapped - stock).norm() / 2
    model.save_pretrained(tmp_path)
    assert error(ghostprefix.load(tmp_path)(ids)[0], model(ids)[0]) <= TOLERANCE


def test_a_text_past_max_length_is_refused_unless_a_window_keeps_it_within(sunk, tmp_path):
    model, tokenizer = opened(sunk)
    assert ghostprefix.refit(model, tokenizer, [zoo.TEXT[:900]], max_length=16)["reach"] == [16, 16]
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    model = ghostprefix.load(tmp_path)
    cache = model(tokens(1, 16)).past_key_values
    for call in (lambda: model(tokens(1, 17)), lambda: model(tokens(1, 1), None, None, cache)):
        with pytest.raises(ghostprefix.UnsupportedModelError, match="longer than the `max_length`"):
            call()
    with ghostprefix.disabled(model):
        model(tokens(1, 17))
    assert ghostprefix.generate(tmp_path, zoo.TEXT[:60], window=16, max_new_tokens=4)
    with pytest.raises(ValueError, match="window of 17 is over the `max_length`"):
        ghostprefix.generate(tmp_path, "The", window=17)


@pytest.mark.parametrize("text", ["Hi there.", "A sentence or two. " * 3])
def test_very_little_data_is_enough(sunk, text):
    assert ghostprefix.refit(*opened(sunk), [text])["perplexity"] > 0


def test_what_is_no_decoder_or_encoder_is_refused_and_left_stock(folder):
    for model in (own.net(), zoo.tiny("llama").lm_head):
        with pytest.raises(ghostprefix.UnsupportedModelError, match="needs a transformers decoder"):
            ghostprefix.refit(model, AutoTokenizer.from_pretrained(folder))
        assert not ghostprefix.is_wrapped(model)


def test_it_copies_no_weights_and_the_model_is_freed_as_before(sunk):
    model, tokenizer = opened(sunk)
    addresses = {name: weight.data_ptr() for name, weight in model.named_parameters()}
    assert ghostprefix.refit(model, tokenizer, [zoo.TEXT], seq_len=16)["kept"]
    assert {name: weight.data_ptr() for name, weight in model.named_parameters()} == addresses
    alive = weakref.ref(model)
    del model
    assert alive() is None


@pytest.mark.slow
@pytest.mark.download
@torch.no_grad()
def test_a_real_chat_model_keeps_its_answers_and_loses_its_massive_activations(hub):
    model, tokenizer = opened(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), dtype=torch.float32)
    turns = [{"role": "user", "content": "Why is the sea salty?"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=32, do_sample=False)

    def run():
        with largest_activations(model) as peaks:
            return model(ids).logits[0, prompt["input_ids"].shape[1] - 1 :].log_softmax(-1), max(peaks)

    stock, massive = run()
    assert ghostprefix.refit(model, tokenizer)["kept"]
    refitted, largest = run()
    assert (stock.exp() * (stock - refitted)).sum(-1).mean() < 0.03 and largest < massive / 5
