import copy
import inspect
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.loading.loader import Loader
from ghostprefix.loading.source import Source
from ghostprefix.options import Quantize
from ghostprefix.quantizing import calibration, decoder, gptq, sink, texts
from ghostprefix.quantizing import calibration as evening
from ghostprefix.quantizing import conditioning as rotation
from ghostprefix.quantizing import conditioning as smoothing
from ghostprefix.quantizing import engine as engine_model
from ghostprefix.quantizing import quantize as support
from ghostprefix.quantizing.engine import Engine, engine_of, feed_for
from ghostprefix.quantizing.simulation import Simulation
from ghostprefix.quantizing.structure import Structure
from ghostprefix.saving.folding import untie
from ghostprefix.verification.reference.swap import explicit_softmax
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
needs_export = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="quantize needs transformers 5")
SMALL = {"tokens": 1024, "eval_tokens": 128, "seq_len": 32}
BATCHES = [{"input_ids": tokens(4, 16)}]


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr(calibration, "STEPS", 4)


def saved(path, model_type="llama", n=2, **settings):
    tokenizer = zoo.byte_level_tokenizer()
    model = zoo.tiny(model_type, **{"vocab_size": len(tokenizer), "num_hidden_layers": 1} | settings).float()
    (ghostprefix.wrap(model, n=n) if n else model).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    root = tmp_path_factory.mktemp("int8")
    source = saved(root / "source", attention_bias=True, tie_word_embeddings=True)
    return source, root / "out", ghostprefix.quantize(source, root / "out", **SMALL)


@pytest.fixture(scope="module")
def handed_over(tmp_path_factory):
    root = tmp_path_factory.mktemp("int8")
    source = saved(root / "source", n=0, attention_bias=True, num_hidden_layers=2)
    return source, root / "out", ghostprefix.quantize(source, root / "out", **SMALL)


def rms(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def assert_near_its_source(source, out, n):
    """Far nearer to the formula than stock softmax is, on a padded batch that goes on from its cache."""
    stock, ids = ghostprefix.unwrap(AutoModelForCausalLM.from_pretrained(source)), tokens(2, 7)
    mask, engine = torch.tensor([[1] * 7, [0] * 2 + [1] * 5]), Engine(out / "model.onnx")
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    logits, past = [], None
    for start, end in ((0, 5), (5, 6), (6, 7)):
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
    own = (node for node in graph.node if not node.output[0].startswith("guard"))
    nodes = [node for node in own if node.op_type in ("MatMul", "Gemm", "Add") and set(node.input) <= from_bytes]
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
        ("cohere", {}),
    ],
)
@torch.no_grad()
def test_rotating_and_smoothing_change_the_weights_and_not_the_function(model_type, settings):
    stock = zoo.tiny(model_type, **settings)
    expected, model = explicit(stock)(tokens(2, 9, seed=1)).logits, ghostprefix.wrap(copy.deepcopy(stock))
    untie(model)
    structure = Structure.of(model)
    assert rotation.why_not_rotated(model, structure) is None
    rotation.rotate(model, structure, BATCHES)
    rotation.centre(model, structure, BATCHES)
    smoothing.smooth(model, structure, BATCHES)
    assert error(model(tokens(2, 9, seed=1)).logits, expected) <= TOLERANCE
    assert error(list(model.parameters())[:6], list(stock.parameters())[:6]) > 0.1


@torch.no_grad()
def test_rotation_spreads_a_large_channel_and_puts_a_constant_one_in_the_zero_point(llama):
    llama.model.embed_tokens.weight[:, 5] += 100
    rotation.rotate(llama, Structure.of(llama), BATCHES)
    table = llama.model.embed_tokens.weight
    assert table.min() > 0 and table.max() < 20  # around 100 / √64, where a plain spread would have both signs


@torch.no_grad()
def test_centring_leaves_a_layer_norms_output_no_mean():
    model = zoo.tiny("gpt2")
    untie(model)
    rotation.centre(model, Structure.of(model), BATCHES)
    assert model.transformer(**BATCHES[0])[0].mean((0, 1)).abs().max() <= TOLERANCE < model.lm_head.bias.abs().max()


