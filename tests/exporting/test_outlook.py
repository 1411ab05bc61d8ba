"""What is said of a model's exports beforehand is what `export` then does."""

import shlex

import pytest

import ghostprefix
from ghostprefix.training.next_steps import next_steps
from tests import refits, zoo

pytestmark = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="--sinks needs transformers 5")


def saved(path, model_type, *, is_refitted):
    sizes = {name: 384 for name in zoo.config_fields(model_type) if "vocab_size" in name}
    model = ghostprefix.wrap(zoo.tiny(model_type, **sizes).float())
    try:
        (refits.refitted(model) if is_refitted else model).save_pretrained(path)
    except ghostprefix.UnsupportedModelError:
        pytest.skip("it takes no refit")
    zoo.byte_level_tokenizer().save_pretrained(path)
    return path


@pytest.mark.parametrize("is_refitted", [False, True])
@pytest.mark.parametrize("model_type", zoo.first(["olmo"], zoo.EXACT_DECODERS))
def test_the_next_steps_name_an_export_exactly_if_one_works(cli, tmp_path, model_type, is_refitted):
    source = saved(tmp_path / "a", model_type, is_refitted=is_refitted)
    steps = dict(line.split(":") for line in next_steps(str(source), trust_remote_code=False).splitlines()[1:])
    if "To export it" in steps:
        cli(*shlex.split(steps["To export it"])[1:])
    else:
        for options in ((), ("--sinks",)):
            cli("export", source, "-o", tmp_path / "b", *options, status=2)


@pytest.mark.parametrize(("model_type", "helps"), [("olmo2", True), ("gemma3_text", False)])
def test_no_refit_is_advised_only_where_it_gives_an_export(cli, tmp_path, model_type, helps):
    said = cli("export", saved(tmp_path / "a", model_type, is_refitted=True), "-o", tmp_path / "b", status=2).stderr
    assert "a bias at a norm" in said and ("--no-refit" in said) == helps


@pytest.mark.parametrize(("model_type", "lacking"), [("gpt2", "To export it"), ("mixtral", "To run it in int8")])
def test_finetune_says_before_it_trains_that_there_will_be_no_export(cli, text_file, tmp_path, model_type, lacking):
    pytest.importorskip("accelerate")
    short = "--steps", 1, "--seq-len", 16, "--eval-tokens", 16
    done = cli(
        "finetune", saved(tmp_path / "a", model_type, is_refitted=False), text_file, "-o", tmp_path / "b", *short
    )
    assert ("no stock export" in done.stderr.partition("step 1/1")[0]) == (model_type == "gpt2")
    assert [step for step in ("To export it", "To run it in int8") if step not in done.stdout] == [lacking]
