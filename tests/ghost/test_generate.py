import copy
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, DynamicLayer, pipeline

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, assert_exact, error, explicit, tokens

PADDED = torch.tensor([[1] * 6, [0, 0, 0, 1, 1, 1]])


def generate(model, ids, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(ids), **options}
    model.generation_config.eos_token_id = None
    return model.generate(ids, pad_token_id=0, return_dict_in_generate=True, output_logits=True, **options)


def logits_of_generating(ids, model, **options):
    return generate(model, ids, **options).logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True},
        {"num_beams": 3},
        {"attention_mask": PADDED},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "attention_mask": PADDED},
    ],
    ids=["greedy", "sampled", "beams", "padded", "uncached", "static", "static-padded"],
)
def test_modes(stock, options):
    def run(model):
        output = generate(model, tokens(2, 6), **options)
        return output.sequences, output.logits

    assert_exact(stock, run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_from_one_token_and_to_the_end_of_the_context(stock, cache):
    for prompt, new in ((1, 3), (60, 4)):
        assert_exact(
            stock, partial(logits_of_generating, tokens(1, prompt), max_new_tokens=new, cache_implementation=cache)
        )


def test_assisted(stock):
    expected = generate(explicit(stock), tokens(1, 6), max_new_tokens=10)
    assistant = zoo.tiny("llama")
    actual = generate(ghostprefix.wrap(stock), tokens(1, 6), max_new_tokens=10, assistant_model=assistant)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(actual.logits, expected.logits) <= TOLERANCE


def test_assisted_by_its_own_first_layers(llama):
    assert_exact(llama, lambda model: generate(model, tokens(1, 6), assistant_early_exit=2).logits)


def test_second_turn_from_a_returned_cache(stock):
    def run(model):
        first = generate(model, tokens(1, 5))
        name = "cache" if "cache" in first else "past_key_values"
        assert first[name].get_seq_length() == 10
        ids = torch.cat([first.sequences, tokens(1, 4, seed=1)], 1)
        second = generate(model, ids, **{name: first[name]})
        assert error(second.logits, generate(model, ids).logits) <= TOLERANCE
        return second.logits

    assert_exact(stock, run)


def test_pipeline(folder):
    tokenizer, stock = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)

    def text_from(model):
        generator = pipeline("text-generation", model=model, tokenizer=tokenizer)
        return generator(["The name", "A block is"], max_new_tokens=12, do_sample=False)

    expected = text_from(explicit(stock))
    assert text_from(stock) != expected
    assert text_from(ghostprefix.wrap(stock)) == expected


@torch.no_grad()
def test_a_cache_is_contiguous_for_whoever_reads_edits_or_copies_it(llama):
    ids, cache = tokens(2, 9), DynamicCache(config=llama.config)
    expected, model = explicit(llama)(ids).logits[:, -1], ghostprefix.wrap(llama)
    for part in ids[:, :7].split([5, 1, 1], 1):
        model(part, None, None, cache)
    assert all(type(layer) is DynamicLayer for layer in copy.deepcopy(cache).layers)
    model(ids[:, 7:8], None, None, cache)
    assert cache.layers[0].keys.is_contiguous() and cache.layers[1].values.is_contiguous()
    cache.layers[0].keys = cache.layers[0].keys.mT.contiguous().mT
    assert error(model(ids[:, 8:], None, None, cache).logits[:, -1], expected) <= TOLERANCE
