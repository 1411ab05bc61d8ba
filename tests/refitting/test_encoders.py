"""An encoder's refit removes planted outliers, is exact softmax_1, and saves, loads and trains like any other."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

import ghostprefix
from ghostprefix.ghost import layers_of
from ghostprefix.refitting import encoders, refit
from ghostprefix.refitting.anatomy import find_attentions, neurons_by_layer
from ghostprefix.refitting.neurons import silencing, sink_neurons, with_earlier_culprits
from ghostprefix.running import capturing, last_states
from ghostprefix.saving.state import active_refit
from ghostprefix.verification.reference.swap import implementation
from tests import zoo
from tests.oracle import error, tokens

pytestmark = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="encoders are tested from transformers 5 on")
IDS = tokens(2, 12)


@pytest.fixture(autouse=True)
def short_fit(monkeypatch):
    monkeypatch.setattr(encoders, "_STEPS", 8)
    monkeypatch.setattr(refit, "_MOST_DIVERGENCE", math.inf)  # a random model does not treat its sinks as such
    monkeypatch.setattr(refit, "_LEAST_COSINE", -1)


@torch.no_grad()
def plant(model, inputs, is_sink, layer=0, neuron=5, size=300):
    """Make one neuron fire on the sinks alone, and write much. Returns the neuron's module."""
    writer = neurons_by_layer(model)[layer][-1].module
    linears = [x for x in layers_of(model)[layer].module.modules() if isinstance(x, torch.nn.Linear)]
    reader = linears[linears.index(writer) - 1]
    with capturing([reader], inputs=True) as seen:
        last_states(model, inputs)
    states = torch.nn.functional.pad(seen[reader][0].flatten(0, 1), (0, 1), value=1).double()
    wanted = torch.where(is_sink.flatten(), 8.0, -8.0).double()
    weights = torch.where(is_sink.flatten(), 3.0, 1.0).double()[:, None]
    direction = torch.linalg.lstsq(states * weights, wanted[:, None] * weights).solution[:, 0]
    reader.weight[neuron], reader.bias[neuron] = direction[:-1], direction[-1]
    writer.weight[:, neuron] = 0
    writer.weight[3, neuron] = size / 8
    return writer


@pytest.fixture(scope="module")
def loud_bert(bert_folder, tmp_path_factory):
    """A BERT with outliers on its full stops."""
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(bert_folder), AutoTokenizer.from_pretrained(bert_folder)
    stop = tokenizer(".", add_special_tokens=False)["input_ids"][-1]
    model.get_input_embeddings().weight.data[stop, 7] = 30
    ids = torch.tensor(tokenizer(zoo.TEXT)["input_ids"][:480]).view(-1, 24)
    ids[:, 5] = stop
    plant(model, {"input_ids": ids}, ids == stop)
    model.save_pretrained(path := tmp_path_factory.mktemp("loud"))
    tokenizer.save_pretrained(path)
    return path


def opened(folder):
    return AutoModelForMaskedLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def refitted(loud_bert):
    model, tokenizer = opened(loud_bert)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(refit, "_MOST_DIVERGENCE", math.inf)
        return model, tokenizer, ghostprefix.refit(model, tokenizer, seq_len=32)


def test_a_refit_that_costs_too_much_is_not_kept(loud_bert, monkeypatch):
    monkeypatch.setattr(refit, "_MOST_DIVERGENCE", 1e-6)
    model, tokenizer = opened(loud_bert)
    assert "with a refit" in ghostprefix.refit(model, tokenizer, seq_len=32)["reason"] and not active_refit(model)


def test_the_outliers_go_and_the_ghost_makes_up_for_them(loud_bert, refitted):
    (stock, _), (model, tokenizer, result) = opened(loud_bert), refitted
    assert result["kept"] and result["largest_activation"] < result["largest_activation_stock"] / 5
    assert active_refit(model).changes["0.output.dense.silenced"].tolist() == [5]
    ids = tokenizer("No. It is. So. We go. On. Up.", return_tensors="pt")["input_ids"]
    is_word = ids[0] != tokenizer(".", add_special_tokens=False)["input_ids"][-1]
    with ghostprefix.disabled(model):
        assert torch.equal(model(ids).logits, stock(ids).logits)
        with silencing(model, active_refit(model).changes):
            control = model(ids).logits
    distances = [(x - stock(ids).logits)[0, is_word].norm() for x in (model(ids).logits, control)]
    assert distances[0] < distances[1]


