"""The neurons that make a sink are found by their massive activations, and not by where the token stands."""

import pytest
import torch
from transformers import AutoTokenizer

import ghostprefix
from ghostprefix.ghost import Refit
from ghostprefix.refitting import choosing
from ghostprefix.refitting.neurons import sink_neurons
from ghostprefix.running import largest_activations
from ghostprefix.saving.folding import fold
from ghostprefix.saving.installing import give_refit
from tests import zoo
from tests.oracle import TOLERANCE, error, tokens


@pytest.fixture(autouse=True)
def _no_gradients(monkeypatch):
    monkeypatch.setattr(choosing, "fit", lambda model, attentions, start, *_: start)
    with torch.no_grad():
        yield


def marked(model, tokens_by_channel):
    """Give each of these tokens a channel of its own, up to the first layer's MLP."""
    table, count = model.model.embed_tokens.weight, len(tokens_by_channel)
    table[:, :count] = 0
    for parameter in model.model.layers[0].self_attn.o_proj.parameters():
        parameter[:count] = 0
    for channel, ids in enumerate(tokens_by_channel):
        table[ids, channel] = 1
    return model


def plant(gate, up, down, neuron, gain):
    """Make a neuron fire on the channel of its own number."""
    gate[neuron], up[neuron], down[:, neuron] = 0, 0, 0
    gate[neuron, neuron], up[neuron, neuron], down[9, neuron] = 2, 2, gain


def dense(model, *gains):
    mlp = model.model.layers[0].mlp
    for neuron, gain in enumerate(gains):
        plant(mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight, neuron, gain)
    return model


def peak(model, ids):
    with largest_activations(model) as peaks:
        model(ids)
    return max(peaks)


def test_a_sink_on_the_bos_and_a_second_one_on_a_full_stop_both_go(folder):
    tokenizer = zoo.with_bos(AutoTokenizer.from_pretrained(folder))
    stop = tokenizer.convert_tokens_to_ids(".")
    model = dense(marked(zoo.tiny("llama", vocab_size=320), [1, stop]), 50, 20)
    model.model.layers[0].mlp.down_proj.weight[9, 1] = 0
    model.model.layers[0].mlp.down_proj.weight[10, 1] = 20
    ids = tokenizer("The tide came in. It went out.", return_tensors="pt")["input_ids"]
    before, refit = peak(model, ids), choosing.choose(ghostprefix.wrap(model), tokenizer).refit
    assert {0, 1} <= set(refit.changes["0.mlp.down_proj.silenced"].tolist())
    give_refit(model, refit)
    assert peak(model, ids) < before / 20


def test_more_neurons_go_only_if_that_removes_a_sink_or_does_no_harm():
    ids = tokens(4, 16).clamp(min=3)
    ids[:, 0], ids[:, 7] = 1, 2
    model = dense(marked(zoo.tiny("llama"), [1, 2, []]), 2000, 20, 20)
    trial = choosing._Trial(ghostprefix.wrap(model, n=1e-6), ids)  # so small that only the silencing counts
    sink, needed, idle = (Refit({"0.mlp.down_proj.silenced": torch.tensor([neuron])}) for neuron in range(3))
    assert [trial.favours(each, over=idle) for each in (sink, needed, idle)] == [True, False, True]


def test_a_neuron_that_also_serves_other_tokens_is_spared_and_a_model_without_sinks_has_none():
    ids = tokens(4, 16).clamp(min=3)
    ids[1, 5], ids[2, 7] = 1, 2
    model = dense(marked(zoo.tiny("llama"), [1, [1, 2]]), 50, 0.25)
    found = sink_neurons(model, {"input_ids": ids}, silences=True)
    assert {name: neurons.tolist() for name, (neurons, *_) in found.items()} == {"0.mlp.down_proj.silenced": [0]}
    assert sink_neurons(zoo.tiny("llama"), {"input_ids": ids}, silences=True) == {}


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"][: 1 if zoo.IS_TRANSFORMERS_4 else 2])
def test_a_sink_that_experts_make_goes_and_folds_alike(experts):
    ids = tokens(4, 16).clamp(min=3)
    ids[:, 2] = 1
    model = marked(zoo.tiny("qwen3_moe").float(), [1])
    stack = model.model.layers[0].mlp.experts
    for index in range(4):
        if zoo.IS_TRANSFORMERS_4:
            plant(*(getattr(stack[index], f"{name}_proj").weight for name in ("gate", "up", "down")), 0, 100)
        else:
            plant(*stack.gate_up_proj[index].chunk(2), stack.down_proj[index], 0, 100)
    before, found = peak(model, ids), sink_neurons(model, {"input_ids": ids}, silences=True)
    assert found and all(".experts." in name and neurons.tolist() == [0] for name, (neurons, *_) in found.items())
    give_refit(ghostprefix.wrap(model), Refit({name: neurons for name, (neurons, *_) in found.items()}))
    if not zoo.IS_TRANSFORMERS_4:
        model.set_experts_implementation(experts)
    assert peak(model, ids) < before / 20
    assert error(model(ids).logits, fold(model)(ids).logits) <= TOLERANCE


def test_of_a_layers_silenced_neurons_one_that_does_other_work_is_woken():
    ids = tokens(4, 16).clamp(min=3)
    ids[:, 0], ids[:, 7] = 1, 2
    model = dense(marked(zoo.tiny("llama"), [1, 2, []]), 2000, 20, 20)
    trial = choosing._Trial(ghostprefix.wrap(model, n=1e-6), ids)
    pruned = choosing._sparing_useful_neurons(Refit({"0.mlp.down_proj.silenced": torch.arange(3)}), trial)
    assert pruned.changes["0.mlp.down_proj.silenced"].tolist() == [0, 2]
