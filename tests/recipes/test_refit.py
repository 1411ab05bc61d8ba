import copy
import weakref

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.data.corpus import Corpus
from ghostprefix.ghost import Refit
from ghostprefix.models.evaluation import largest_activations
from ghostprefix.refitting import choosing
from ghostprefix.wrapping.state import active_ghost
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
    scored = Corpus.read([zoo.TEXT], tokenizer, 16, max_tokens=704).part(12, None)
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
    cost, largest = caplog.records[-1].getMessage().splitlines()
    assert f"{result['perplexity'] / result['perplexity_stock'] - 1:+.1%}" in cost
    assert f"to {result['largest_activation']:.2f}" in largest
    assert ghostprefix.verify(model).passed


@pytest.mark.parametrize("n", [0.5, 3, [0, 1]])
def test_any_n_and_no_bias_in_a_layer_that_stays_stock(sunk, n):
    model, tokenizer = opened(sunk)
    assert ghostprefix.refit(model, tokenizer, [zoo.TEXT], n=n, seq_len=16)["kept"] and ghostprefix.verify(model).passed
    assert ("0.self_attn.k_proj.bias" in active_ghost(model).refit.changes) != isinstance(n, list)


def test_a_model_that_it_does_not_help_is_only_wrapped_and_told_why(sunk, caplog):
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
    assert_is_left(model, "would take its perplexity")
    assert error(model(tokens(1, 9)).logits, expected) < 100 * TOLERANCE


def with_bos(tokenizer):
    """As Llama 3's: byte-level, with a post-processor that adds the BOS."""
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.mark.parametrize("kind", ["Llama 2", "Llama 3"])
def test_a_bos_is_tried_as_the_token_and_starts_every_row_that_is_chosen_on(tmp_path, monkeypatch, kind):
    tokenizer = zoo.sentencepiece_tokenizer(tmp_path) if kind == "Llama 2" else with_bos(zoo.byte_level_tokenizer())
    model, tried, judged = zoo.tiny("llama", vocab_size=len(tokenizer)), [], choosing._Search.judged

    def watched(search, trial):
        tried.append(trial.token)
        firsts = search.batches[0][:, 0]
        assert (firsts == tokenizer.bos_token_id).sum() == len(firsts) - 1  # one has an EOS
        return judged(search, trial)

    monkeypatch.setattr(choosing._Search, "judged", watched)
    assert ghostprefix.refit(model, tokenizer)["perplexity"] > 0
    assert tried[0] == tokenizer.bos_token_id and len(tried) > 1


def test_neurons_that_the_model_needs_are_spared(sunk, monkeypatch):
    needed = {"0.mlp.down_proj.silenced": torch.arange(24)}
    monkeypatch.setattr(
        choosing.SinkNeurons, "with_first_tokens_calmed", lambda _, refit: Refit(refit.changes | needed)
    )
    result = ghostprefix.refit(*opened(sunk))
    assert result["kept"] and result["silenced_neurons"] == 0


@pytest.mark.parametrize("text", ["Hi there.", "A sentence or two. " * 3])
def test_very_little_data_is_enough(sunk, text):
    assert ghostprefix.refit(*opened(sunk), [text])["perplexity"] > 0


def test_what_does_not_continue_text_is_refused_and_left_stock(folder):
    for model in (own.net(), zoo.tiny("llama").model):
        with pytest.raises(ghostprefix.UnsupportedModelError, match="continues text"):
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
