import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, assert_exact, error, explicit, tokens


@pytest.mark.parametrize("length", [1, 2, 9, 64])
def test_lengths_up_to_the_whole_context(stock, length):
    assert_exact(stock, lambda model: model(tokens(2, length)).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(stock, side):
    mask = torch.arange(9) < torch.tensor([[9], [4], [1]])
    mask = mask.flip(1) if side == "left" else mask
    assert_exact(stock, lambda model: model(tokens(3, 9), attention_mask=mask.long()).logits[mask])


def test_4d_mask(stock):
    sees = torch.rand(2, 1, 8, 8, generator=torch.Generator().manual_seed(0)) < 0.6
    sees = (sees | torch.eye(8, dtype=torch.bool)).tril()
    mask = torch.zeros(sees.shape, dtype=torch.float64).masked_fill(~sees, torch.finfo(torch.float64).min)
    if zoo.IS_TRANSFORMERS_4 and stock.config.model_type == "gpt2":
        pytest.skip("GPT-2 takes no 4D mask in transformers 4")
    assert_exact(stock, lambda model: model(tokens(2, 8), attention_mask=mask).logits)


def test_boolean_4d_mask_with_a_row_that_sees_nothing(llama):
    sees = torch.ones(1, 1, 6, 6, dtype=torch.bool).tril()
    sees[..., 3, :] = False
    additive = torch.zeros(sees.shape, dtype=torch.float64).masked_fill(~sees, -torch.inf)
    expected = explicit(llama)(tokens(1, 6), attention_mask=additive).logits
    assert error(ghostprefix.wrap(llama)(tokens(1, 6), attention_mask=sees).logits, expected) <= TOLERANCE


def packed_positions(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def test_packed_documents_equal_separate_ones(stock):
    if zoo.IS_TRANSFORMERS_4 and stock.config.model_type == "gpt2":
        pytest.skip("GPT-2 does not detect packing in transformers 4")
    lengths, ids = [5, 1, 7], tokens(1, 13)

    def packed(model):
        return model(ids, position_ids=packed_positions(lengths), use_cache=False).logits

    assert_exact(stock, packed)
    separate = torch.cat([explicit(stock)(document).logits for document in ids.split(lengths, 1)], 1)
    assert error(packed(ghostprefix.wrap(stock)), separate) <= TOLERANCE


def test_inputs_embeds(stock):
    assert_exact(stock, lambda model: model(inputs_embeds=model.get_input_embeddings()(tokens(2, 7))).logits)


def test_backbone_called_directly(stock):
    assert_exact(stock, lambda model: model.base_model(tokens(2, 7)).last_hidden_state)


@pytest.mark.parametrize("head", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_classification_heads(stock, head):
    config = stock.config
    biases = {name: getattr(config, name) for name in ("attention_bias", "mlp_bias") if hasattr(config, name)}
    classifier = zoo.tiny(config.model_type, backend=config._attn_implementation, head=head, **biases)
    classifier.config.pad_token_id = 0
    ids = tokens(2, 7)
    ids[1, 4:] = 0
    assert_exact(classifier, lambda model: model(ids, attention_mask=(ids != 0).long()).logits[:, :4])


@pytest.mark.parametrize("length", [1, 6])
@pytest.mark.parametrize("return_dict", [True, False])
def test_recorded_outputs_have_stock_shapes(stock, length, return_dict):
    eager = stock.config._attn_implementation == "eager"
    wanted = {"output_hidden_states": True, "output_attentions": eager, "use_cache": False}

    def run(model):
        output = model(tokens(2, length), return_dict=return_dict, **wanted)
        assert isinstance(output, tuple) != return_dict
        return output[:]

    assert len(run(stock)) >= 2 + eager
    assert_exact(stock, run)


def test_every_attention_gets_an_exactly_zero_first_row(stock):
    ghostprefix.wrap(stock)
    seen = []
    for attention in (module for module in stock.modules() if type(module).__name__.endswith("Attention")):
        next(attention.children()).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    stock(tokens(2, 5))
    assert [(x.shape[1], x[:, 0].count_nonzero().item()) for x in seen] == [(6, 0)] * 4


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_padding_and_packing(stock, seed):
    rng = random.Random(seed)
    batch, length, n = rng.randint(1, 4), rng.randint(2, 64), rng.randint(1, 3)
    real = torch.ones(batch, length, dtype=torch.bool)
    if seed % 2:
        cuts = [sorted(rng.sample(range(1, length), rng.randint(0, min(4, length - 1)))) for _ in range(batch)]
        lengths = [torch.tensor([0, *row, length]).diff().tolist() for row in cuts]
        inputs = {"position_ids": torch.cat([packed_positions(row) for row in lengths])}
    else:
        for row in real:
            start = rng.randrange(length)
            row[:start] = row[rng.randint(start + 1, length) :] = False
        inputs = {"attention_mask": real.long()}
    ids = tokens(batch, length, seed=seed)
    assert_exact(stock, lambda model: model(ids, use_cache=False, **inputs).logits[real], n=n)
