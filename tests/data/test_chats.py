"""What a chat's columns and fields mean, and what a template makes of them."""

import json

import pytest

from ghostprefix.data.chat import CUT_BY_TEMPLATE
from ghostprefix.data.corpus import Corpus
from ghostprefix.data.messages import messages_in
from ghostprefix.errors import InputError
from tests import zoo

WITH_TOOLS = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# Each with what it learns of the answers "Ten." and "Two."
TEMPLATES = {
    "end tokens": (zoo.CHAT_TEMPLATE, "Ten.</s>Two.</s>"),
    "no generation prompt": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]\n"
        "{% else %}{{ m.content | trim }}\n</s>{% endif %}{% endfor %}",
        "Ten.\n</s>Two.\n</s>",
    ),
    "no end token": ("{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}", "Ten.\n\nTwo.\n\n"),
    "the last turn differs": (
        "{% for m in messages %}<s>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}[calm]{% endif %}"
        "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}",
        "Ten.</s>[calm]Two.</s>",
    ),
}
TOOL = {"name": "tide_at", "parameters": {"type": "object", "properties": {"harbour": {"type": "string"}}}}
CALL = {"name": "tide_at", "arguments": {"harbour": "Brixham"}}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


TWO_TURNS = [user("Legs?"), assistant("Ten."), user("Claws?"), assistant("Two.")]


@pytest.fixture(params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path):
    return zoo.byte_level_tokenizer() if request.param == "byte-level" else zoo.sentencepiece_tokenizer(tmp_path)


@pytest.fixture
def read(tokenizer):
    """The corpus, all of its text, and the text that is learned."""

    def read(rows, template=zoo.CHAT_TEMPLATE, **options):
        tokenizer.chat_template = template
        corpus = Corpus([rows] if isinstance(rows, dict) else rows, tokenizer, 512, **options)
        whole = "".join(tokenizer.decode(row["input_ids"]) for row in corpus)
        return corpus, whole, "".join(tokenizer.decode(row["labels"][row["labels"] >= 0]) for row in corpus)

    return read


@pytest.mark.parametrize("kind", TEMPLATES)
def test_assistant_only_learns_the_answers_and_their_end_tokens(read, tokenizer, kind):
    corpus, whole, learned = read({"messages": TWO_TURNS}, TEMPLATES[kind][0], assistant_only=True)
    assert learned == TEMPLATES[kind][1] and "Claws?" in whole
    assert corpus[0]["input_ids"][: len(corpus.cutter.start)].tolist() == tokenizer("")["input_ids"]


def test_an_answer_that_repeats_the_question_is_still_told_from_it(read):
    [row] = read({"messages": [user("user"), assistant("user")]}, assistant_only=True)[0]
    assert (row["labels"] >= 0).tolist() == sorted((row["labels"] >= 0).tolist()) and row["labels"][-2] >= 0


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": False}, {"masked": True}, {"loss_weight": 0}]
)
def test_an_answer_marked_as_bad_is_read_but_not_learned(read, mark):
    _, whole, learned = read({"messages": [user("Legs?"), assistant("Three.", **mark), *TWO_TURNS[2:]]})
    assert "Three." in whole and learned == "Two.</s>"


@pytest.mark.parametrize(
    ("column", "good", "bad"), [("label", True, False), ("kto_tag", "True", "False"), ("weight", 1, 0)]
)
def test_a_row_marked_as_bad_is_skipped_and_counted(read, column, good, bad):
    rows = [{"prompt": "Legs?\n", "completion": answer, column: mark} for answer, mark in (("Ten.", good), ("3.", bad))]
    corpus, _, learned = read(rows)
    assert (
        learned == "Ten.</s>" and corpus.summary()["notes"] == {"rows marked as bad skipped": 1} and not corpus.unused
    )


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Legs?"}], "chosen": {"from": "gpt", "value": "Ten."}},
        {"prompt": [user("Legs?")], "chosen": [assistant("Ten.")]},
        {"prompt": "Legs?", "chosen": TWO_TURNS[:2], "messages": TWO_TURNS[:2]},
        {"prompt": "Legs?\n", "chosen": "Ten."},
        {"instruction": "Legs?", "chosen": "Ten.", "output": "Three."},
    ],
)
def test_of_a_preference_pair_the_chosen_answer_is_learned(read, row):
    corpus, whole, learned = read(row | {"rejected": "Three."})
    assert learned == "Ten.</s>" and "Legs?" in whole and "Three" not in whole
    assert "rejected" in corpus.unused and "DPO" in corpus.describe()


@pytest.mark.parametrize("history", [[["Legs?", "Ten."]], '[["Legs?", "Ten."]]', TWO_TURNS[:2]])
def test_history_is_in_the_prompt(read, history):
    _, whole, learned = read({"instruction": "Claws?", "output": "Two.", "history": history})
    assert whole == read({"messages": TWO_TURNS})[1] and learned == "Two.</s>"


