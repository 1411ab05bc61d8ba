"""Generation under a sliding window, and its export."""

import copy
import json
import logging
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, pipeline

import ghostprefix
from ghostprefix.data.chat import render_chat
from ghostprefix.data.encoding import Encoder
from ghostprefix.generating.chat import EndlessChat
from ghostprefix.generating.generate import Speaker, _Streamer
from ghostprefix.ghost import cache_name_of, require_window_support, set_window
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


def test_a_chat_goes_on_from_its_cache_whatever_its_answers_encode_to(tmp_path):
    source = saved(tmp_path, max_position_embeddings=16)
    lengths, seen = logits_seen_by(speaker := speaker_for(source, chat=True, max_new_tokens=5, temperature=1))
    answers = "".join(speaker.reply("Why?") for _ in range(6))
    ids = torch.tensor([speaker.cached_ids])
    assert "\N{REPLACEMENT CHARACTER}" in answers and sum(lengths) == ids.shape[1] and len(speaker.chat.turns) == 4
    assert error(seen[-1], by_the_formula(source, ids, 1)[:, -1]) <= TOLERANCE


def chat_through(template, limit, system=None):
    tokenizer = zoo.byte_level_tokenizer()
    tokenizer.chat_template = template
    chat = EndlessChat(tokenizer, [{"role": "system", "content": system}] if system else [], limit)
    for turn in range(12):
        ids = chat.ask([{"role": "user", "content": f"Q{turn}"}], 2)
        yield tokenizer.decode(ids, skip_special_tokens=True)
        chat.record("A!", ids + tokenizer.encode("A!", add_special_tokens=False))


TEMPLATE = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }};{% endfor %}{{ '[a]' * add_generation_prompt }}"


def test_a_chat_that_goes_on_is_what_its_template_writes():
    assert [*chat_through(TEMPLATE, 30)][-1] == "".join(f"[u]Q{turn};[a]A!;" for turn in range(11)) + "[u]Q11;[a]"


def test_where_a_template_rewrites_a_turn_only_what_the_window_holds_is_read_again():
    last = [*chat_through(TEMPLATE.replace("m.content", "m.content.rstrip('!')"), 30)][-1]
    assert last.startswith("[u]Q") and last.endswith("[u]Q10;[a]A;[u]Q11;[a]") and 30 < len(last) < 70


def test_the_system_message_is_read_again_before_it_slides_out():
    texts = [*chat_through(TEMPLATE, 50, "Rhyme.")]
    assert all("[s]Rhyme.;" in text[-48:] for text in texts) and texts[-1].count("Rhyme") == 4
    assert texts[-1].replace("[s]Rhyme.;", "") == [*chat_through(TEMPLATE, 50)][-1]
    with pytest.raises(ValueError, match="over the window"):
        next(chat_through(TEMPLATE, 12, "Rhyme."))


def test_generate_takes_a_list_of_messages(tmp_path):
    source, roles = saved(tmp_path, max_position_embeddings=128), ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": role[:2]} for role in roles]
    tokenizer, model = AutoTokenizer.from_pretrained(source), ghostprefix.load(source)
    ids = torch.tensor([Encoder(tokenizer).started(render_chat(tokenizer, messages, add_generation_prompt=True))])
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, -6:], skip_special_tokens=True)
    assert ghostprefix.generate(source, messages, max_new_tokens=6) == expected
    for wrong, options, cause in (
        (messages[:3], {}, "nothing to answer"),
        (messages, {"system": "Hi"}, "a second one"),
        (["Hello"], {}, "list of messages"),
        ([{"role": "user"}], {}, "must be a text"),
        (messages[1:3] * 20 + messages[3:], {}, "fills the context"),
    ):
        with pytest.raises(ValueError, match=cause):
            ghostprefix.generate(source, wrong, **options)


def test_streaming_decodes_a_few_tokens_at_a_time_and_splits_no_character(monkeypatch):
    tokenizer, text, pieces, sizes = zoo.byte_level_tokenizer(), "naïve 語 🙂, " * 30, [], []
    decode, streamer = tokenizer.decode, _Streamer(tokenizer, pieces.append)
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: sizes.append(len(ids)) or decode(ids, **options))
    for token in (5, *tokenizer.encode(text, add_special_tokens=False)):
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert "".join(pieces) == text and max(sizes) < 20


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("short"), attention_bias=True, max_position_embeddings=16)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "min_p": 0.01, "num_return_sequences": 2},
        {"cache_implementation": "static"},
        {"use_cache": False},
    ],
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_loaded_models_own_generate_slides_on_a_padded_batch(short, options, attention):
    model, ids = ghostprefix.load(short, window=WINDOW, attn_implementation=attention), tokens(2, 20)
    mask, lengths = torch.tensor([[1] * 20, [0] * 17 + [1] * 3]), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    wanted = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(ids, attention_mask=mask, **wanted, **options)
    for row, padding in ((0, 0), (-1, 17)):
        expected = by_the_formula(short, output.sequences[row][None, padding:-1], 1)[0, -12:]
        assert error(torch.stack(output.logits, 1)[row], expected) <= TOLERANCE
    assert max(lengths) == WINDOW and {x.keys.shape[2] for x in output[cache_name_of(model)].layers} == {WINDOW - 1}


