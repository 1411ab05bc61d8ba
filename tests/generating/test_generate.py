import shutil

import pytest
from click.testing import CliRunner
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import ghostprefix
from ghostprefix.cli.terminal import main
from ghostprefix.output.text import printable
from tests.oracle import explicit


@pytest.mark.parametrize(("options", "text"), [((), "Names"), (("--chat",), "<s>user\nNames</s><s>assistant\n")])
def test_runs_as_saved_or_as_asked(cli, folder, tmp_path, options, text):
    tokenizer, stock = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ghostprefix.load(folder).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def reply(model):
        inputs = tokenizer(text, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return printable(tokenizer.decode(ids, skip_special_tokens=True)) + "\n"

    def printed(model, *more):
        return cli("generate", model, "Names", "--max-new-tokens", 20, *options, *more).stdout

    assert printed(tmp_path) == printed(folder, "--ghost", "--no-refit") == reply(explicit(stock)) != reply(stock)
    assert printed(folder) == printed(tmp_path, "--no-ghost") == reply(stock)


@pytest.mark.parametrize(("prompt", "cause"), [("", "is empty"), ("z" * 300, "fills the context")])
def test_bad_prompts(cli, folder, prompt, cause):
    assert cause in cli("generate", folder, prompt, status=2).stderr


def test_stop_strings_in_the_generation_config_are_obeyed(folder, tmp_path):
    whole = ghostprefix.generate(folder, "Names", max_new_tokens=20)
    stop = next(character for character in whole if character.isascii() and character.isalpha())
    (shutil.copytree(folder, tmp_path / "m") / "generation_config.json").write_text(f'{{"stop_strings": ["{stop}"]}}')
    cut = ghostprefix.generate(tmp_path / "m", "Names", max_new_tokens=20)
    assert stop in cut and whole.startswith(cut) and cut != whole


def test_without_a_prompt_it_chats_and_remembers(folder, monkeypatch):
    tokenizer, prompts, generate = AutoTokenizer.from_pretrained(folder), [], LlamaForCausalLM.generate

    def spy(model, input_ids, **options):
        prompts.append(tokenizer.decode(input_ids[0]))
        return generate(model, input_ids=input_ids, **options)

    monkeypatch.setattr(LlamaForCausalLM, "generate", spy)
    command = ["generate", str(folder), "--system", "Be brief.", "--max-new-tokens", "3"]
    result = CliRunner().invoke(main, command, input="One\n\nTwo\n" + "x" * 200 + "\n", catch_exceptions=False)
    assert prompts[0] == "<s>system\nBe brief.</s><s>user\nOne</s><s>assistant\n"
    assert prompts[1].startswith(prompts[0]) and prompts[1].endswith("</s><s>user\nTwo</s><s>assistant\n")
    assert "forgotten" in result.stderr and "One" not in prompts[2] and "Be brief." in prompts[2]