@pytest.mark.parametrize(
    "call",
    [
        assistant(None, tool_calls=[{"type": "function", "function": CALL}]),
        assistant(None, tool_calls=[{"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]),
        assistant(None, function_call=CALL),
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
@pytest.mark.parametrize("tools", [[{"type": "function", "function": TOOL}], json.dumps([TOOL])])
def test_tool_calls_arrive_as_they_were_written(read, call, tools):
    row = {"tools": tools, "messages": [user("Tide?"), call, {"from": "observation", "value": "4 m"}, assistant("In.")]}
    _, whole, learned = read(row, WITH_TOOLS, assistant_only=True)
    assert learned == 'tide_at({"harbour": "Brixham"})</s>In.</s>'
    assert json.dumps([{"type": "function", "function": TOOL}]) in whole and "tool\n4 m" in whole


def test_a_columnar_file_does_not_give_one_call_the_arguments_of_another(read, tmp_path):
    other = {"name": "wind_at", "arguments": {"cape": "Wrath"}}
    rows = [{"messages": [user("?"), assistant("", tool_calls=[{"function": call}])]} for call in (CALL, other)]
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", WITH_TOOLS)[1] == read(rows, WITH_TOOLS)[1]


def test_a_template_that_wants_arguments_as_text_gets_them(read):
    row = {"messages": [user("Tide?"), assistant("", tool_calls=[CALL])]}
    joining = WITH_TOOLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert read(row, joining)[1] == read(row, WITH_TOOLS)[1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": TWO_TURNS, "tools": [TOOL]}, "cannot show the tools"),
        ({"messages": [user("Tide?"), assistant(None, tool_calls=[CALL])]}, "cannot show tool calls"),
        ({"messages": [user("?"), assistant(None, tool_calls=[CALL | {"arguments": "{"}])]}, "not valid JSON"),
        ({"messages": [user("?"), assistant("Ten.", weight=0.5)]}, "only 0 and 1"),
        ({"messages": TWO_TURNS, "label": 0}, "may mark a bad answer"),
        ({"messages": TWO_TURNS, "images": ["crab.png"]}, "cannot be learned from text alone"),
        ({"messages": [user([{"type": "image"}]), assistant("A crab.")]}, "only text can be learned"),
        ({"chosen": "Ten.", "rejected": "Three."}, "DPOTrainer"),
        ({"instruction": " ", "output": "Ten."}, "answers without a question skipped: 1"),
        ({"messages": TWO_TURNS[:1]}, "chats with no answer to learn skipped: 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused(read, row, cause):
    with pytest.raises(InputError, match=cause):
        read(row)


def test_what_the_template_drops_is_counted_or_refused(read):
    cutting = zoo.CHAT_TEMPLATE.replace("m['content']", "m['content'].split('</think>')[-1]")
    assert read({"instruction": "Legs?", "output": "<think>Eight and two.</think>Ten."}, cutting)[0].summary()[
        "notes"
    ] == {CUT_BY_TEMPLATE: 1}
    assert read({"messages": [user("Legs?"), assistant("Ten.", reasoning_content="Hm.")]})[0].summary()["notes"] == {
        CUT_BY_TEMPLATE: 1
    }
    skipping = zoo.CHAT_TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    assert read({"system": "Ten", "messages": TWO_TURNS}, skipping)[0].summary()["notes"] == {CUT_BY_TEMPLATE: 1}
    with pytest.raises(InputError, match="cannot show the tool's message"):
        read({"messages": [user("Tide?"), {"role": "tool", "content": "4"}, assistant("4")]}, skipping)


def test_every_column_and_field_that_is_not_used_is_named(read):
    parts = [{"type": "text", "value": "Legs?"}]
    corpus, whole, _ = read({"id": 7, "label": "sea", "empty": "", "messages": [user(parts, name="Ada"), TWO_TURNS[1]]})
    assert "Legs?" in whole and "not used: id, label, name (in messages)" in corpus.describe()


def test_an_unknown_mark_on_a_turn_is_refused_and_a_note_is_not():
    turn = {"role": "assistant", "content": "Hi"}
    assert messages_in("row 1", "messages", [turn | {"training_set": "web"}])
    with pytest.raises(InputError, match="'train_on_turn' may say whether to learn it"):
        messages_in("row 1", "messages", [turn | {"train_on_turn": False}])


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_long_chat_is_rendered_no_more_often_than_a_short_one(read, tokenizer, monkeypatch, kind):
    calls, apply = [], tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or apply(*a, **k))
    counts = []
    for rounds in (2, 20):
        calls.clear()
        learned = read(
            {"system": "Be brief.", "messages": TWO_TURNS * rounds}, TEMPLATES[kind][0], assistant_only=True
        )[2]
        assert learned.count("Ten.") == learned.count("Two.") == rounds and "Legs" not in learned
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_answers_in_a_row_and_a_template_that_rewrites_questions_are_still_told_apart(read):
    chat = {"messages": [user(" Legs?"), assistant("Eight.", weight=0), assistant("Ten."), *TWO_TURNS[2:]]}
    for template in (zoo.CHAT_TEMPLATE, zoo.CHAT_TEMPLATE.replace("m['content']", "m['content'] | replace(' L', 'L')")):
        assert read(chat, template)[2] == "Ten.</s>Two.</s>"


def test_a_long_record_is_tokenized_in_pieces_to_the_same_ids(read, tokenizer, monkeypatch):
    rows = [{"messages": [user(zoo.TEXT[:300]), assistant(zoo.TEXT[300:600])] * 2}, {"text": zoo.TEXT[:900]}]
    whole, lengths, encode = read(rows, assistant_only=True)[0].digest, [], type(tokenizer).__call__
    monkeypatch.setattr("ghostprefix.data.encoding._LONGEST", 100)
    monkeypatch.setattr(type(tokenizer), "__call__", lambda s, x, **k: lengths.append(len(x)) or encode(s, x, **k))
    assert read(rows, assistant_only=True)[0].digest == whole and max(lengths) < 200