def test_it_is_softmax_1_and_saves_and_loads(refitted, tmp_path):
    model, tokenizer, _ = refitted
    model.save_pretrained(tmp_path)
    assert ghostprefix.verify(model, tokenizer=tokenizer).passed
    assert torch.equal(AutoModelForMaskedLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("with_lora", [False, True])
def test_it_fine_tunes_as_a_classifier(refitted, with_lora, tmp_path):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

    refitted[0].save_pretrained(tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model = (
        peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["pooler"]))
        if with_lora
        else model
    )
    before, rows = model.eval()(IDS).logits, [{"input_ids": row, "labels": index} for index, row in enumerate(IDS)]
    arguments = TrainingArguments(tmp_path / "run", max_steps=2, learning_rate=0.01, report_to="none", use_cpu=True)
    Trainer(model, arguments, train_dataset=rows).train()
    model.save_pretrained(tmp_path / "tuned")
    loaded = ghostprefix.load(tmp_path / "tuned")
    assert error(loaded(IDS).logits, model.eval()(IDS).logits) < 1e-5 < error(before, model(IDS).logits)
    assert active_refit(loaded).digest == active_refit(refitted[0]).digest


def test_handover_saves_it_and_outliers_compares_it(cli, loud_bert, tmp_path):
    (source := tmp_path / "source").mkdir()
    for file in loud_bert.iterdir():
        (source / file.name).write_bytes(file.read_bytes())
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text("{}")
    weights = load_file(source / "model.safetensors")
    pooler = {"bert.pooler.dense.weight": torch.eye(width := weights["bert.embeddings.LayerNorm.bias"].numel())}
    save_file(
        weights | pooler | {"bert.pooler.dense.bias": torch.ones(width)}, source / "model.safetensors", {"format": "pt"}
    )
    (text := tmp_path / "text.txt").write_text("It is so. We go on. " * 30)
    result = json.loads(cli("handover", source, "-o", tmp_path / "out", "--eval-data", text, "--json").stdout)
    assert load_file(tmp_path / "out/model.safetensors")["bert.pooler.dense.bias"].all()
    assert result["after"]["max_inf_norm"] < result["before"]["max_inf_norm"] / 2
    assert active_refit(ghostprefix.load(tmp_path / "out")) and (tmp_path / "out/1_Pooling/config.json").exists()
    stock, ghost = json.loads(cli("outliers", source, "--compare", "--data", text, "--tokens", 256, "--json").stdout)[
        "models"
    ]
    assert ghost["max_inf_norm"] < stock["max_inf_norm"] / 2
    assert "not trained" in cli("handover", source, "-o", tmp_path / "more", "--steps", 2, status=2).stderr


def test_a_model_with_no_outliers_is_told_so(cli, bert_folder, tmp_path):
    model, tokenizer = opened(bert_folder)
    result = ghostprefix.refit(model.base_model, tokenizer, seq_len=32)
    assert not result["kept"] and "no outliers" in result["reason"] and ghostprefix.is_wrapped(model)
    assert "no outliers" in cli("handover", bert_folder, "-o", tmp_path / "out", status=2).stderr


