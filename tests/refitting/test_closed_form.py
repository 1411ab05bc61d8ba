"""The refit against what it stands for: the stock model with the sink's token in front."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import ghostprefix
from ghostprefix.errors import UnsupportedModelError
from ghostprefix.ghost import Refit
from ghostprefix.refitting.anatomy import find_attentions
from ghostprefix.refitting.closed_form import closed_form
from ghostprefix.saving.folding import fold
from ghostprefix.saving.installing import give_refit, trying
from tests import refits, zoo
from tests.oracle import TOLERANCE, error, tokens

FAMILIES = """apertus apertus1p5_text arcee biogpt bitnet codegen cohere cohere2 cohere_compass_text cwm diffllama
ernie4_5 exaone gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neox gptj granite helium hunyuan_v1_dense internlm3
iquestcoder jais2 llama ministral ministral3 mistral mixtral modernbert-decoder nanochat nemotron olmo olmo2 opt
persimmon phi phi3 qwen2 qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2 vaultgemma xglm""".split()
USUAL = [
    kind for kind in "bitnet gemma gpt2 gpt_neox llama mixtral opt phi3 qwen3".split() if kind in zoo.EXACT_DECODERS
]
IDS, SINK = tokens(2, 3), 5
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def refit_of(model, reach=1):
    return Refit(closed_form(model, [replace(each, span=reach) for each in find_attentions(model, 64)], SINK))


@pytest.mark.parametrize("model_type", zoo.first(USUAL, [kind for kind in FAMILIES if kind in zoo.EXACT_DECODERS]))
def test_where_no_key_turns_it_is_the_stock_model_behind_the_token(model_type):
    """At one position a key's bias is the sink's key exactly. A learned position is the next one's."""
    stock = zoo.tiny(model_type)
    model = ghostprefix.wrap(copy.deepcopy(stock))
    alone = model(IDS).logits
    give_refit(model, refit := refit_of(model, reach=0))

    def logits(model, ids, first=0):
        positions = torch.arange(ids.shape[1]).expand_as(ids) * ("skips_first_position" in refit.changes)
        return model(ids, attention_mask=torch.ones_like(ids), position_ids=positions).logits[:, first:]

    expected = logits(stock, F.pad(IDS, (1, 0), value=SINK), first=1)
    assert error(logits(model, IDS), expected) <= TOLERANCE < error(alone, expected) / 100


TRANSPOSED_EXPERTS = [kind for kind in zoo.EXACT_DECODERS if kind == "aria_text"]


@pytest.mark.parametrize("model_type", zoo.first(TRANSPOSED_EXPERTS, zoo.EXACT_DECODERS))
def test_every_type_is_turned_down_or_takes_a_refit_that_hooks_weights_and_a_reload_agree_on(model_type, tmp_path):
    model = ghostprefix.wrap(zoo.tiny(model_type).float())
    try:
        refit = refits.some_refit(model)
    except UnsupportedModelError:
        assert model_type not in FAMILIES
        return
    with trying(model, refit):
        expected = model(IDS).logits
    give_refit(model, refit)
    model.save_pretrained(tmp_path)
    assert error([fold(model)(IDS).logits, ghostprefix.load(tmp_path)(IDS).logits], [expected] * 2) <= 10 * TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "spread"),
    [
        ("llama", lambda by_pair: by_pair.repeat(2 * 2)),
        ("helium", lambda by_pair: by_pair.repeat_interleave(2).repeat(2)),
        ("stablelm", lambda by_pair: F.pad(by_pair.repeat(2), (0, 12)).repeat(2)),
    ],
)
def test_each_channels_frequency_is_found_in_halved_interleaved_and_partial_rotations(model_type, spread):
    model = zoo.tiny(model_type, max_position_embeddings=4096)
    found, expected = find_attentions(model, 4096)[1].turning[1].flatten(), spread(model.model.rotary_emb.inv_freq)
    torch.testing.assert_close(found, expected.float(), rtol=1e-3, atol=1e-6)


def test_a_keys_bias_keeps_the_slow_channels_and_depends_on_relative_positions_alone(llama):
    whole, slow = (refit_of(llama, reach).changes["0.self_attn.k_proj.bias"] for reach in (0, 32))
    assert (slow / whole)[0] < 1e-3 and (slow / whole)[7] > 0.999
    give_refit(ghostprefix.wrap(llama), refit_of(llama, 32))
    assert error(llama(IDS, position_ids=torch.arange(40, 43)[None]).logits, llama(IDS).logits) <= TOLERANCE
