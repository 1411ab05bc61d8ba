"""The refit against what it stands for: the stock model with the sink's token in front."""

import copy

import pytest
import torch
import torch.nn.functional as F

import ghostprefix
from ghostprefix.errors import UnsupportedModelError
from ghostprefix.ghost import Refit
from ghostprefix.refitting.anatomy import find_attentions
from ghostprefix.refitting.closed_form import Sink
from ghostprefix.refitting.neurons import SinkNeurons
from ghostprefix.refitting.reach import choose_reaches
from ghostprefix.wrapping.api import give_refit, trying
from ghostprefix.wrapping.folding import fold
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
    attentions = find_attentions(model, 64)
    return Sink(model, attentions, SINK).refit([reach] * len(attentions))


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


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", zoo.EXACT_DECODERS)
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
    found, expected = find_attentions(model, 4096)[1].frequencies.flatten(), spread(model.model.rotary_emb.inv_freq)
    torch.testing.assert_close(found, expected.float(), rtol=1e-3, atol=1e-6)


def test_a_keys_bias_keeps_the_slow_channels_and_depends_on_relative_positions_alone(llama):
    whole, slow = (refit_of(llama, reach).changes["0.self_attn.k_proj.bias"] for reach in (0, 32))
    assert (slow / whole)[0] < 1e-3 and (slow / whole)[7] > 0.999
    give_refit(ghostprefix.wrap(llama), refit_of(llama, 32))
    assert error(llama(IDS, position_ids=torch.arange(40, 43)[None]).logits, llama(IDS).logits) <= TOLERANCE


def test_an_attention_gets_the_reach_that_brings_it_nearest_to_stock_over_the_whole_context():
    model = ghostprefix.wrap(zoo.tiny("llama", max_position_embeddings=4096))
    sink = Sink(model, find_attentions(model, 4096), SINK)
    reaches = choose_reaches(model, sink, tokens(64).tolist(), 4096)
    errors = []
    ids = F.pad(tokens(1, 64), (1, 0), value=SINK)
    positions = (torch.arange(65) + torch.arange(65) * 8 // 65 * ((4096 - 65) // 7))[None]
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    seen = []
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: seen.append(output[0]))
    with ghostprefix.disabled(model):
        model(**inputs)
    for reach in (options := [1024, 1434, 2048, 2867, 4096]):
        with trying(model, sink.refit([reach] * 4)):
            model(**{name: tensor[:, 1:] for name, tensor in inputs.items()})
        errors.append(F.mse_loss(seen[-1], seen[0][:, 1:]).item())
    assert reaches[0] == options[errors.index(min(errors))] and len(set(errors)) == len(options)


def planted(llama, ids):
    """Neuron 0 fires on token 1, and neuron 1 on that token and on an ordinary one."""
    table, mlp = llama.model.embed_tokens.weight, llama.model.layers[0].mlp
    for parameter in llama.model.layers[0].self_attn.o_proj.parameters():
        parameter[:2] = 0
    table[:, :2], table[1, 0], table[ids[0, 3], 1], table[1, 1] = 0, 300, 300, 300
    for neuron, gain in enumerate((30, 1)):  # each fires on its own channel
        for linear in (mlp.gate_proj, mlp.up_proj):
            linear.weight[neuron], linear.weight[neuron, neuron], linear.bias[neuron] = 0, gain, 0
    return llama


@pytest.mark.parametrize("is_repeated", [False, True])
def test_the_neuron_that_makes_a_sink_is_found_and_one_that_serves_other_tokens_is_spared(llama, is_repeated):
    ids = F.pad(tokens(4, 15).clamp(min=2), (1, 0), value=1)
    ids[1, 1] = 1 if is_repeated else ids[1, 1]  # which makes a sink that is neither first nor special
    neurons = SinkNeurons(planted(llama, ids), ids, ids < 0)
    assert {name: each.tolist() for name, each in neurons.massive.items()} == {"0.mlp.down_proj.silenced": [0]}
    assert SinkNeurons(zoo.tiny("llama"), ids, ids < 0).massive == {}


def test_a_neuron_that_a_special_token_wakes_is_silenced(llama):
    ids = tokens(4, 16).clamp(min=2)
    ids[1, 5] = 1
    neurons = SinkNeurons(ghostprefix.wrap(planted(llama, ids)), ids, ids == 1)
    silenced = neurons.with_special_tokens_calmed(Refit({})).changes["0.mlp.down_proj.silenced"]
    assert 0 in silenced and 1 not in silenced
