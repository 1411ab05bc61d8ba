import json
import shutil

import pytest

from ghostprefix.cli.terminal import main

ESCAPE = "\x1b]0;owned\x07"


@pytest.fixture
def model(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def assert_escaped(result):
    assert "\x1b" not in result.output and "\x07" not in result.output and "owned" in result.output


def test_the_help_is_in_whole_sentences(cli):
    summaries = cli("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert len(summaries) == len(main.commands) and not [line for line in summaries if line.endswith("...")]
    for option in (
        option for command in main.commands.values() for option in command.params if hasattr(option, "help")
    ):
        if option.param_type_name == "option":
            assert option.help[0].isupper() and option.help.partition("  [")[0].endswith("."), option.name


def test_escapes_in_a_name_a_type_and_a_note(cli, model, tmp_path):
    (data := tmp_path / f"{ESCAPE}.txt").write_text("Some words.")
    assert_escaped(cli("finetune", model, data, "--dry-run"))
    assert_escaped(cli("outliers", model, "--data", data))
    assert_escaped(cli("verify", model, ESCAPE, status=2))
    (model / "config.json").write_text(json.dumps({"model_type": ESCAPE}))
    assert_escaped(cli("verify", model, status=2))


@pytest.mark.parametrize("fault", [f"raise_exception('{ESCAPE}')", "'{owned}'.format()"])
@pytest.mark.parametrize("command", ["generate {} Hi --chat", "export {} -o out", "finetune {} a.jsonl --dry-run"])
def test_a_chat_template_that_raises(cli, model, tmp_path, monkeypatch, command, fault):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"instruction": "Hi", "output": "Hello"}')
    (model / "chat_template.jinja").write_text("{{ " + fault + " }}")
    result = cli(*command.format("model").split(), status=2)
    assert "chat template refuses" in result.stderr
    assert_escaped(result)


@pytest.mark.parametrize("command", ["generate {}", "generate {} Hi --system", "attention {}", "verify {} --text"])
def test_an_argument_that_is_not_utf_8(cli, folder, command):
    assert "not UTF-8 text, at character 4" in cli(*command.format(folder).split(), "caf\udce9", status=2).stderr


def test_extreme_numbers_work(cli, folder):
    reply = ["generate", folder, "Hi", "--max-new-tokens", 3]
    assert cli(*reply, "--temperature", 1e-45).stdout == cli(*reply).stdout
    assert cli("verify", folder, "--n", "1e6").stdout.endswith("PASSED\n")


def test_a_lora_that_starts_from_the_bases_weights(cli, folder, text_file, tmp_path):
    pytest.importorskip("peft")
    options = ["-o", tmp_path, "--lora", "--set", "lora.init_lora_weights=pissa"]
    assert "would reload as another model" in cli("finetune", folder, text_file, *options, status=2).stderr


@pytest.mark.parametrize("what", ["TemporaryFile", "TemporaryDirectory"])
def test_a_full_temporary_folder(cli, folder, text_file, tmp_path, monkeypatch, what):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(f"tempfile.{what}", full)
    message = cli("finetune", folder, text_file, "-o", tmp_path / "out", status=2).stderr
    assert "temporary folder" in message and "No space left" in message
