import json
import tracemalloc

import pytest
import torch
from transformers import AutoTokenizer

from ghostprefix.data.corpus import Corpus, collate
from ghostprefix.errors import InputError
from tests import zoo

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path):
    return zoo.byte_level_tokenizer() if request.param == "byte-level" else zoo.sentencepiece_tokenizer(tmp_path)


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(content, seq_len=64, max_tokens=None, **options):
        is_text = isinstance(content, str)
        path = tmp_path / ("a.txt" if is_text else "a.json")
        path.write_text(content if is_text else json.dumps(content), encoding="utf-8")
        return Corpus(str(path), tokenizer, seq_len, max_tokens=max_tokens, **options)

    return read


def all_ids(corpus):
    return torch.cat([row["input_ids"] for row in corpus]).tolist()


def test_a_long_text_gets_the_ids_it_would_get_in_one_piece_and_each_sequence_its_bos(read, tokenizer):
    text, bos = zoo.TEXT * 6, tokenizer("")["input_ids"]
    expected = [*tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    rows = [row["input_ids"].tolist() for row in read(text, seq_len=len(expected) // 7 + 2)]
    assert [token for row in rows for token in row[len(bos) :]] == expected
    assert all(row[: len(bos)] == bos and len(row) == len(rows[0]) for row in rows[:-1]) and rows[-1][: len(bos)] == bos


def test_texts_are_joined_with_one_end_token_each(read, tokenizer):
    ids = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in ("one", "two")]
    assert all_ids(read(["one", "two"])) == ids[0] + ids[1]


def test_chats_follow_the_template_and_are_not_joined(read, tokenizer):
    corpus = read([{"messages": CHAT}] * 2)
    expected = tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert [row["labels"].tolist() for row in corpus] == [expected] * 2


@pytest.mark.parametrize("has_template", [True, False])
@pytest.mark.parametrize("row", [{"prompt": "Hi\n", "completion": "Hello"}, {"instruction": "Hi", "output": "Hello"}])
def test_only_the_completion_is_learned(read, tokenizer, row, has_template):
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    [example] = read([row])
    assert "Hi" in tokenizer.decode(example["input_ids"])
    assert tokenizer.decode(example["labels"][example["labels"] >= 0]) == "Hello</s>"


def test_a_long_prompt_keeps_its_end_and_what_is_cut_is_counted(read, tokenizer):
    rows = [{"prompt": "word " * 40 + "Why?\n", "completion": "Hello"}]
    cut, whole = read(rows, seq_len=16), read(rows, seq_len=1000)
    assert len(cut) == 1 and tokenizer.decode(all_ids(cut)).endswith("Why?\nHello</s>")
    assert cut.tokens + cut.notes["tokens cut from the starts of prompts"] == whole.tokens
    assert (
        read(rows, seq_len=cut.summary()["suggested_seq_len"]).tokens == whole.tokens
        and whole.summary()["suggested_seq_len"] is None
    )
    assert all_ids(cut)[: len(cut.cutter.start)] == tokenizer("")["input_ids"]


def test_a_long_answer_is_not_continued_without_its_question(read, tokenizer):
    corpus = read([{"instruction": "Count.", "output": "Step. " * 90}], seq_len=48)
    assert len(corpus) == 1 and "Count." in tokenizer.decode(all_ids(corpus))
    assert corpus.notes["tokens cut from the ends of answers"] > 90 and "--seq-len" in corpus.describe()


def test_a_completion_without_a_prompt_goes_on_in_the_next_sequence(read, tokenizer):
    corpus = read([{"prompt": "", "completion": "Step. " * 40}], seq_len=48)
    assert len(corpus) > 1 and tokenizer.decode(all_ids(corpus), skip_special_tokens=True).count("Step.") == 40


@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_long_chat_learns_each_answer_once_and_after_its_question(read, tokenizer, assistant_only):
    turns = [{"role": role, "content": f"{role[0]}{i}"} for i in range(9) for role in ("user", "assistant")]
    corpus = read([{"messages": turns}], seq_len=64, assistant_only=assistant_only)
    learned = [tokenizer.decode(row["labels"][row["labels"] >= 0]) for row in corpus]
    for index in range(9):
        [row] = [row for row, text in zip(corpus, learned, strict=True) if f"a{index}</s>" in text]
        assert f"u{index}" in tokenizer.decode(row["input_ids"]) and len(row["input_ids"]) <= 64
    assert len(corpus) > 1


def test_what_is_held_out_grows_until_enough_of_it_is_scored(folder, caplog):
    rows = [{"prompt": "Is the name bound? " * 3, "completion": "no" if i >= 90 else "It is, " * 9} for i in range(100)]
    corpus = Corpus(rows, AutoTokenizer.from_pretrained(folder), 256)
    assert corpus.part(-5).scored_tokens < 30 < 100 <= corpus.split(200)[1].scored_tokens
    assert "says little" not in caplog.text
    assert len(corpus.part(60).split(9999)[1]) == 8 and "says little" in caplog.text


def test_a_stub_of_a_sequence_is_not_all_that_is_scored(read, caplog):
    length = read(zoo.TEXT[:600], seq_len=9999).tokens
    assert read(zoo.TEXT[:600], seq_len=length // 3).split(8192)[1].tokens >= length // 3
    assert read(zoo.TEXT[:600], seq_len=length - 3).split(8192)[1].tokens < 9 and "says little" in caplog.text


def test_a_chat_needs_a_template_and_a_corpus_needs_text(read, tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(InputError, match="line 1: this is a chat, and the model has no chat template"):
        read([{"messages": CHAT}])
    with pytest.raises(InputError, match="no text to use; empty rows skipped: 2"):
        read(["", " "])


def test_split_and_budget(read):
    corpus = read(zoo.TEXT)
    train, held_out = corpus.split(max_tokens=130)
    assert len(held_out) == 2 and all_ids(train) + all_ids(held_out) == all_ids(corpus)
    limited = read(zoo.TEXT, max_tokens=128)
    assert limited.is_partial and all_ids(limited) == all_ids(corpus)[:128]


def test_only_a_padded_batch_has_a_mask():
    long, short = ({"input_ids": torch.arange(n), "labels": torch.arange(n)} for n in (3, 2))
    assert "attention_mask" not in collate([long, long])
    batch = collate([long, short])
    assert (batch["attention_mask"][1].tolist(), batch["labels"][1].tolist()) == ([1, 1, 0], [0, 1, -100])


@pytest.mark.parametrize("suffix", ["txt", "json"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, suffix):
    tokenizer, peaks = zoo.byte_level_tokenizer(), []
    for copies in (12, 48):
        path = tmp_path / f"{copies}.{suffix}"
        path.write_text(json.dumps([zoo.TEXT] * copies))
        tracemalloc.start()
        Corpus(str(path), tokenizer, 256)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]
