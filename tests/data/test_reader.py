import csv
import datetime
import gzip
import io
import json
import re

import pytest

from ghostprefix.data import files
from ghostprefix.data import messages as fields
from ghostprefix.data.documents import Chat, Exchange
from ghostprefix.data.reader import Reader
from ghostprefix.errors import InputError
from ghostprefix.options import Reading

TEXTS = ["Plain.", 'With "quotes", commas; and\ttabs', "Two\nlines", "Ünï 日本語 🙂", "=1+1", "007", "NA"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def delimited(delimiter=",", header=("id", "text")):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, column=None, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Reader(tmp_path / name, Reading(text_column=column, **options))

    return read


def texts(reader):
    return ["".join(document.pieces) for document in reader]


FILES = {
    "lines.jsonl": JSONL,
    "LINES.JSONL": JSONL.replace('"text"', '" Text"'),
    "lines.json": JSONL.replace("\n", "\n\n"),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "strings.json": json.dumps(TEXTS),
    "enveloped.json": json.dumps({"version": 1, "data": ROWS}),
    "commas.csv": delimited(),
    "semicolons.CSV": delimited(";", ("ID", "TEXT")),
    "tabs.tsv": delimited("\t"),
    "titled.csv": "My text, as exported\n,\n" + delimited() + "\n,\n",
    "excel.csv": "sep=;\n" + delimited(";"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(read, name, encoding, newline):
    assert texts(read(name, FILES[name].replace("\n", newline).encode(encoding))) == TEXTS


def test_gzip_and_bare_quotation_marks_in_tsv(read):
    assert texts(read("a.jsonl.gz", gzip.compress(JSONL.encode()))) == TEXTS
    assert texts(read("a.tsv", 'text\n"Well," she said\n5" nail\n')) == ['"Well," she said', '5" nail']


def test_a_space_after_each_comma(read):
    assert texts(read("a.csv", 'id, text\n1, "a, b"\n2, c\n')) == ["a, b", "c"]


def test_json_that_spans_many_reads(read):
    rows = [{"text": "é\\" * (index * 977), "flag": True} for index in range(1, 40)]
    assert texts(read("a.json", json.dumps(rows))) == [row["text"] for row in rows]


def test_parquet_and_hub(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    assert texts(Reader(str(tmp_path / "a.parquet"))) == TEXTS
    load, asked = datasets.load_dataset, []

    def from_disk(name, subset, *, split, streaming):
        asked.append((name, subset, split))
        return load(str(tmp_path), split="train", streaming=streaming)

    monkeypatch.setattr(datasets, "load_dataset", from_disk)
    assert texts(Reader("some/set:part:test")) == TEXTS
    assert asked == [("some/set", "part", "test")]


def test_a_folder_is_read_in_order_and_counts_what_it_skips(read, tmp_path):
    (tmp_path / "b").mkdir()
    for name, content in {"c.py": "three", "b/z.md": "two", "a.txt": "one", ".x": "no", "e.txt": " \n"}.items():
        read(name, content)
    read("d.png", b"\x89PNG\0\0\0\rIHDR\0\0")
    reader = Reader(str(tmp_path))
    assert texts(reader) == ["one", "two", "three"]
    assert sorted(reader.notes.values()) == [1, 1, 1]


@pytest.mark.parametrize(
    "start", [b"\0\0\0 ftypisom\0\0\2\0isom", b"\0\0\1\0\1\0\x10\x10\0\0\0\0", b"B\0\0\0\0\0\0\0\0\0\0\0"]
)
def test_a_binary_file_that_starts_like_wide_text_is_still_binary(read, start):
    with pytest.raises(InputError, match="is not text"):
        list(read("a.bin", start))


def test_empty_rows_are_counted(read):
    reader = read("a.jsonl", '{"text": ""}\n{"text": null}\n{"text": "a"}\n{}\nnull')
    assert (texts(reader), reader.notes) == (["a"], {"empty rows skipped": 4})


def test_text_column(read):
    assert texts(read("a.csv", delimited(header=("text", "Body")), "body")) == TEXTS


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"Messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
    ],
)
def test_chats(read, row):
    [document] = read("a.jsonl", json.dumps(row))
    assert isinstance(document, Chat) and document.messages == CHAT


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [
        ({"prompt": "Hi", "completion": "Hello"}, "Hi", "Hello"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT[:1], CHAT[1:]),
        ({"prompt": CHAT[:1], "completion": json.dumps(CHAT[1:])}, CHAT[:1], CHAT[1:]),
        ({"instruction": "Hi", "input": None, "output": "Hello"}, CHAT[:1], CHAT[1:]),
        (
            {"instruction": "Say", "instances": [{"input": "Hi", "output": "Hello"}]},
            [{"role": "user", "content": "Say\n\nHi"}],
            CHAT[1:],
        ),
    ],
)
def test_prompts_and_instructions(read, row, prompt, completion):
    [document] = read("a.jsonl", json.dumps(row))
    assert isinstance(document, Exchange) and (document.prompt, document.completion) == (prompt, completion)


BAD = {
    "cut.jsonl": ('{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
    "number.jsonl": ('{"text": "a"}\n{"text": 7}', "line 2: 'text' must be text"),
    "unknown.jsonl": ('{"body": "a"}', "line 1: found no known columns among ['body']"),
    "inner.jsonl": ('{"id": 1, "turns": [{"said": "a"}]}', "line 1: found no known columns among ['id', 'turns']"),
    "enveloped.json": ('{"data": [{"body": "a"}]}', "line 1: found no known columns among ['body']"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: 'text' is not UTF-8 text"),
    "chat.jsonl": ('{"messages": [{"role": "user"}]}', "line 1: 'messages' must be a list of messages"),
    "role.jsonl": ('{"messages": [{"role": "usr", "content": "a"}]}', "line 1: the role 'usr' is not one of"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "line 1: this record is nested over"),
    "deeper.json": ("[" * 1_000_000, "line 1: this record is nested over"),
    "huge.jsonl": ('{"text": "' + "a" * files.MAX_RECORD + '"}', "line 1: this record is over the limit"),
    "huge.csv": ('text\n"' + "a\n" * files.MAX_RECORD, "line 2: this record is over the limit"),
    "ragged.csv": ('text\n"a\nb"\nc, d\n', "line 4: this row has 2 cells"),
    "open.csv": ('text\na\n"b\nc\n', "line 3: a quotation mark is not closed"),
    "twice.csv": ("text,Text\na,b\n", "line 2: two columns are named 'text'"),
    "headless.csv": ("a,b\n", "line 1: found no header"),
    "latin.txt": ("one\ncafé".encode("cp1252"), "line 2: byte 0xe9 is not UTF-8"),
}


@pytest.mark.parametrize("name", BAD)
def test_errors_name_the_file_the_line_and_the_cause(read, name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=re.escape(f"{name}, {message}")):
        list(read(name, content))


def test_a_missing_file_is_not_sought_on_the_hub():
    with pytest.raises(InputError, match="no file or folder"):
        list(Reader("data/train.jsonl"))


def test_an_encoding_is_named_by_the_error_and_then_read(read):
    content = "prompt;completion\nWhere is the café?;€ 2\n".encode("cp1252")
    with pytest.raises(InputError, match=r"line 2: .* --encoding cp1252"):
        list(read("a.csv", content))
    [document] = read("a.csv", content, encoding="cp1252")
    assert (document.prompt, document.completion) == ("Where is the café?", "€ 2")
    assert texts(read("a.txt", "日本語".encode("utf-16-le"), encoding="utf-16-le")) == ["日本語"]


def test_zstandard(read):
    assert texts(read("a.csv.zst", pytest.importorskip("pyzstd").compress(delimited().encode()))) == TEXTS
    with pytest.raises(InputError, match="cannot read"):
        list(read("a.txt.zst", b"not compressed at all"))


def test_excel(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    rows = [["My texts"], [], ["id", "Text"], *([index, text] for index, text in enumerate(TEXTS[:4])), [], [9, 42]]
    for row in rows:
        workbook.active.append(row)
    workbook.create_sheet("notes").append(["to do"])
    workbook.save(tmp_path / "a.xlsx")
    assert texts(reader := Reader(tmp_path / "a.xlsx")) == [*TEXTS[:4], "42"]
    assert reader.notes["sheets without known columns skipped"] == 1
    workbook.active.append([10, datetime.date(2020, 1, 2)])
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="sheet Sheet, row 10: 'text' must be text"):
        texts(Reader(tmp_path / "a.xlsx"))


def test_a_saved_data_set_and_rows_in_memory(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path)
    assert texts(Reader(tmp_path)) == texts(Reader(rows)) == texts(Reader(TEXTS)) == TEXTS
    assert texts(Reader(tmp_path / "test")) == TEXTS[:1]


def test_a_pdf_in_a_folder_is_skipped_and_counted(read, tmp_path):
    read("a.pdf", b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj")
    read("b.txt", "words")
    assert (texts(reader := Reader(tmp_path)), reader.notes) == (["words"], {"binary files skipped": 1})


def test_a_row_is_not_taken_for_the_header(read):
    table = "question,answer,type\nQ1,A1,math\nQ2,A2,text\nQ3,A3,code\n"
    reader = read("a.csv", table)
    assert [document.completion[0]["content"] for document in reader] == ["A1", "A2", "A3"]
    assert list(reader.unused) == ["type"]
    with pytest.raises(
        InputError, match=re.escape("line 3: this may be the header, or a row under the columns ['ask'")
    ):
        list(read("a.csv", table.replace("question", "ask")))


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c"\n', 3),
        ("a.tsv", 'id\ttext\n1\t"Hello"\n', 2),
        ("a.tsv", 'text\na\n"b" c\n', 3),
    ],
)
def test_a_quotation_mark_that_reads_two_ways_is_reported_with_its_line(read, name, content, line):
    texts(reader := read(name, content))
    assert [note for note in +reader.notes if "quotation marks" in note and note.endswith(f"{name}, line {line}")]


def test_a_list_inside_a_row_is_not_taken_for_the_rows(read):
    row = {"context": "Ada keeps the light.", "question": "Who keeps it?", "answers": [{"text": "Ada"}]}
    with pytest.raises(InputError, match=re.escape("['context', 'question', 'answers']")):
        list(read("a.jsonl", json.dumps(row)))


def test_the_work_on_nested_rows_is_linear(read, monkeypatch):
    calls, key_of = [], fields.key_of
    monkeypatch.setattr(fields, "key_of", lambda name: calls.append(name) or key_of(name))
    row = {f"key{index}": index for index in range(500)} | {"data": [{"text": "a"}] * 500}
    assert len(texts(read("a.json", json.dumps(row)))) == 500 and 500 <= len(calls) < 5 * 500