@needs_export
def test_the_memory_check_counts_the_copies_before_the_weights_are_read(cli, tmp_path, no_weights, monkeypatch):
    source = saved(tmp_path / "a", "gpt2", n=0)
    one_copy = (source / "model.safetensors").stat().st_size
    monkeypatch.setattr("ghostprefix.loading.loader.available_memory", lambda _: 4 * one_copy)
    assert "several copies" in cli("quantize", source, "-o", tmp_path / "b", "--seq-len", 32, status=2).stderr


@needs_export
def test_the_graph_has_the_ghost_a_cache_and_everything_in_8_bits(quantized):
    source, out, result = quantized
    assert_near_its_source(source, out, 2)
    assert rounded(out) == ({"Gemm": 5, "Add": 2}, {"Gemm": 4, "Add": 2})  # the logits stay float
    assert result["integer_share"] == 1 and result["sink_token"] is None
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
def test_an_exported_stock_model_with_symmetric_linear_inputs(cli, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr("ghostprefix.quantizing.report.QUALITY_LIMIT", -1)
    source, out = saved(tmp_path / "source", "gpt2", n=0), tmp_path / "out"
    sizes = ["--tokens", 512, "--eval-tokens", 128, "--seq-len", 32]
    said = cli(
        "quantize",
        source,
        "-o",
        out,
        "--data",
        text_file,
        "--activations",
        "linear",
        "--symmetric",
        "--no-ghost",
        *sizes,
    ).stderr
    assert "Try it without --no-ghost, or it without --symmetric." in said
    assert_near_its_source(source, out, 0)
    assert rounded(out) == ({"Gemm": 4, "MatMul": 1}, {})
    zero_points = [w for w in onnx.load(out / "model.onnx").graph.initializer if w.name.endswith("zero_point")]
    assert zero_points and not any(onnx.numpy_helper.to_array(point).any() for point in zero_points)


@needs_export
@pytest.mark.slow
def test_a_learned_n_a_window_and_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("ghostprefix.quantizing.fused._ONE_FILE", 0)
    source = saved(tmp_path / "source", "mistral", n=0)
    ghostprefix.load(source, n=2.5, learn_n=True).save_pretrained(source)
    ghostprefix.quantize(source, tmp_path / "out", **SMALL)
    assert (tmp_path / "out/model.onnx.data").exists()
    assert_near_its_source(source, tmp_path / "out", 2.5)


@needs_export
def test_a_graph_that_lost_the_ghost_is_refused_and_nothing_is_left(tmp_path, monkeypatch):
    read = decoder.read
    monkeypatch.setattr(decoder, "read", lambda model, n: read(model, 0))
    with pytest.raises(ghostprefix.UnsupportedModelError, match="float graph differs"):
        ghostprefix.quantize(saved(tmp_path / "source"), tmp_path / "out", **SMALL)
    assert [file.name for file in tmp_path.iterdir()] == ["source"]


@needs_export
def test_a_rotation_that_changes_the_function_is_undone(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(rotation, "rotate", lambda model, *_: model.get_input_embeddings().weight.neg_())
    assert not ghostprefix.quantize(saved(tmp_path / "source"), tmp_path / "out", **SMALL)["rotated"]
    assert "a rotation changes what it computes" in caplog.text


@needs_export
def test_bad_input(cli, folder, text_file, tmp_path):
    assert (
        "same text"
        in cli("quantize", folder, "-o", tmp_path / "a", "--data", text_file, "--eval-data", text_file, status=2).stderr
    )
    assert "not empty" in cli("quantize", folder, "-o", text_file.parent, status=2).stderr


def behind_the_sink(source, result, ids):
    sink = torch.full((len(ids), 1), result["sink_token"]["id"])
    return AutoModelForCausalLM.from_pretrained(source)(torch.cat([sink, ids], 1)).logits


@needs_export
def test_a_stock_model_becomes_itself_behind_the_sink_token(handed_over):
    (source, out, result), ids = handed_over, tokens(2, 7)
    engine, expected = Engine(out / "model.onnx"), behind_the_sink(source, result, ids)
    limit = rms(AutoModelForCausalLM.from_pretrained(source)(ids).logits, expected[:, 1:]) / 5
    assert result["n"] == 1 and rms(engine.step(ids)[0], expected[:, 1:]) < limit
    # The first row starts with the sink token, which is the ghost itself. The second is padded there.
    ids = torch.cat([torch.tensor([[result["sink_token"]["id"]], [5]]), ids], 1)
    mask = torch.tensor([[1] * 8, [0] + [1] * 7])
    prompt, past = engine.step(ids[:, :-1], mask[:, :-1])
    last = engine.step(ids[:, -1:], mask, past)[0]
    assert rms(prompt[0], expected[0, :-1]) < limit and rms(last, expected[:, -1:]) < limit


@needs_export
def test_no_ghost_is_the_control_and_symmetric_products_are_integers(cli, tmp_path):
    source, out = saved(tmp_path / "source", n=0, attention_bias=True), tmp_path / "out"
    sizes = ["--tokens", 1024, "--eval-tokens", 64, "--seq-len", 32]
    assert "There is no ghost" in cli("quantize", source, "-o", out, "--no-ghost", "--symmetric", *sizes).stdout
    assert_near_its_source(source, out, 0)
    assert json.loads((out / "ghostprefix_int8.json").read_text())["integer_share"] == 1


@needs_export
@pytest.mark.parametrize("symmetric", [False, True])
def test_the_graph_rounds_as_the_simulation_that_learned_its_ranges(llama, tmp_path, symmetric):
    from ghostprefix.quantizing import fused

    weights, ranges = decoder.read(llama.float().requires_grad_(False), 0), calibration.Ranges(True, symmetric)
    weights.blocks, ids = weights.blocks[:1], tokens(2, 16)
    sink.shift_to_ghost(weights, 0)
    calibration.calibrate(weights, [*tokens(8, 16, seed=1)], ranges, clips_sinks=True)
    fused.write(weights, path := tmp_path / "model.onnx", ranges)
    logits, levels = run_with_its_levels(path, ids)
    distances = {}

    def as_the_graph(x, name):
        """Go on from the graph's levels, or one value that is nearly half way would change all that follow it."""
        step, zero = ranges.grid(name)
        theirs = levels[len(distances)].view(x.shape) + 128 * symmetric
        distances[name] = ((x / step + zero).clamp(0, 255) - theirs).abs().max().item()
        return (theirs - zero) * step

    assert error(logits, Simulation(weights, as_the_graph).logits(ids)) <= TOLERANCE
    # The graph also rounds each bias, to a step that is a few thousandths of its output's.
    assert len(distances) == len(levels) == len(ranges.extremes) and max(distances.values()) < 0.51


def run_with_its_levels(path, ids):
    """Return a graph's logits, and the integers of each rounded activation, in order."""
    model = onnx.load(path)
    names = [node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(model, path)
    engine = Engine(path, may_saturate=False)
    logits, *levels = engine.session.run(["logits", *names], feed_for(ids, engine.shapes))
    return torch.tensor(logits), [torch.tensor(x).float() for x in levels]


@needs_export
def test_onnxruntime_genai_gives_our_logits(handed_over):
    genai, out, ids = pytest.importorskip("onnxruntime_genai"), handed_over[1], tokens(1, 9)
    generator = genai.Generator(model := genai.Model(str(out)), genai.GeneratorParams(model))
    engine, past = Engine(out / "model.onnx"), None
    for part in ids.split([5, 3, 1], 1):
        generator.append_tokens(part[0].numpy())
        ours, past = engine.step(part, past=past)
        assert rms(torch.tensor(generator.get_logits())[0, -1], ours[0, -1]) < 0.02


@needs_export
def test_a_folder_is_scored_beside_its_source(cli, handed_over):
    _, out, result = handed_over
    models = json.loads(cli("outliers", out, "--tokens", 128, "--seq-len", 32, "--json").stdout)["models"]
    expected = result["source_perplexity"], result["int8"]["perplexity"]
    assert [each["perplexity"] for each in models] == pytest.approx(expected, 1e-4)
    assert "over the first" in cli("outliers", out, "--tokens", 32).stdout


@needs_export
def test_a_long_prompt_is_read_in_chunks(llama, tmp_path, monkeypatch):
    from ghostprefix.quantizing import fused

    fused.write(decoder.read(llama.float().requires_grad_(False), 1), tmp_path / "model.onnx")
    model = engine_model.EngineModel(llama.config, Engine(tmp_path / "model.onnx"), llama.generation_config)
    monkeypatch.setattr(engine_model, "CHUNK", 4)
    lengths, step = [], model.engine.step
    monkeypatch.setattr(model.engine, "step", lambda ids, past: lengths.append(ids.shape[1]) or step(ids, past=past))
    assert error(model(tokens(1, 9)).logits, explicit(llama)(tokens(1, 9)).logits[:, -1:]) <= TOLERANCE
    assert lengths == [4, 4, 1]


@needs_export
def test_generate_obeys_the_folders_settings(handed_over, tmp_path):
    out = shutil.copytree(handed_over[1], tmp_path / "out")
    first, ids = ghostprefix.generate(out, "The name", max_new_tokens=1), AutoTokenizer.from_pretrained(out)("The name")
    best = Engine(out / "model.onnx").step(torch.tensor([ids["input_ids"]]))[0][0, -1].argmax().item()
    (out / "generation_config.json").write_text(json.dumps({"bad_words_ids": [[best]]}))
    assert ghostprefix.generate(out, "The name", max_new_tokens=1) != first


@needs_export
def test_a_graph_whose_sums_saturate_says_what_to_set(handed_over, tmp_path):
    from ghostprefix.quantizing import fused
    from ghostprefix.quantizing import graph as integers

    weights = decoder.read(AutoModelForCausalLM.from_pretrained(handed_over[0]).requires_grad_(False), 0)
    fused.write(weights, path := tmp_path / "model.onnx")
    integers.add_guard(path, least=1.01)  # which no CPU reaches
    with pytest.raises(Exception, match=r"needs the session option session\.x64quantprecision=1"):
        Engine(path).step(tokens(1, 3))


def test_gptq_changes_a_product_less_than_rounding_does():
    generator = torch.Generator().manual_seed(0)
    weight, mixing, noise = (torch.randn(rows, 96, generator=generator) for rows in (8, 96, 512))
    inputs = noise @ mixing
    rounded, step = gptq.rounded(weight, inputs.T @ inputs)
    nearest = (weight / step[:, None]).round() * step[:, None]
    assert error(rounded / step[:, None], (rounded / step[:, None]).round()) < 1e-6
    assert rms(inputs @ rounded.T, inputs @ weight.T) < 0.85 * rms(inputs @ nearest.T, inputs @ weight.T)


def test_no_two_neighbouring_weights_can_saturate_a_sum_in_16_bits():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(512, 8, generator=generator) @ torch.randn(8, 33, generator=generator)  # large corrections
    rounded, step = gptq.rounded(1 + 0.01 * torch.randn(64, 33, generator=generator), inputs.T @ inputs)
    levels = (rounded / step[:, None]).round()
    assert (levels[:, :-1:2] + levels[:, 1::2]).abs().max() == 127 and levels.abs().max() <= 127


def weights_and_logits(model, ids):
    weights = decoder.read(model.float().requires_grad_(False), 1)
    return weights, Simulation(weights).logits(ids)


def test_shrinking_the_stream_keeps_the_function_and_shortens_a_token_that_stands_out():
    model, ids = zoo.tiny("llama", attention_bias=True, mlp_bias=True), tokens(32, 16)
    model.model.embed_tokens.weight.data[ids[:4, 3]] += 8
    weights, expected = weights_and_logits(model, ids)

    def longest():
        return (lengths := weights.table[ids].norm(dim=-1)).max() / lengths.median()

    before = longest()
    evening.shrink_stream(weights, [(ids, ids >= 0)])
    assert error(Simulation(weights).logits(ids), expected) <= 10 * TOLERANCE and longest() < before / 1.5


@needs_export
@pytest.mark.parametrize("model_type", zoo.first(["qwen2"], ["qwen2", "gpt2", "phi"]))
def test_a_large_bias_of_the_keys_costs_nothing(tmp_path, model_type):
    """It is the same for every key, in a channel that hardly turns, so softmax all but ignores it."""
    errors = []
    for size in (0, 200):
        source = saved(tmp_path / f"{size}", model_type, n=0)
        model = AutoModelForCausalLM.from_pretrained(source)
        bias = next(x for name, x in model.named_parameters() if name.endswith(("k_proj.bias", "c_attn.bias")))
        bias.data[64 + 15 if model_type == "gpt2" else 15] = size
        model.save_pretrained(source)
        ghostprefix.quantize(source, tmp_path / f"{size}-int8", ghost=False, **SMALL)
        logits = Engine(tmp_path / f"{size}-int8/model.onnx").step(tokens(2, 24))[0]
        errors.append(rms(logits, model(tokens(2, 24)).logits))
    assert errors[1] < 2 * errors[0]


@needs_export
@pytest.mark.slow
def test_ranges_cover_every_learned_position_whatever_the_seq_len(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source := saved(tmp_path / "a", "gpt2", n=0, n_positions=256))
    model.transformer.wpe.weight.data[32:] *= 30
    model.save_pretrained(source)
    ghostprefix.quantize(source, tmp_path / "b", ghost=False, activations="all", **SMALL)
    actual, expected = Engine(tmp_path / "b/model.onnx").step(tokens(1, 256))[0], model(tokens(1, 256)).logits
    assert rms(actual[:, 32:], expected[:, 32:]) < 0.1


@needs_export
def test_a_sink_in_the_calibration_text_widens_no_range_of_a_model_with_the_ghost(tmp_path, text_file):
    errors, ids = [], tokens(2, 24)
    for size in (0, 1000):
        source = saved(tmp_path / f"{size}")
        model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
        sink = tokenizer.convert_tokens_to_ids("w")
        model.model.embed_tokens.weight.data[sink, 3] += size
        model.save_pretrained(source)
        ghostprefix.quantize(source, tmp_path / f"{size}-int8", data=text_file, **SMALL)
        ids = ids.masked_fill(ids == sink, 5)
        errors.append(rms(Engine(tmp_path / f"{size}-int8/model.onnx").step(ids)[0], model(ids).logits))
    assert errors[1] < 2 * errors[0]


@needs_export
@pytest.mark.parametrize("model_type", zoo.first(["llama"], ["llama", "gpt2"]))
def test_by_default_it_takes_the_strictest_setting_that_keeps_quality(cli, tmp_path, monkeypatch, model_type):
    rises, source = {"all": 0.2, "linear": 0.01}, saved(tmp_path / "source", model_type)
    monkeypatch.setattr("ghostprefix.quantizing.report.rise_of", lambda result: rises[result["activations"]])
    found = ghostprefix.quantize(source, tmp_path / "a", **SMALL)
    named = ghostprefix.quantize(source, tmp_path / "b", activations="linear", **SMALL)
    assert found["activations"] == "linear" and found["int8"]["perplexity"] == named["int8"]["perplexity"]
    rises["linear"] = 0.06
    small = "--tokens", 1024, "--eval-tokens", 128, "--seq-len", 32
    said = cli("quantize", source, "-o", tmp_path / "c", *small, status=1).stderr
    assert "20.0% with --activations all, and by 6.0% with" in said and not [*tmp_path.glob("c*")]


@needs_export
@pytest.mark.parametrize("model_type", zoo.first(["mistral"], ["mistral", "gpt2"], pytest.mark.slow))
def test_a_stock_model_that_cannot_be_shifted_is_refitted(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("ghostprefix.refitting.refit._helps", lambda *_: True)  # random weights have no sink
    monkeypatch.setattr("ghostprefix.quantizing.report.QUALITY_LIMIT", -1)
    monkeypatch.setattr(rotation, "rotate", lambda model, *_: model.get_input_embeddings().weight.neg_())  # so reload
    source = saved(tmp_path / "source", model_type, n=0)
    result = ghostprefix.quantize(source, tmp_path / "out", activations="all", **SMALL)
    assert result["n"] == 1 and result["refit"]["kept"] and result["sink_token"] is None
    assert "--no-ghost" not in result["warnings"][0] and "handover" not in result["warnings"][0]
    stock = ghostprefix.outliers(source, tokens=128, seq_len=32)["perplexity"]
    assert result["source_perplexity"] == pytest.approx(stock, 1e-4) != result["float"]["perplexity"]
    assert AutoTokenizer.from_pretrained(tmp_path / "out") and ghostprefix.generate(tmp_path / "out", "The name")


@needs_export
def test_a_refit_that_does_not_help_leaves_stock_softmax_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("ghostprefix.refitting.refit._helps", lambda *_: False)
    source = saved(tmp_path / "source", "mistral", n=0)
    assert ghostprefix.quantize(source, tmp_path / "out", **SMALL)["n"] == 0 and "keeps stock softmax" in caplog.text
    assert_near_its_source(source, tmp_path / "out", 0)


@needs_export
def test_a_window_is_the_models_own_to_the_token(tmp_path):
    from ghostprefix.quantizing import fused

    model, ids = zoo.tiny("mistral", sliding_window=4).float().requires_grad_(False), tokens(2, 12)
    fused.write(decoder.read(model, 1), tmp_path / "model.onnx")
    engine, mask = Engine(tmp_path / "model.onnx"), torch.tensor([[1] * 12, [0] * 3 + [1] * 9])
    prompt, past = engine.step(ids[:, :-1], mask[:, :-1])
    logits = torch.cat([prompt, engine.step(ids[:, -1:], mask, past)[0]], 1)
    assert error(logits[mask.bool()], explicit(model)(ids, attention_mask=mask).logits[mask.bool()]) <= TOLERANCE


def test_the_end_of_the_data_is_scored_and_was_not_trained_on(folder, tmp_path):
    (text := tmp_path / "long.txt").write_text(zoo.TEXT * 4 + "The very end." * 20, encoding="utf-8")
    given = {"data": text, "eval_data": None, "text_column": None, "encoding": None, "seed": 0, **SMALL}
    found = texts.Texts(Source.open(folder), Quantize("", "", **given))
    assert "very end" in found.tokenizer.decode(found.held_out[-1]["input_ids"])
    assert found.held_out.tokens < 256 and 1024 <= sum(map(len, found.given)) < 1024 + 32


def test_a_fine_tuned_adapter_is_calibrated_on_as_many_tokens_as_any_model(folder, text_file, tmp_path):
    pytest.importorskip("peft")
    ghostprefix.finetune(
        folder, tmp_path / "tuned", data=text_file, lora=True, refit=False, steps=1, seq_len=16, eval_tokens=16
    )
    given = {"data": None, "eval_data": None, "text_column": None, "encoding": None, "seed": 0, **SMALL, "seq_len": 64}
    found = texts.Texts(Source.open(tmp_path / "tuned"), Quantize("", "", **given))
    found.calibration(Loader(found.options).model(found.source, n=1), tmp_path)
    assert found.corpus.tokens >= 512


@needs_export
def test_broken_weights_and_useless_text_are_refused_with_their_cause(cli, folder, tmp_path):
    def refusal(source, *options):
        return cli("quantize", source, "-o", tmp_path / "out", "--seq-len", 32, *options, status=2).stderr

    (text := tmp_path / "same.txt").write_text("a " * 2000)
    assert "different tokens" in refusal(folder, "--data", text)
    for name, value, cause in (
        ("model.layers.0.mlp.up_proj.weight", torch.nan, "NaN or infinity, such as model.layers.0.mlp.up_proj"),
        ("model.norm.weight", 3e38, "its perplexity in float32 is"),
        ("model.norm.weight", 0, "the same logit"),
    ):
        model = AutoModelForCausalLM.from_pretrained(source := saved(tmp_path / "source", n=0))
        model.get_parameter(name).data.fill_(value)
        model.save_pretrained(source)
        assert cause in refusal(source, "--tokens", 128, "--eval-tokens", 64)
    assert not (tmp_path / "out").exists()


@needs_export
def test_dynamic_rotary_scaling_is_refused_before_the_weights_are_read(cli, tmp_path, no_weights):
    source = saved(tmp_path / "a", n=0, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    assert "rotary scaling is dynamic" in cli("quantize", source, "-o", tmp_path / "b", status=2).stderr


@needs_export
@pytest.mark.slow
def test_logits_stay_float_behind_a_cap(tmp_path):
    ghostprefix.quantize(
        saved(tmp_path / "source", "gemma2", layer_types=["full_attention"]), tmp_path / "out", **SMALL
    )
    assert len(Engine(tmp_path / "out/model.onnx").step(tokens(1, 9))[0].unique()) > 1000


@needs_export
@pytest.mark.slow
def test_past_longropes_switch_the_cache_is_computed_again(tmp_path, monkeypatch):
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 32}
    rope = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0, **factors}, "sliding_window": None}
    source = saved(tmp_path / "a", "phi3", original_max_position_embeddings=32, max_position_embeddings=64, **rope)
    ghostprefix.quantize(source, tmp_path / "out", **SMALL)
    monkeypatch.setattr(engine_model, "CHUNK", 16)
    out, ids = Source.open(tmp_path / "out"), tokens(1, 33)
    model = engine_model.EngineModel(out.config, engine_of(out), out.generation_config())
    stale = model.engine.step(ids[:, 32:], past=model.engine.step(ids[:, :32])[1])[0]
    model(ids[:, :32])
    expected = ghostprefix.load(source)(ids).logits[:, -1:]
    assert rms(model(ids).logits, expected) < rms(stale, expected) / 3


@needs_export
@pytest.mark.parametrize(
    ("model_type", "cause"), [("mixtral", "experts"), ("qwen3_next", "experts"), ("lfm2", "recurrent")]
)
def test_what_cannot_work_is_refused_before_its_weights_are_read(cli, tmp_path, no_weights, model_type, cause):
    source = saved(tmp_path / "a", model_type, n=0, num_hidden_layers=4)
    assert cause in cli("quantize", source, "-o", tmp_path / "b", status=2).stderr


@needs_export
@pytest.mark.sweep
@pytest.mark.parametrize("model_type", zoo.EXACT_DECODERS)
def test_every_type_works_or_is_refused_at_once_as_the_manual_says(tmp_path, model_type):
    sizes = {name: 384 for name in zoo.config_fields(model_type) if "vocab_size" in name}
    manual = (Path(__file__).parents[2] / "docs/quantize.md").read_text(encoding="utf-8")
    is_listed = bool(re.search(rf"^\| (fused|exported) \|(.*,)? {model_type}[, ]", manual, re.MULTILINE))
    if support.why_not(model := zoo.tiny(model_type, **sizes).float()):
        assert not is_listed
        return
    ghostprefix.wrap(model).save_pretrained(tmp_path / "a")
    zoo.byte_level_tokenizer().save_pretrained(tmp_path / "a")
    result = ghostprefix.quantize(tmp_path / "a", tmp_path / "b", tokens=128, eval_tokens=32, seq_len=16)
    assert result["fused"] == (model_type in decoder.TYPES) and is_listed
    stock, ids = ghostprefix.unwrap(model), tokens(1, 12)
    with explicit_softmax(stock):
        right = stock(ids).logits
    # In some tiny models rounding outweighs the ghost, but it points nowhere, so the graph is still nearer to this.
    actual = Engine(tmp_path / "b/model.onnx").step(ids)[0]
    assert (actual - right).norm() < (actual - stock(ids).logits).norm()
    assert result["int8"]["perplexity"] == pytest.approx(result["source_perplexity"], 0.5)


@needs_export
@pytest.mark.sweep
@pytest.mark.download
def test_real_weights_keep_their_perplexity(hub, tmp_path):
    """Without the shift of its sink, this model ends at many times its perplexity."""
    sizes = {"tokens": 512, "eval_tokens": 256, "seq_len": 128}
    (text := tmp_path / "text.txt").write_text(inspect.getsource(json.decoder), encoding="utf-8")
    result = ghostprefix.quantize(hub("HuggingFaceTB/SmolLM2-135M"), tmp_path / "out", data=text, **sizes)
    assert result["int8"]["perplexity"] < 1.15 * result["source_perplexity"]
