"""The fit against what it stands for: the stock model with the sink's token in front."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import ghostprefix
from ghostprefix.errors import UnsupportedModelError
from ghostprefix.ghost import Refit
from ghostprefix.refitting import choosing, decoders, fitting
from ghostprefix.refitting.anatomy import find_attentions
from ghostprefix.refitting.closed_form import closed_form
from ghostprefix.refitting.texts import Texts
from ghostprefix.saving.installing import give_refit
from tests import zoo
from tests.refitting.test_closed_form import FAMILIES, SINK

ROTARY = [kind for kind in ("llama", "gpt_neox", "qwen3") if kind in zoo.EXACT_DECODERS]


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    monkeypatch.setattr(decoders, "_FIRST_STEPS", 30)
    monkeypatch.setattr(fitting, "_FREE_REACH", 1)  # a tiny model's context is short
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def tiny(model_type, **settings):
    return zoo.tiny(model_type, vocab_size=320, **settings).float()


@pytest.mark.parametrize("model_type", zoo.first(ROTARY, [kind for kind in FAMILIES if kind in zoo.EXACT_DECODERS]))
def test_it_brings_an_attention_nearer_to_the_stock_one_behind_the_sink_on_other_text(tokenizer, model_type):
    stock = tiny(model_type)
    model, ids = (
        ghostprefix.wrap(copy.deepcopy(stock)),
        torch.tensor(tokenizer(zoo.TEXT)["input_ids"][:300]).view(-1, 3),
    )
    attentions = find_attentions(model)
    start = Refit(closed_form(model, attentions, SINK))
    fitted = decoders.fit(model, attentions, start, Texts(tokenizer), SINK, lambda: None)
    expected = stock(F.pad(ids, (1, 0), value=SINK), output_hidden_states=True).hidden_states[1][:, 1:]

    def distance(refit):
        give_refit(model, refit)
        return (model(ids, output_hidden_states=True).hidden_states[1] - expected).norm(dim=-1).mean()

    is_exact_already = distance(start) < 1e-4 * expected.norm(dim=-1).mean()  # where no position turns a key
    assert distance(fitted) < 0.95 * distance(start) or (is_exact_already and model_type not in ROTARY)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", zoo.EXACT_DECODERS)
def test_every_type_is_fitted_or_turned_down_as_it_is_by_the_closed_form(tokenizer, model_type):
    model = ghostprefix.wrap(tiny(model_type))
    try:
        find_attentions(model)
    except UnsupportedModelError:
        assert model_type not in FAMILIES
        return
    give_refit(model, choosing.choose(model, tokenizer).refit)
    assert model(torch.tensor([[3, 4, 5]])).logits.isfinite().all()


def test_the_same_model_gets_the_same_refit_whatever_the_seed(tokenizer):
    model, digests = ghostprefix.wrap(tiny("llama", num_hidden_layers=1)), set()
    for seed in range(2):
        torch.manual_seed(seed)
        digests.add(choosing.choose(model, tokenizer).refit.digest)
    assert len(digests) == 1


def test_a_sliding_layer_keeps_the_key_bias_that_its_window_allows():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
    model = zoo.tiny("gemma2", sliding_window=8, max_position_embeddings=4096, **layers)
    attentions = find_attentions(model)
    assert [each.span for each in attentions] == [8, 4096]
    changes = closed_form(model, attentions, SINK)
    sliding, full = (changes[f"{index}.self_attn.k_proj.bias"].view(-1, 8)[:, 3].abs().max() for index in range(2))
    assert full < 1e-6 < 0.1 < sliding  # this channel turns by a radian in 32 tokens
