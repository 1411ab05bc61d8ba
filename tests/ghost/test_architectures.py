"""Every model type in transformers is exact or refused. GHOSTPREFIX_UPDATE_DOCS=1 rewrites the support table."""

import itertools
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.ghost import is_decoder, layers_of, learned_in
from ghostprefix.ghost.transformers import tested
from ghostprefix.verification import runs
from ghostprefix.verification.float64 import in_float64
from ghostprefix.verification.inputs import inputs_for
from ghostprefix.verification.reference.swap import explicit_softmax
from tests import flash, zoo
from tests.oracle import TOLERANCE, Formula, error, tokens

EXACT = sorted(tested.tested_types() & set(zoo.MODEL_TYPES))
REQUIRED = """llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 gemma3_text phi phi3 olmo2 granite
smollm3 deepseek_v3 gpt2 gpt_neox opt falcon bert roberta distilbert vit gemma3 qwen3_5 mistral3 qwen2_5_vl
qwen3_vl llava""".split()
WHOLE_N_ONLY = "data2vec-vision dory gemma3n_text gemma4 gemma4_text hrm_text zamba zamba2".split()
# The settings that may make a type inexact, and what the refusal then says.
REFUSED_SETTINGS = {
    "alibi": "ALiBi",
    "add_cross_attention": "cross-attention",
    "is_encoder_decoder": "encoder-decoder",
    "use_relative_position_bias": "relative position bias",
    "use_shared_relative_position_bias": "relative position bias",
    "is_decoder": "esm: its attention takes no key-value cache",
}
NOT_BUILT = "it could not be built tiny, so it counts as untested."
NOT_RUN = "its inputs or its shape do not fit the checks, so it counts as untested."
DOCS = Path(__file__).parents[2] / "docs/models.md"
TABLE_VERSION = "5.27"
is_table_version = pytest.mark.skipif(
    not transformers.__version__.startswith(f"{TABLE_VERSION}."), reason=f"describes transformers {TABLE_VERSION}"
)


def prefill_and_decode(model, softmax=None):
    """Longer than the windows of the tiny models, which are 4 tokens. An encoder gets a padded batch, or an image."""
    model = model if model.get_output_embeddings() is not None else model.base_model
    with in_float64(model), softmax or nullcontext():
        if model.main_input_name == "pixel_values":
            return runs.run(model, inputs_for(model, None, None)).output
        second = runs.run_cached(model, tokens(8)) if is_decoder(model) else runs.run(model, runs.padded(tokens(8)))
        return runs.run(model, runs.plain(tokens(8))).output, second.output


USUAL = [name for name in ("llama", "mixtral", "gemma2", "deepseek_v3", "falcon", "bert", "vit") if name in EXACT]


@pytest.mark.parametrize("model_type", zoo.first(USUAL, EXACT))
def test_exact(model_type, monkeypatch):
    model = ghostprefix.wrap(zoo.tiny(model_type), n=1 + len(model_type) % 3)
    report = ghostprefix.verify(model)
    assert report.passed, report

    flash.install(monkeypatch)
    takes_flash = model._supports_flash_attn and not getattr(model.config, "prefix_lm", False)
    takes_flash &= model_type not in ("gemma4_unified", "glm4v_moe")  # which fail there as stock models
    for backend in ["sdpa"] * model._supports_sdpa + ["flash_attention_2"] * takes_flash:
        other = flash.on_backend(model, backend)
        with ghostprefix.disabled(model), ghostprefix.disabled(other):
            if error(prefill_and_decode(other), prefill_and_decode(model)) > 1e-9:
                assert model_type not in REQUIRED or model_type == "gemma2"  # whose SDPA lacks soft-capping
                continue  # the stock model's own back ends disagree
        try:
            assert error(prefill_and_decode(other), prefill_and_decode(model)) <= 1e-9, backend
        except UnsupportedModelError as refused:
            assert backend != "sdpa" and "would slide past the ghost" in str(refused)
            assert getattr(model.config.get_text_config(), "sliding_window", None), "it has no window"


@pytest.mark.slow
@pytest.mark.parametrize("model_type", EXACT)
def test_one_forward_pass_of_every_type_equals_the_formula(model_type):
    model = zoo.tiny(model_type)
    inputs, part = inputs_for(model, None, None), model.base_model if model.get_output_embeddings() is None else model

    def output(n):  # 0 is stock softmax, without the rounding to float32 that a looped model magnifies
        with torch.no_grad(), Formula(n):
            return part(**inputs)[0]

    stock, expected = output(0), output(1)
    ghostprefix.wrap(model)
    assert error(output(0), expected) <= TOLERANCE < 20 * TOLERANCE < error(stock, expected)


