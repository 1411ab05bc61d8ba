"""Generation under a sliding window, and its export."""

import json
import logging

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.generating import window as windows
from ghostprefix.generating.generate import Speaker
from ghostprefix.ghost import cache_name_of
from ghostprefix.options import Generate
from ghostprefix.refitting import choosing
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

WINDOW = 6
PROMPT = "Names refer to objects. Names are introduced by name binding operations."
needs_sinks = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="--sinks needs transformers 5")


def banded(length, window):
    sees = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    return torch.zeros(1, 1, length, length).masked_fill(~sees, -1e30)


def saved(path, model_type="llama", n=1, **settings):
    tokenizer = zoo.byte_level_tokenizer()
    model = zoo.tiny(model_type, vocab_size=len(tokenizer), **settings).float()
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    (ghostprefix.wrap(model, n=n) if n else model).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def speaker_for(source, **options):
    return Speaker(Generate(source, "", **{"window": WINDOW} | options))


def by_the_formula(source, ids, n, window=WINDOW):
    stock = ghostprefix.unwrap(AutoModelForCausalLM.from_pretrained(source))
    return explicit(stock, n)(ids, attention_mask=banded(ids.shape[1], window), use_cache=False).logits


def logits_seen_by(speaker):
    """Return lists that get the length of each input, and each prediction's logits."""
    lengths, logits = [], []
    speaker.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    speaker.model.get_output_embeddings().register_forward_hook(lambda _, __, output: logits.append(output[:, -1]))
    return lengths, logits


@pytest.mark.parametrize("n", [1, 0.5, 0])
def test_it_goes_on_past_the_context_with_softmax_n_over_the_last_tokens(tmp_path, n, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    source = saved(tmp_path, n=n, attention_bias=True, max_position_embeddings=16)
    lengths, seen = logits_seen_by(speaker := speaker_for(source, max_new_tokens=20, ghost=None if n else False))
    speaker.reply(PROMPT)
    ids, logits = torch.tensor([speaker.cached_ids]), torch.stack(seen, 1)
    assert ids.shape[1] > 3 * 16 and max(lengths) == WINDOW
    assert error(logits, by_the_formula(source, ids, n)[:, -20:]) <= TOLERANCE
    assert error(logits, by_the_formula(source, ids, 0 if n else 1)[:, -20:]) > 100 * TOLERANCE
    assert {layer.keys.shape[2] for layer in speaker.cache.layers} == {WINDOW - 1}
    assert "maximum length" not in caplog.text


def test_a_chat_goes_on_from_its_cache_or_reads_again_what_its_template_rewrote(tmp_path):
    source = saved(tmp_path, max_position_embeddings=16)
    lengths, seen = logits_seen_by(speaker := speaker_for(source, chat=True, max_new_tokens=1))
    speaker.reply(PROMPT)
    for is_rewritten in (False, True):
        known = len(speaker.cached_ids)
        speaker.turns[0]["content"] += "!" * is_rewritten
        lengths.clear()
        speaker.reply("Why?")
        ids = torch.tensor([speaker.cached_ids])
        assert sum(lengths) == ids.shape[1] - known * (not is_rewritten)
        assert error(seen[-1], by_the_formula(source, ids, 1)[:, -1]) <= TOLERANCE


def test_a_stock_model_is_refitted_for_the_window_with_a_line_that_says_so(cli, sunk, monkeypatch):
    spans, choose = [], choosing.choose
    monkeypatch.setattr(choosing, "choose", lambda *given: spans.append(given[-1]) or choose(*given))
    said = cli("generate", sunk, PROMPT, "--window", 16, "--max-new-tokens", 4).stderr
    assert "it is refitted first" in said and "Refitted:" in said and spans == [16]


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("gpt2", {}, "positions are learned"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rotary scaling is dynamic"),
        ("llama", {"max_position_embeddings": 4}, "over the model's context of 4"),
        ("lfm2", {}, "one plain cache"),
    ],
)
def test_what_cannot_slide_is_refused_before_its_weights_are_read(
    cli, tmp_path, no_weights, model_type, settings, cause
):
    source = saved(tmp_path / "a", model_type, n=0, **settings)
    assert cause in cli("generate", source, "Hi", "--window", WINDOW, status=2).stderr
    assert cause in cli("export", source, "-o", tmp_path / "b", "--sinks", "--window", WINDOW, status=2).stderr
    assert "goes with --sinks" in cli("export", source, "-o", tmp_path / "b", "--window", WINDOW, status=2).stderr


