"""What we save gives its source's ids, in transformers and by the int8 card's own lines."""

import json
import re

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

import ghostprefix
from ghostprefix.generating.generate import Speaker
from ghostprefix.options import Generate
from ghostprefix.saving import portable
from tests import refits, zoo

SMALL = {"tokens": 256, "eval_tokens": 64, "seq_len": 32}
AFTER_A_SPECIAL_TOKEN = "<s>The name</s>is bound"
needs_transformers_5 = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="quantize and --sinks need transformers 5")


def like_llama_2(folder, **settings):
    tokenizer = zoo.sentencepiece_tokenizer(folder)
    config = json.loads((path := folder / "tokenizer_config.json").read_text()) | {"add_bos_token": True} | settings
    path.write_text(json.dumps(config))
    zoo.tiny("llama", vocab_size=len(tokenizer), max_position_embeddings=4096).float().save_pretrained(folder)
    return folder


def like_llama_3(folder):
    tokenizer = zoo.byte_level_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.chat_template = "{{ bos_token }}" + zoo.CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    zoo.tiny("llama", vocab_size=len(tokenizer), max_position_embeddings=131072).float().save_pretrained(folder)
    return folder


@needs_transformers_5
@pytest.mark.parametrize("like", [like_llama_2, like_llama_3])
def test_the_card_runs_as_printed_on_the_ids_that_the_source_reads(like, tmp_path, text_file, monkeypatch):
    pytest.importorskip("onnxruntime_genai")
    monkeypatch.setattr("ghostprefix.quantizing.calibration.STEPS", 1)
    ghostprefix.quantize(source := like(tmp_path / "source"), tmp_path / "out", data=text_file, **SMALL)
    monkeypatch.chdir(tmp_path / "out")
    prompt, chat = {}, {}
    programs = re.findall(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text("utf-8"), re.DOTALL)
    for program, names in zip(programs, (prompt, chat), strict=True):
        exec(program, names)
        assert names["params"].get_search_options()["max_length"] <= 1024
    tokenizer, speaker = (
        AutoTokenizer.from_pretrained(source),
        Speaker(Generate(source, "", chat=True)),
    )
    assert prompt["ids"] == tokenizer("Once upon a time")["input_ids"] and prompt["ids"][0] == tokenizer.bos_token_id
    assert len(chat["messages"]) == 4 and chat["ids"] == speaker.chat.ids_of(chat["messages"][:3])
    assert json.loads((tmp_path / "out/genai_config.json").read_text())["search"]["max_length"] <= 2048


@pytest.mark.parametrize(
    "way", zoo.first(["finetune", "merge"], ["finetune", "merge", "sinks", "handover", "quantize"], pytest.mark.slow)
)
def test_a_legacy_tokenizer_stays_one(way, tmp_path, text_file):
    if zoo.IS_TRANSFORMERS_4 and way in ("sinks", "quantize"):
        pytest.skip("it needs transformers 5")
    source, out = like_llama_2(tmp_path / "source", legacy=True), tmp_path / "out"
    if way in ("finetune", "handover"):
        getattr(ghostprefix, way)(source, out, data=text_file, steps=1, seq_len=32, eval_tokens=64)
    elif way == "quantize":
        ghostprefix.quantize(source, out, data=text_file, **SMALL)
    else:
        refits.export_as_it_is(source, out, **{way: True})
    ids = [AutoTokenizer.from_pretrained(each)(AFTER_A_SPECIAL_TOKEN)["input_ids"] for each in (source, out)]
    modern = AutoTokenizer.from_pretrained(like_llama_2(tmp_path / "modern", legacy=False))
    assert ids[0] == ids[1] != modern(AFTER_A_SPECIAL_TOKEN)["input_ids"]


@needs_transformers_5
def test_a_tokenizer_that_cannot_be_saved_is_refused_before_training(tmp_path, text_file, monkeypatch, no_weights):
    monkeypatch.setattr(portable, "keep_tokenizer_settings", lambda tokenizer: tokenizer)
    with pytest.raises(ghostprefix.UnsupportedModelError, match="splits text differently"):
        ghostprefix.finetune(like_llama_2(tmp_path / "source", legacy=True), tmp_path / "out", data=text_file)
