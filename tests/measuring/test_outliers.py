"""Each statistic against NumPy, on a model that computes softmax_1 by the formula and so has no ghost row."""

import copy
import json
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.measuring.measure import DetailedGatherer
from ghostprefix.measuring.tokens import Vocabulary
from tests import zoo
from tests.oracle import explicit

PARTS = ("", ".self_attn", ".mlp", ".input_layernorm", ".post_attention_layernorm")


@pytest.fixture(scope="module")
def tokenizer():
    return zoo.byte_level_tokenizer()


@pytest.fixture(scope="module")
def model(tokenizer):
    model = zoo.tiny(
        "llama",
        vocab_size=len(tokenizer),
        max_position_embeddings=99,
        num_hidden_layers=2,
        mlp_bias=True,
        attention_bias=True,
    )
    model.model.embed_tokens.weight.data[::7, 5] = 30  # outliers
    return model.float()


@pytest.fixture(scope="module")
def sequences(tokenizer):
    """Of unequal length, so that batches are padded."""
    return torch.tensor([*tokenizer(zoo.TEXT[:400])["input_ids"], tokenizer.eos_token_id])[None].split(80, 1)


@pytest.fixture(scope="module", params=[0, 2], ids=["stock", "two ghosts"])
def case(request, model, tokenizer, tmp_path_factory):
    (path := tmp_path_factory.mktemp("data") / "a.txt").write_text(zoo.TEXT[:400], encoding="utf-8")
    n = request.param
    subject = ghostprefix.wrap(copy.deepcopy(model), n=n) if n else copy.deepcopy(model)
    before = zoo.fingerprint(subject.train())
    found = ghostprefix.outliers(subject, tokenizer, path, seq_len=80)
    assert zoo.fingerprint(subject) == before
    return found, explicit(model, n) if n else model


def pearson(x):
    return np.mean((x - x.mean()) ** 4) / x.var() ** 2


def recorded(model, sequences, names, pick):
    model, seen = copy.deepcopy(model), {name: [] for name in names}
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, i, o, name=name: seen[name].append(pick(i, o)))
    with torch.no_grad():
        for ids in sequences:
            model(ids)
    return {name: [x[0].double().numpy() for x in xs] for name, xs in seen.items()}


def outputs(model, sequences, names):
    return recorded(model, sequences, names, lambda _, output: output[0] if isinstance(output, tuple) else output)


def perplexity(model, sequences):
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in sequences)
    return np.exp(total / sum(ids.shape[1] - 1 for ids in sequences))


def test_perplexity_norms_and_kurtosis(case, sequences):
    found, reference = case
    tensors = outputs(reference, sequences, ["model.norm", *(f"model.layers.{i}{p}" for i in (0, 1) for p in PARTS)])
    expected = {"perplexity": perplexity(reference, sequences)}
    for suffix, skip in (("", 0), ("_without_first", 1)):
        expected[f"max_inf_norm{suffix}"] = max(np.mean([abs(x[skip:]).max() for x in xs]) for xs in tensors.values())
        expected[f"mean_kurtosis{suffix}"] = np.mean([[pearson(x[skip:]) for x in xs] for xs in tensors.values()])
    expected["block_kurtosis"] = np.mean([[pearson(x) for x in tensors[f"model.layers.{i}"]] for i in (0, 1)])
    matrices = [p.detach().double().numpy() for p in reference.model.layers.parameters() if p.ndim == 2]
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert found["weight_excess_kurtosis"] == pytest.approx(np.mean([pearson(m) - 3 for m in matrices]), abs=1e-5)
    mlp = np.mean([abs(x).max() for x in tensors["model.layers.1.mlp"]])
    assert found["layers"][1]["tensors"]["mlp"]["inf_norm"] == pytest.approx(mlp, rel=1e-5)


def test_who_carries_the_outliers(case, sequences, tokenizer):
    found, reference = case
    counts = Counter()
    for xs in outputs(reference, sequences, ["model.layers.0", "model.layers.1"]).values():
        for ids, x in zip(sequences, xs, strict=True):
            for position in np.nonzero(abs(x - x.mean()) > 6 * x.std())[0]:
                counts[tokenizer.decode(ids[0, position]) if position else None] += 1
    total, first = counts.total(), counts.pop(None, 0)
    delimiters = sum(count for text, count in counts.items() if not any(c.isalnum() or c == "\ufffd" for c in text))
    assert found["outliers"]["count"] == total > 0
    assert found["outliers"]["first_token_share"] == first / total
    assert found["outliers"]["delimiter_share"] == delimiters / total
    assert [token["share"] for token in found["outliers"]["top"]] == [c / total for _, c in counts.most_common(5)]


def test_attention(case, sequences):
    found, reference = case
    names = [f"model.layers.{i}.self_attn" for i in (0, 1)]
    weights = recorded(reference, sequences, names, lambda _, output: output[1])
    for layer, maps in zip(found["layers"], weights.values(), strict=True):
        first = np.mean([w[:, :, 0].mean(1) for w in maps], 0)
        missing = np.mean([1 - w.sum(2).mean(1) for w in maps], 0)
        assert layer["heads"]["first_token_attention"] == pytest.approx(first, abs=1e-6)
        assert layer["heads"]["ghost_attention"] == pytest.approx(missing, abs=1e-6)


def test_sink_rate_looks_at_64_tokens(model):
    weights, gatherer = torch.zeros(1, 2, 200, 200), DetailedGatherer(model, None)
    weights[0, 0, :64, 0], weights[0, 1, 64:, 0] = 0.31, 1
    gatherer.see_heads("attention", 1 - weights.sum(-1), weights)
    assert [figures["sink_rate"] for figures in gatherer.means().values()] == [[1, 0]]