@pytest.mark.parametrize("model_type", zoo.first(["gemma2", "gpt_neox"], zoo.EXACT_DECODERS))
@torch.no_grad()
def test_a_type_that_is_not_refused_forgets_and_reads_in_pieces_as_it_does_at_once(model_type):
    model, ids = zoo.tiny(model_type), tokens(1, 24)
    try:
        windows.require_support(model, 3)
    except ghostprefix.UnsupportedModelError:
        return
    unlimited, cache = ghostprefix.wrap(model)(ids, use_cache=False).logits, windows.sliding_cache(model.config, 3)
    with windows.sliding(model, 3):
        at_once = model(ids, use_cache=False).logits
        pieces = [model(x, use_cache=True, **{cache_name_of(model): cache}).logits for x in ids.split([7, 1, 15, 1], 1)]
        forgetful = model(ids[:, 4:], use_cache=False).logits
    assert error(torch.cat(pieces, 1), at_once) <= TOLERANCE and error(at_once[:, :3], unlimited[:, :3]) <= TOLERANCE
    assert error(forgetful[:, -1], at_once[:, -1]) <= TOLERANCE < error(at_once[:, -1], unlimited[:, -1])


@needs_sinks
@pytest.mark.parametrize(("model_type", "own_window"), [("llama", None), ("mistral", 4)])
def test_an_export_slides_in_stock_transformers_as_its_source_does(tmp_path, model_type, own_window):
    source = saved(tmp_path / "a", model_type, **{"sliding_window": own_window} if own_window else {})
    assert ghostprefix.export(source, tmp_path / "b", sinks=True, window=WINDOW).passed
    exported, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "b"), tokens(1, 20)
    assert error(exported(ids).logits, by_the_formula(source, ids, 1, own_window or WINDOW)) <= TOLERANCE
    assert json.loads((tmp_path / "b/config.json").read_text())["max_position_embeddings"] == 2**20
    assert f"last {own_window or WINDOW} tokens, and forgets" in (tmp_path / "b/README.md").read_text("utf-8")


@needs_sinks
def test_the_export_of_a_stock_model_is_what_generate_runs(sunk, tmp_path):
    ghostprefix.export(sunk, tmp_path / "out", sinks=True, window=16)
    ids = torch.tensor([AutoTokenizer.from_pretrained(sunk)(PROMPT)["input_ids"]])
    _, seen = logits_seen_by(speaker := speaker_for(sunk, window=16, max_new_tokens=1))
    speaker.reply(PROMPT)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits[:, -1]
    assert error(logits, seen[-1]) <= 10 * TOLERANCE < error(logits, by_the_formula(sunk, ids, 1, 16)[:, -1])


@needs_sinks
def test_an_export_that_lost_its_window_fails_its_check(tmp_path, monkeypatch):
    monkeypatch.setattr("ghostprefix.exporting.sinks._sliding", lambda *_: {})
    with pytest.raises(ghostprefix.UnsupportedModelError, match="compute something else"):
        ghostprefix.export(saved(tmp_path / "a"), tmp_path / "b", sinks=True, window=60)


@needs_sinks
@pytest.mark.slow
@pytest.mark.parametrize("ghost", [False, True])
def test_an_adapter_and_its_export_write_the_same_past_the_context(sunk, text_file, tmp_path, ghost):
    ghostprefix.finetune(
        sunk, tmp_path / "a", data=text_file, lora=True, ghost=ghost, steps=2, seq_len=16, eval_tokens=16
    )
    ghostprefix.export(tmp_path / "a", tmp_path / "b", sinks=True, window=16)
    _, seen = logits_seen_by(speaker := speaker_for(tmp_path / "a", window=16, max_new_tokens=4))
    speaker.reply(PROMPT * 4)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "b")(torch.tensor([speaker.cached_ids])).logits
    assert error(logits[:, -1], seen[-1]) <= 10 * TOLERANCE
