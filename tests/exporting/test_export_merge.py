import json
import shlex

import pytest
from transformers import AutoModelForCausalLM

import ghostprefix
from ghostprefix.exporting import export as merge
from ghostprefix.ghost import learned_in
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

peft = pytest.importorskip("peft")
IDS = tokens(1, 7)


def adapter(folder, path, **ghost):
    base = ghostprefix.load(folder, **ghost) if ghost else AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    for log_n in learned_in(model).values():
        log_n.data.normal_()
    model.save_pretrained(path)
    return model


@pytest.mark.parametrize("ghost", zoo.few(3, [{"learn_n": True}, {"n": [0, 0.5]}, {}, {"n": 2}]), ids=str)
def test_it_is_the_source_in_its_own_architecture(folder, tmp_path, ghost):
    expected = adapter(folder, tmp_path / "adapter", **ghost)(IDS).logits
    assert ghostprefix.export(tmp_path / "adapter", tmp_path / "out", merge=True).passed
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(model).__name__ == "LlamaForCausalLM" and not list((tmp_path / "out").glob("adapter*"))
    assert error(model(IDS).logits, expected) <= TOLERANCE
    has_note = "needs ghostprefix" in (tmp_path / "out/README.md").read_text()
    assert ghostprefix.is_wrapped(model) == has_note == bool(ghost)
    assert error((ghostprefix.unwrap(model) if ghost else explicit(model))(IDS).logits, expected) > 1e-3


@pytest.mark.parametrize(
    "fault", [lambda model: model.unload(), lambda model: ghostprefix.unwrap(model.merge_and_unload())]
)
def test_a_merge_that_lost_the_adapter_or_the_ghost_does_not_appear(folder, tmp_path, monkeypatch, fault):
    adapter(folder, tmp_path / "adapter", n=1)
    monkeypatch.setattr(merge, "merged", fault)
    with pytest.raises(ghostprefix.UnsupportedModelError, match=r"as the source: logits .* FAIL"):
        ghostprefix.export(tmp_path / "adapter", tmp_path / "out", merge=True)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_the_commands_that_a_run_prints_work(cli, folder, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = ("--lora", "--no-refit", "--steps", 1, "--seq-len", 16, "--eval-tokens", 16)
    printed = cli("finetune", folder, text_file, "-o", "my run", *short).stdout
    steps = {line.partition(":")[0]: shlex.split(line.partition(":")[2]) for line in printed.splitlines()[-5:]}
    assert list(steps) == ["To chat", "To merge it", "To score it", "To export it", "To run it in int8"]
    for name in ("To chat", "To merge it"):
        cli(*steps[name][1:])
    assert "pretrained=my run-merged" in steps["To score it"] and "--trust_remote_code" in steps["To score it"]
    assert json.loads((tmp_path / "my run-merged/config.json").read_text())["ghostprefix"]["n"] == 1
