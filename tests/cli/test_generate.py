import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.text import printable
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

    assert printed(tmp_path) == printed(folder, "--ghost") == reply(explicit(stock)) != reply(stock)
    assert printed(folder) == printed(tmp_path, "--no-ghost") == reply(stock)


@pytest.mark.parametrize(("prompt", "cause"), [("", "is empty"), ("z" * 300, "fills the context")])
def test_bad_prompts(cli, folder, prompt, cause):
    assert cause in cli("generate", folder, prompt, status=2).stderr
