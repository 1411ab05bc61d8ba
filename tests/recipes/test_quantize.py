import copy
import json
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.models.engine import Engine
from ghostprefix.models.structure import Structure, untie
from ghostprefix.recipes.quantize import api, rotation, smoothing
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
needs_export = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="quantize needs transformers 5")
SMALL = {"tokens": 1024, "eval_tokens": 128, "seq_len": 32}
BATCHES = [{"input_ids": tokens(4, 16)}]


def saved(path, model_type="llama", n=2, **settings):
    tokenizer = zoo.byte_level_tokenizer()
    model = zoo.tiny(model_type, vocab_size=len(tokenizer), num_hidden_layers=1, **settings).float()
    (ghostprefix.wrap(model, n=n) if n else model).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    root = tmp_path_factory.mktemp("int8")
    source = saved(root / "source", attention_bias=True, tie_word_embeddings=True)
    return source, root / "out", ghostprefix.quantize(source, root / "out", **SMALL)


def rms(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def assert_near_its_source(source, out, n, **options):
    """Far nearer to the formula than stock softmax is, on a padded batch that goes on from its cache."""
    stock, ids = ghostprefix.unwrap(AutoModelForCausalLM.from_pretrained(source)), tokens(2, 7)
    mask, engine = torch.tensor([[1] * 7, [0] * 2 + [1] * 5]), Engine(out / "model.onnx", **options)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    logits, past = [], None
    for start, end in ((0, 3), (3, 4), (4, 7)):
        new, past = engine.step(ids[:, start:end], mask[:, :end], past)
        logits.append(new)
    right, wrong = (explicit(stock, each)(ids, **inputs).logits[mask.bool()] for each in (n, 0 if n else 1))
    assert rms(torch.cat(logits, 1)[mask.bool()], right) < rms(wrong, right) / 3
    assert all(states.shape[2] == 7 for states in past.values())


def rounded(out):
    """How many nodes of each kind have all their inputs in 8 bits, and how many their output."""
    graph = onnx.load(out / "model.onnx").graph
    from_bytes = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    to_bytes = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    nodes = [node for node in graph.node if node.op_type in ("MatMul", "Gemm", "Add") and set(node.input) <= from_bytes]
    return Counter(node.op_type for node in nodes), Counter(n.op_type for n in nodes if n.output[0] in to_bytes)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {}),
        ("gemma", {}),
        ("phi3", {}),
        ("gpt2", {}),
        ("gpt_neox", {}),
    ],
)
@torch.no_grad()
def test_rotating_and_smoothing_change_the_weights_and_not_the_function(model_type, settings):
    stock = zoo.tiny(model_type, **settings)
    expected, model = explicit(stock)(tokens(2, 9, seed=1)).logits, ghostprefix.wrap(copy.deepcopy(stock))
    untie(model)
    structure = Structure.of(model)
    assert bool(rotation.why_not(model, structure)) == model_type.startswith("gpt")
    if not model_type.startswith("gpt"):
        rotation.rotate(model, structure, BATCHES)
    smoothing.smooth(model, structure, BATCHES)
    assert error(model(tokens(2, 9, seed=1)).logits, expected) <= TOLERANCE
    assert error(list(model.parameters())[:6], list(stock.parameters())[:6]) > 0.1


@torch.no_grad()
def test_rotation_spreads_a_large_channel_and_puts_a_constant_one_in_the_zero_point(llama):
    llama.model.embed_tokens.weight[:, 5] += 100
    rotation.rotate(llama, Structure.of(llama), BATCHES)
    table = llama.model.embed_tokens.weight
    assert table.min() > 0 and table.max() < 20  # around 100 / √64, where a plain spread would have both signs


@needs_export
def test_the_graph_has_the_ghost_a_cache_and_everything_in_8_bits(quantized):
    source, out, result = quantized
    assert_near_its_source(source, out, 2)
    assert rounded(out) == ({"MatMul": 8, "Add": 2}, {"MatMul": 7, "Add": 2})  # the logits stay float
    assert result["rotated"] and result == json.loads((out / "ghostprefix_int8.json").read_text())
    assert result["int8"]["megabytes"] < result["float"]["megabytes"] / 2
    assert [file.name for file in out.parent.iterdir() if "draft" in file.name] == []
    assert b".py" not in (out / "model.onnx").read_bytes()