def rounded(x, low, high, top):
    low, high = low.clamp(max=0), high.clamp(min=0)
    step = (high - low) / top
    zero = (-low / step).round()
    return (((x / step).round() + zero).clamp(0, top) - zero) * step


def test_quantized_perplexity(case, sequences):
    found, reference = case
    names = [name for name, _ in reference.named_modules() if name.endswith("_proj")]
    inputs = recorded(reference, sequences, names, lambda args, _: args[0])
    w8a8, w4 = copy.deepcopy(reference), copy.deepcopy(reference)
    for name in names:
        weight, seen = (reference.get_submodule(name).weight.data, torch.tensor(np.concatenate(inputs[name])).float())
        step, groups = weight.abs().amax(1, True) / 127, weight.view(-1, 32)
        w8a8.get_submodule(name).weight.data = (weight / step).round() * step
        w8a8.get_submodule(name).register_forward_pre_hook(lambda _, x, s=seen: rounded(x[0], s.min(), s.max(), 255))
        w4.get_submodule(name).weight.data = rounded(groups, groups.amin(1, True), groups.amax(1, True), 15).view_as(
            weight
        )
    for key, quantized in {"perplexity_w8a8": w8a8, "perplexity_w4": w4}.items():
        expected = perplexity(quantized, sequences)
        # A value on the edge between two levels may round either way.
        assert abs(found[key] - expected) < 0.1 * abs(found["perplexity"] - expected)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "opt", "mixtral", "lfm2", "bloom", "gpt_oss"])
def test_other_families(model_type, tokenizer):
    model = zoo.tiny(model_type, vocab_size=len(tokenizer)).float()
    found = ghostprefix.outliers(model, tokenizer, seq_len=16, tokens=32)
    assert len({found["perplexity"], found["perplexity_w8a8"], found["perplexity_w4"]}) == 3
    assert 0 < found["first_token_attention"] < 1 and found["final_norm"]
    assert all(len(layer["tensors"]) >= 4 for layer in found["layers"])
    json.dumps(found, allow_nan=False)


def test_disabled_measures_the_stock_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = ghostprefix.outliers(AutoModelForCausalLM.from_pretrained(folder), tokenizer, tokens=1)
    with ghostprefix.disabled(ghostprefix.load(folder)) as model:
        assert ghostprefix.outliers(model, tokenizer, tokens=1) == expected


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_token_classes(kind, tokenizer, tmp_path):
    tokenizer = tokenizer if kind == "byte-level" else zoo.sentencepiece_tokenizer(tmp_path)
    vocabulary = Vocabulary(tokenizer)

    def tokens_of(text):
        return tokenizer(f"7{text}", add_special_tokens=False)["input_ids"][len(tokenizer.tokenize("7")) :]

    for text, expected in {".\n  ,\t$": "delimiter", " the": "other", "語": "other", "</s>": "special"}.items():
        assert {vocabulary.kind(token) for token in tokens_of(text)} == {expected}
    assert [vocabulary.text(token) for token in tokens_of(" the\n")] == [" the", "\n"]


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]])
def test_an_adapter_gives_the_same_figures_from_memory_from_its_name_and_from_the_command(
    cli, folder, tmp_path, targets
):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(ghostprefix.load(folder), config).save_pretrained(tmp_path)
    model, tokenizer = ghostprefix.load(tmp_path), AutoTokenizer.from_pretrained(folder)
    before = zoo.fingerprint(model)
    [printed] = json.loads(cli("outliers", tmp_path, "--tokens", 1, "--json").stdout)["models"]
    assert ghostprefix.outliers(tmp_path, tokens=1) == printed
    assert ghostprefix.outliers(model, tokenizer, tokens=1) | {"name": printed["name"]} == printed
    assert zoo.fingerprint(model) == before
    assert ghostprefix.outliers(model.merge_and_unload(), tokenizer, tokens=1) | {"name": printed["name"]} == printed


def test_every_activation_means_outputs_and_residual_sums_too(llama):
    from ghostprefix.ghost import layers_of
    from ghostprefix.measuring import rounding as quantization

    ids, layers, seen = torch.arange(3, 90)[None], layers_of(llama), []
    matrices = quantization.matrices_in(layers)
    with torch.no_grad(), quantization.Calibration(matrices, {0}, layers) as calibration:
        calibration.length = ids.shape[1]
        llama(ids)
    for module in (llama.model.layers[1].mlp.up_proj, llama.model.layers[1]):
        module.register_forward_hook(
            lambda module, args, output: seen.append(output[0] if type(output) is tuple else output)
        )
    llama.model.layers[1].post_attention_layernorm.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    for watched in (layers, ()):
        with torch.no_grad(), quantization.W8A8(matrices, calibration, watched):
            llama(ids)
    assert [len(states.unique()) <= 256 for states in seen] == [True] * 3 + [False] * 3


def test_ranges_from_other_text_come_from_that_text(folder, text_file, tmp_path):
    (dull := tmp_path / "dull.txt").write_text("a" * 200)
    same, other = (
        ghostprefix.outliers(folder, data=text_file, calibration_data=c, tokens=128, seq_len=32)
        for c in (text_file, dull)
    )
    for key in ("perplexity_w8a8", "perplexity_all8"):
        assert same[key] == other[key] == pytest.approx(same[f"{key}_unseen"], 1e-4) != other[f"{key}_unseen"]
