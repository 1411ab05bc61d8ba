"""A word in `--config` means what it means on the command line, and the command line wins."""

import shlex

import pytest

pytest.importorskip("accelerate")


@pytest.fixture
def arguments(cli, tmp_path, monkeypatch):
    """Returns what the recipe is called with."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")

    class Called(BaseException):
        pass

    def stop(*_, **given):
        raise Called(given)

    def run(flags="", config=None, command="finetune", encoding="utf-8"):
        monkeypatch.setattr(f"ghostprefix.{command}", stop)
        (tmp_path / "config").write_text(config or "", encoding=encoding)
        with pytest.raises(Called) as call:
            cli(command, *["model", "data"] * (command == "finetune"), *shlex.split(flags), "--config", "config")
        return call.value.args[0]

    return run


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("steps: 0100\noutput_dir: 1.10", "--steps 100 -o 1.10"),
        ("output_dir: ~/runs/first", "-o /home/me/runs/first"),
        ('{\n\t"steps": 2,\n\t"lr": 1e-05\n}', "--steps 2 --lr 1e-5"),
        ("n: [0, 1]", "--n 0,1"),
        ("steps: 2\nset:\nlr:", "--steps 2"),
        ("text_column: no\nrevision: 1e3", "--text-column no --revision 1e3"),
        ("no-ghost: true\nlora: yes\nno_refit: true", "--no-ghost --lora --no-refit"),
        ("no-ghost: false\nlora: false\nrefit: false", "--no-refit"),
        ("set: {a: 1e-2, eval_strategy: no, b: no, c: [q, v], d: {e: 1}, f: null}", """--set a=0.01 --set b=false
         --set eval_strategy=no --set 'c=["q","v"]' --set 'd={"e":1}' --set f=null"""),
        ("set:\n  <<: {a: 1, b: 2}\n  b: 3", "--set a=1 --set b=3"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_same_words_mean_the_same(arguments, config, flags, encoding):
    assert arguments(config=config, encoding=encoding) == arguments(flags) != arguments()


def test_a_list_repeats_an_option_that_may_be_repeated(arguments):
    filed = arguments("-o a", "also: [2, learned, [0, 1]]", "experiment")
    assert filed == arguments("-o a --also 2 --also learned --also 0,1", command="experiment")


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("set: {max_steps: 3}", "--steps 1"),
        ("set: {num_train_epochs: 3}", "--steps 1"),
        ("steps: 3", "--set max_steps=1"),
        ("steps: 3", "--set num_train_epochs=1"),
        ("lr: 1\nseed: 5\nset: {per_device_train_batch_size: 8}", "--set learning_rate=2 --set seed=1 --batch-size 1"),
    ],
)
def test_the_command_line_wins_however_either_says_it(arguments, config, flags):
    assert arguments(flags, config) == arguments(flags)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("set: {a: 1}\nsteps: 2\nset: {b: 2}", "'set' stands twice, the second time in line 3"),
        ("seq_len: 8\nseq-len: 16", "'seq-len' stands twice"),
        ('{"set": {"a": 1, "a": 2}}', "'a' stands twice"),
        ("refit: true\nno-refit: true", "another key has set"),
        ("steps: [1, 2]", "takes one value"),
        ("- steps", "must map"),
        ("step: 3", "Did you mean steps?"),
    ],
)
def test_a_bad_file_is_named(cli, tmp_path, config, cause):
    (file := tmp_path / "config.yaml").write_text(config)
    assert cause in cli("finetune", "--config", file, status=2).stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("n: " + "[" * 2000 + "]" * 2000, "10 levels"),
        ("n: &a [*a]", "refers to itself"),
        ("set: &a {b: *a}", "refers to itself"),
        ("n: [&a0 [1], " + ", ".join(f"&a{i} [*a{i - 1}, *a{i - 1}]" for i in range(1, 30)) + "]", "10 aliases"),
        ("steps: 1" + " " * 32_768, "32,768 bytes"),
    ],
    ids=["deep", "cycle", "cycle in set", "aliases", "large"],
)
def test_a_file_past_the_limits_is_refused(cli, tmp_path, config, cause):
    (file := tmp_path / "config.yaml").write_text(config)
    assert cause in cli("finetune", "--config", file, status=2).stderr