@needs_export
def test_the_float_figure_is_the_sources_own(quantized):
    source, _, result = quantized
    assert result["float"]["perplexity"] == pytest.approx(
        ghostprefix.outliers(source, tokens=128, seq_len=32)["perplexity"], 1e-4
    )


@needs_export
def test_generate_runs_it_and_other_commands_say_what_it_is(cli, quantized, tmp_path):
    _, out, _ = quantized
    tokenizer, engine = AutoTokenizer.from_pretrained(out), Engine(out / "model.onnx")
    ids = torch.tensor([tokenizer("The name")["input_ids"]])
    for _ in range(3):
        ids = torch.cat([ids, engine.step(ids)[0][:, -1:].argmax(-1)], 1)
    assert ghostprefix.generate(out, "The name", max_new_tokens=3) == tokenizer.decode(
        ids[0, -3:], skip_special_tokens=True
    )
    assert (
        len({ghostprefix.generate(out, "Hi", chat=True, temperature=2, max_new_tokens=8, seed=s) for s in (0, 0, 1)})
        == 2
    )
    assert "are fixed" in cli("generate", out, "Hi", "--no-ghost", status=2).stderr
    assert "is an int8 model" in cli("verify", out, status=2).stderr
    newer = shutil.copytree(out, tmp_path / "newer")
    (newer / "ghostprefix_int8.json").write_text('{"format": 99, "symmetric": false}')
    assert "Upgrade" in cli("generate", newer, "Hi", status=2).stderr


@needs_export
@pytest.mark.slow
def test_a_stock_model_that_cannot_be_rotated_with_symmetric_linear_inputs(cli, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr("ghostprefix.recipes.quantize.report.QUALITY_LIMIT", -1)
    source, out = saved(tmp_path / "source", "gpt2", n=0), tmp_path / "out"
    sizes = ["--tokens", 512, "--eval-tokens", 128, "--seq-len", 32]
    said = cli(
        "quantize", source, "-o", out, "--data", text_file, "--activations", "linear", "--symmetric", *sizes
    ).stderr
    assert "only smoothed" in said and "`ghostprefix handover` first" in said
    assert_near_its_source(source, out, 0, is_signed=True)
    assert rounded(out) == ({"Gemm": 4, "MatMul": 1}, {})
    zero_points = [w for w in onnx.load(out / "model.onnx").graph.initializer if w.name.endswith("zero_point")]
    assert zero_points and not any(onnx.numpy_helper.to_array(point).any() for point in zero_points)


@needs_export
@pytest.mark.slow
def test_a_learned_n_a_window_and_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("ghostprefix.recipes.quantize.graph._PROTOBUF_LIMIT", 0)
    source = saved(tmp_path / "source", "mistral", n=0)
    ghostprefix.load(source, n=2.5, learn_n=True).save_pretrained(source)
    ghostprefix.quantize(source, tmp_path / "out", **SMALL)
    assert (tmp_path / "out/model.onnx.data").exists()
    assert_near_its_source(source, tmp_path / "out", 2.5)


@needs_export
@pytest.mark.slow
def test_a_graph_that_lost_the_ghost_is_refused_and_nothing_is_left(tmp_path, monkeypatch):
    from ghostprefix.recipes.quantize import graph

    export = graph.export_float
    monkeypatch.setattr(graph, "export_float", lambda model, path: export(ghostprefix.unwrap(model), path))
    with pytest.raises(ghostprefix.UnsupportedModelError, match="float graph differs"):
        ghostprefix.quantize(saved(tmp_path / "source"), tmp_path / "out", **SMALL)
    assert [file.name for file in tmp_path.iterdir()] == ["source"]


@needs_export
def test_a_rotation_that_changes_the_function_is_undone(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(rotation, "rotate", lambda model, *_: model.get_input_embeddings().weight.neg_())
    monkeypatch.setattr(api._Run, "write", lambda run, folder: run._condition())
    assert ghostprefix.quantize(saved(tmp_path / "source"), tmp_path / "out", **SMALL) is False
    assert "a rotation changes what it computes" in caplog.text


@needs_export
def test_bad_input(cli, folder, text_file, tmp_path):
    assert (
        "same text"
        in cli("quantize", folder, "-o", tmp_path / "a", "--data", text_file, "--eval-data", text_file, status=2).stderr
    )
    assert "not empty" in cli("quantize", folder, "-o", text_file.parent, status=2).stderr
