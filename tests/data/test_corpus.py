import json
import tracemalloc

import pytest
import torch

from ghostprefix.data.corpus import Corpus, collate
from ghostprefix.errors import InputError
from tests import zoo

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path):
    return zoo.byte_level_tokenizer() if request.param == "byte-level" else zoo.sentencepiece_tokenizer(tmp_path)


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(content, seq_len=64, **options):
        is_text = isinstance(content, str)
        path = tmp_path / ("a.txt" if is_text else "a.json")
        path.write_text(content if is_text else json.dumps(content), encoding="utf-8")
        return Corpus.read(str(path), tokenizer, seq_len, **options)

    return read


def all_ids(corpus):
    return torch.cat([row["input_ids"] for row in corpus]).tolist()


def test_a_long_text_gets_the_ids_it_would_get_in_one_piece(read, tokenizer):
    text = zoo.TEXT * 6
    expected = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert all_ids(read(text, seq_len=len(expected) // 7 + 2)) == expected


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


def test_what_is_split_or_dropped_is_counted(read):
    rows = [{"prompt": "word " * 40, "completion": "Hello"}]
    cut = read(rows, seq_len=16)
    dropped = cut.notes["tokens dropped in sequences with nothing to predict"]
    assert cut.notes["dialogues longer than a sequence, split"] == 1
    assert dropped > 0 and cut.tokens + dropped == read(rows, seq_len=1000).tokens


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
        Corpus.read(str(path), tokenizer, 256)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]