def loud_vit():
    """Return a ViT with outliers on white patches, and images that each have one."""
    model = zoo.tiny("vit").float().eval()
    size, patch = model.config.image_size, model.config.patch_size
    images = torch.randn(8, 3, size, size, generator=torch.Generator().manual_seed(0)) / 4
    images[..., :patch, :patch] = 3
    is_sink = torch.zeros(8, 1 + (size // patch) ** 2, dtype=torch.bool)
    is_sink[:, 1] = True
    plant(model, {"pixel_values": images}, is_sink, size=3000)
    return model, images


def test_a_vision_model_is_refitted_on_some_images_and_scored_on_others(monkeypatch):
    (model, images), seen, fit = loud_vit(), [], encoders.fit
    monkeypatch.setattr(encoders, "fit", lambda *args: seen.append(args[3]["pixel_values"]) or fit(*args))
    result = ghostprefix.refit(model, inputs=(images,))
    assert result["kept"] and result["largest_activation"] < result["largest_activation_stock"] / 4
    assert torch.equal(seen[0], images[:6]) and result["divergence"] is not None and ghostprefix.verify(model).passed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "pass `inputs="),
        ({"inputs": (torch.zeros(1, 3, 8, 8),)}, "two or more images"),
        ({"inputs": (torch.zeros(2, 3, 8, 8, dtype=torch.uint8),)}, "image processor"),
        ({"max_length": 8}, "for a decoder"),
    ],
)
def test_bad_input_for_a_vision_model(options, cause):
    with pytest.raises(ValueError, match=cause):
        ghostprefix.refit(model := zoo.tiny("vit"), **options)
    assert not ghostprefix.is_wrapped(model)


def test_a_sink_that_many_neurons_echo_is_traced_to_the_one_that_began_it():
    model, is_sink = zoo.tiny("bert", num_hidden_layers=3, intermediate_size=512).float(), torch.zeros(4, 24).bool()
    inputs, is_sink[:, 3] = {"input_ids": tokens(4, 24)}, True
    inputs["input_ids"][:, 3], model.get_input_embeddings().weight.data[0, 7] = 0, 30
    plant(model, inputs, is_sink, size=20)  # too little to count as massive
    echo = model.base_model.encoder.layer[1]
    echo.intermediate.dense.weight.data[:, 3] += 1
    echo.output.dense.weight.data[9] += 0.1
    with torch.no_grad():
        assert "0.output.dense.silenced" not in sink_neurons(model, inputs, silences=True)
        assert 5 in with_earlier_culprits(model, inputs, {})["0.output.dense.silenced"]


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert", "vit", "roberta-prelayernorm"])
def test_the_parts_of_each_attention_are_found(kind):
    model = ghostprefix.wrap(zoo.tiny(kind))
    size = getattr(model.config, "image_size", 0)
    with implementation(model, attn="eager"):
        first, *_ = find_attentions(model, images=torch.zeros(2, 3, size, size).double() if size else None)
    width = model.config.hidden_size
    assert [int(x.sum()) for x in (first.is_query, first.is_key, first.is_value)] == [width] * 3
    assert first.reader.is_linear and first.reader.module not in first.projections
    assert bool(first.turning[1].any()) == (kind == "modernbert")


def test_heads_that_share_a_value_each_get_it_back():
    model = ghostprefix.wrap(zoo.tiny("eurobert"))
    with implementation(model, attn="eager"):
        first, *_ = find_attentions(model)
    with capturing([first.value_maker.module, first.module]) as seen, ghostprefix.disabled(model):
        model(IDS[:1, :1])  # a lone token gets its own value
    bias = first.reader.module.bias
    written = first.written_by(seen[first.value_maker.module][0][0]) + (0 if bias is None else bias)
    assert first.is_value.sum() < model.config.hidden_size and error(written, seen[first.module][0][0, 0]) < 1e-5


@pytest.mark.slow
@pytest.mark.download
def test_a_real_sentence_encoder_keeps_its_embeddings(monkeypatch, hub):
    monkeypatch.undo()
    name = hub("sentence-transformers/all-MiniLM-L6-v2")
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts = ["The keeper trimmed the wick.", "Why is the sky blue?", "Shares fell, after a warning about profits."]
    with torch.no_grad():
        stock = [model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts]
        result = ghostprefix.refit(model, tokenizer)
        now = [model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts]
    assert result["largest_activation"] < result["largest_activation_stock"] / 2
    assert torch.cosine_similarity(torch.cat(now), torch.cat(stock)).min() > 0.98