def test_beams_and_embeddings_slide_too(short):
    model, ids = ghostprefix.load(short, window=WINDOW), tokens(1, 20)
    wanted = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_scores": True, "length_penalty": 0.0}
    beams = model.generate(ids, num_beams=3, **wanted)
    chances = by_the_formula(short, beams.sequences[:, :-1], 1)[0, -12:].log_softmax(-1)
    assert error(beams.sequences_scores, chances.gather(1, beams.sequences[0, -12:, None]).sum()[None]) <= TOLERANCE
    by_embeddings = model.generate(inputs_embeds=model.get_input_embeddings()(ids), max_new_tokens=8)
    assert by_embeddings.equal(model.generate(ids, max_new_tokens=8)[:, 20:])


@needs_sinks  # an earlier sliding cache cannot roll back
def test_prompt_lookup_and_an_assistant_slide_too(short):
    model, ids = ghostprefix.load(short, window=WINDOW), tokens(1, 5).repeat(1, 2)
    for options in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": ghostprefix.load(short, window=3)}):
        assert model.generate(ids, max_new_tokens=20, **options).equal(model.generate(ids, max_new_tokens=20))


@pytest.mark.parametrize("options", [{"repetition_penalty": 2.0}, {"no_repeat_ngram_size": 1}])
def test_repetition_is_counted_within_the_window(short, options):
    model, ids = ghostprefix.load(short, window=WINDOW), torch.arange(10, 50).view(2, 20)
    mask = torch.tensor([[1] * 20, [0] + [1] * 19])
    wanted = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    output = model.generate(ids, attention_mask=mask, **wanted, **options)
    assert (output.scores[0] != output.logits[0]).nonzero()[:, 1].tolist() == ids[:, -WINDOW:].flatten().tolist()


def test_a_pipeline_goes_on_past_the_context(short):
    writer = pipeline("text-generation", ghostprefix.load(short, window=WINDOW), tokenizer=str(short))
    text = writer(PROMPT, max_new_tokens=30, do_sample=False, clean_up_tokenization_spaces=False)[0]["generated_text"]
    assert text == PROMPT + ghostprefix.generate(short, PROMPT, window=WINDOW, max_new_tokens=30)


def test_any_call_has_the_window_until_unwrap_and_copies_have_it_too(short):
    model, ids = ghostprefix.load(short, window=WINDOW), tokens(2, 14)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert error(each(ids).logits, by_the_formula(short, ids, 1)) <= TOLERANCE
        assert each._get_logits_processor.model() is each
    assert ghostprefix.verify(model).passed
    with ghostprefix.disabled(model):
        assert error(model(ids).logits, by_the_formula(short, ids, 0)) <= TOLERANCE
    assert error(ghostprefix.unwrap(model)(ids).logits, by_the_formula(short, ids, 0, 14)) <= TOLERANCE


def test_a_refit_for_a_window_is_saved_so_that_it_reads_no_long_text_without_one(sunk, tmp_path):
    model, ids = AutoModelForCausalLM.from_pretrained(sunk), tokens(1, 40)
    assert ghostprefix.refit(model, AutoTokenizer.from_pretrained(sunk), window=16)["kept"]
    model.save_pretrained(tmp_path)
    for folder in (sunk, tmp_path):
        assert error(ghostprefix.load(folder, window=16)(ids).logits, model(ids).logits) <= TOLERANCE
    with pytest.raises(ValueError, match="with a `window`"):
        ghostprefix.load(tmp_path)(ids)
    with pytest.raises(ValueError, match="over the `max_length`"):
        ghostprefix.load(tmp_path, window=17)


def test_a_window_that_would_be_wrong_is_refused(short, tmp_path, monkeypatch):
    ghostprefix.export(saved(tmp_path / "a"), tmp_path / "token")
    with pytest.raises(ghostprefix.UnsupportedModelError, match="would slide out"):
        ghostprefix.load(tmp_path / "token", window=WINDOW)
    with pytest.raises(ValueError, match="2 or more"):
        ghostprefix.load(short, window=0)
    model = ghostprefix.load(short, window=WINDOW)
    monkeypatch.setattr("ghostprefix.ghost.transformers.window.LONGEST_TEXT", 10)
    with pytest.raises(ValueError, match="a text ends at 10 tokens"):
        model.generate(tokens(1, 8), max_new_tokens=4)
    monkeypatch.setattr("ghostprefix.ghost.transformers.window.backend_of", lambda _: "flash_attention_2")
    with pytest.raises(ghostprefix.UnsupportedModelError, match="needs a dense mask"):
        model(tokens(1, 8))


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
        require_window_support(model, 3)
    except ghostprefix.UnsupportedModelError:
        return
    unlimited, cache = ghostprefix.wrap(model)(ids, use_cache=False).logits, DynamicCache(config=model.config)
    set_window(model, 3)
    at_once, forgetful = (model(x, use_cache=False).logits for x in (ids, ids[:, 4:]))
    pieces = [model(x, use_cache=True, **{cache_name_of(model): cache}).logits for x in ids.split([7, 1, 15, 1], 1)]
    output = model.generate(ids[:, :20], max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    assert error(output.logits[-1], model(output.sequences[:, :-1], use_cache=False).logits[:, -1]) <= TOLERANCE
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