@pytest.mark.parametrize("model_type", zoo.first(USUAL, EXACT))
def test_any_n_is_exact_but_for_the_types_that_are_known_to_refuse_it(model_type):
    model = zoo.tiny(model_type)
    layers = layers_of(model)
    cycle = itertools.cycle((0.3, 2, 0, 1.5))
    n = [next(cycle) if layer.attentions else 0 for layer in layers]
    backends, stock = [model], prefill_and_decode(model)
    if model._supports_sdpa and error(prefill_and_decode(sdpa := flash.on_backend(model, "sdpa")), stock) <= 1e-9:
        backends.append(sdpa)
    for learn_n in (False, True):
        if model_type in WHOLE_N_ONLY or (learn_n and model_type == "xglm"):
            with pytest.raises(UnsupportedModelError, match=r"whole|cannot learn n"):
                ghostprefix.wrap(model, n=n, learn_n=learn_n)
            return
        ghostprefix.wrap(model, n=n, learn_n=learn_n)
        counts = {a: x for layer, x in zip(layers, n, strict=True) for a in layer.attentions.values()}
        for each in backends:
            for log_n in learned_in(ghostprefix.wrap(each, n=n, learn_n=learn_n)).values():
                log_n.data += torch.arange(len(log_n)) / 4
        counts = {attention: getattr(attention, "ghost_log_n", x) for attention, x in counts.items()}
        with ghostprefix.disabled(model):
            expected = prefill_and_decode(model, explicit_softmax(model, counts))
        assert error(stock, expected) > 1e-6
        assert max(error(prefill_and_decode(each), expected) for each in backends) <= 1e-9, f"{learn_n=}"


def fate(model_type):
    try:
        model = zoo.tiny(model_type)
    except Exception:  # from many configs and libraries
        assert model_type not in tested.tested_types()
        return NOT_BUILT
    before = zoo.fingerprint(model)
    with pytest.raises(UnsupportedModelError) as caught:
        ghostprefix.wrap(model)
    assert zoo.fingerprint(model) == before
    return NOT_RUN if "has not been tested" in str(caught.value) else str(caught.value).partition(": ")[2]


@pytest.mark.sweep
@is_table_version
def test_all_others_are_refused_as_the_docs_say():
    assert len(EXACT) >= 170 and set(REQUIRED) <= set(EXACT)
    by_reason = {}
    for model_type in sorted(set(zoo.MODEL_TYPES) - set(EXACT)):
        by_reason.setdefault(fate(model_type), []).append(model_type)
    lists = zoo.LISTS | {"any of these": zoo.MODEL_TYPES}
    lines = [
        f"| transformers {TABLE_VERSION} maps to | types | exact |",
        "|---|---:|---:|",
        *(f"| {kind} | {len(types)} | {len(set(types) & set(EXACT))} |" for kind, types in lists.items()),
        "",
        f"Exact: {', '.join(EXACT)}",
        "",
        "| refused | because |",
        "|---|---|",
        *(f"| {', '.join(types)} | {reason} |" for reason, types in by_reason.items()),
    ]
    manual, marker, table = DOCS.read_text(encoding="utf-8").partition("<!-- generated -->\n")
    generated = "\n".join(lines) + "\n"
    if os.environ.get("GHOSTPREFIX_UPDATE_DOCS"):
        DOCS.write_text(manual + marker + generated, encoding="utf-8")
    else:
        assert table == generated


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_the_router_does_not_count_the_ghost(model_type):
    def routing(model):
        output = model(tokens(2, 7), labels=tokens(2, 7), output_router_logits=True)
        return output.aux_loss, output.router_logits

    model = zoo.tiny(model_type)
    with explicit_softmax(model):
        expected = routing(model)
    assert error(routing(model), expected) > 0.01
    assert error(routing(ghostprefix.wrap(model)), expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [("lfm2", {"conv_bias": True}), ("phi", {"qk_layernorm": True}), ("opt", {"layerdrop": 0.5})]
    + [(name, {"is_decoder": True}) for name in ("rembert", "tapas") if name in EXACT],
)
def test_settings_that_change_the_answer(model_type, setting):
    assert ghostprefix.verify(ghostprefix.wrap(zoo.tiny(model_type, **setting))).passed


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", EXACT)
def test_each_boolean_setting_is_exact_but_for_those_that_are_known_to_be_refused(model_type):
    config, failures = zoo.tiny(model_type).config, []
    flags = {name: vars(config).get(name) for name in zoo.config_fields(model_type)}
    for name in flags.keys() - {"use_cache", "tie_word_embeddings", "return_dict", "output_hidden_states"}:
        if not isinstance(flags[name], bool):
            continue
        try:
            model = zoo.tiny(model_type, **{name: not flags[name]})
            prefill_and_decode(model)
        except Exception:  # the stock model cannot run like this
            continue
        try:
            prefill_and_decode(ghostprefix.wrap(model))
        except UnsupportedModelError as refusal:
            if name not in REFUSED_SETTINGS or REFUSED_SETTINGS[name] not in str(refusal):
                failures.append(f"{name}: {refusal}")
            continue
        if not (report := ghostprefix.verify(model)).passed:
            failures.append(f"{name}\n{report}")
    assert not failures, "\n".join(failures)
