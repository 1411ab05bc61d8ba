import copy
import functools

import pytest
import torch
import transformers
from transformers import T5Config, T5Model
from transformers.models.llama.modeling_llama import LlamaAttention

import ghostprefix
from ghostprefix import UnsupportedModelError
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: zoo.tiny("mpnet"), "relative position bias"),
        (lambda: zoo.tiny("beit", use_relative_position_bias=True), "relative position bias"),
        (lambda: zoo.tiny("bert", is_decoder=True, add_cross_attention=True), "cross-attention"),
        (lambda: zoo.tiny("marian"), "cross-attention"),
        (lambda: T5Model(T5Config(d_model=8, d_ff=8, num_layers=1, num_heads=1, vocab_size=9)), "encoder-decoder"),
        (lambda: zoo.tiny("gpt2", add_cross_attention=True), "cross-attention"),
        (lambda: zoo.tiny("falcon", alibi=True), "ALiBi"),
        (lambda: zoo.tiny("gpt_oss"), "sinks"),
        (lambda: zoo.tiny("mamba"), "no layers with softmax attention"),
    ],
)
def test_refused_with_a_reason_and_untouched_even_when_overridden(build, reason):
    model = build()
    before = zoo.fingerprint(model)
    with pytest.raises(UnsupportedModelError, match=reason):
        ghostprefix.wrap(model, allow_untested=True)
    assert zoo.fingerprint(model) == before


def test_a_plain_module_is_refused():
    with pytest.raises(UnsupportedModelError, match="has no attention"):
        ghostprefix.wrap(torch.nn.Linear(2, 2))


class CustomAttention(LlamaAttention):
    ignores_cache = False

    @functools.wraps(LlamaAttention.forward, assigned=())
    def forward(self, *args, **kwargs):
        ignored = ("cache", "past_key_values") if self.ignores_cache else ()
        return super().forward(*args, **{name: x for name, x in kwargs.items() if name not in ignored})


@pytest.mark.parametrize("novelty", ["type", "code"])
def test_the_untested_need_verify_and_an_override(llama, novelty):
    expected = explicit(llama)(tokens(1, 7)).logits
    if novelty == "type":
        llama.config.model_type = "alpaca"
    else:
        llama.model.layers[1].self_attn.__class__ = CustomAttention
    with pytest.raises(UnsupportedModelError, match=r"ghostprefix verify.*allow_untested"):
        ghostprefix.wrap(llama)
    ghostprefix.wrap(llama, allow_untested=True)
    assert error(llama(tokens(1, 7), use_cache=False).logits, expected) <= TOLERANCE


def test_attention_that_bypasses_the_cache_is_caught_on_every_call(llama):
    attention = llama.model.layers[1].self_attn
    attention.__class__, attention.ignores_cache = CustomAttention, True
    with pytest.raises(UnsupportedModelError, match="did not pass its keys and values"):
        ghostprefix.wrap(llama, allow_untested=True)(tokens(1, 7))


@pytest.mark.parametrize("part", ["layer", "attention"])
def test_a_part_replaced_after_wrapping_is_caught_and_wrap_mends_it(llama, part):
    expected, spare = explicit(llama)(tokens(1, 7)).logits, copy.deepcopy(llama.model.layers[2])
    layers = ghostprefix.wrap(llama).model.layers
    if part == "layer":
        layers[2] = spare
    else:
        layers[2].self_attn = spare.self_attn
    with pytest.raises(UnsupportedModelError, match="layer 2"):
        llama(tokens(1, 7))
    assert error(ghostprefix.wrap(llama)(tokens(1, 7)).logits, expected) <= TOLERANCE


def test_a_bias_after_latent_attentions_cache_is_refused():
    model = ghostprefix.wrap(zoo.tiny("deepseek_v3"))
    expansion = model.model.layers[0].self_attn.kv_b_proj
    expansion.bias = torch.nn.Parameter(expansion.weight[:, 0].clone())
    with pytest.raises(UnsupportedModelError, match="kv_b_proj"):
        model(tokens(1, 7))


@pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="configured differently in transformers 4")
def test_paged_generation_is_refused(llama):
    small = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    with pytest.raises(UnsupportedModelError, match="paged cache, with no place for the ghost"):
        ghostprefix.wrap(llama.float()).generate_batch([[3, 4, 5]], continuous_batching_config=small, max_new_tokens=2)
