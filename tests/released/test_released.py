import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ghostprefix
from tests.oracle import TOLERANCE, error
from tests.released import surface
from tests.released.folders import restored

pytest.importorskip("peft")
pytest.importorskip("matplotlib")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def pinned(request, tmp_path, monkeypatch):
    """Works in a copy of the release's folder."""
    monkeypatch.chdir(restored(request.param.name, tmp_path / "released"))
    return json.loads(Path("pinned.json").read_text())


def require_its_transformers(pinned):
    if transformers.__version__.partition(".")[0] != pinned["transformers"].partition(".")[0]:
        pytest.skip(f"holds objects and tokenizers of transformers {pinned['transformers']}")


def assert_gives_its_logits(model, name):
    logits = load_file("logits.safetensors")
    ids = torch.cat([torch.tensor([[300]]), logits["ids"]], 1) if name == "export" else logits["ids"]
    assert ghostprefix.is_wrapped(model)
    assert error(model(input_ids=ids).logits, logits[name]) <= TOLERANCE


MODELS = """checkpoint adapter adapter-added-later export sinks finetune lora handover by-layer learned learned-adapter
learned-sinks""".split()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_opens_and_survives_being_saved_again(pinned, name):
    if not Path(name).exists():
        pytest.skip("that release had no such folder")
    if name in (
        "lora",
        "sinks",
        "learned-sinks",
    ):  # an adapter's tokenizer is read with it, and sinks need their architecture
        require_its_transformers(pinned)
    assert_gives_its_logits(model := ghostprefix.load(name), name)
    model.save_pretrained("again")
    assert_gives_its_logits(ghostprefix.load("again"), name)


@pytest.mark.parametrize("name", ["checkpoint", "export", "learned"])
def test_a_pickle_runs_and_saves(pinned, name):
    if not Path(f"{name}.pickle").exists():
        pytest.skip("that release had no such pickle")
    require_its_transformers(pinned)
    assert_gives_its_logits(model := torch.load(f"{name}.pickle", weights_only=False), name)
    model.save_pretrained("again")
    assert_gives_its_logits(ghostprefix.load("again"), name)
    assert not ghostprefix.is_wrapped(ghostprefix.unwrap(model))


@pytest.mark.parametrize("name", ["finetune", "lora", "handover", "experiment"])
def test_a_finished_run_is_reported_and_left_alone(pinned, cli, name):
    require_its_transformers(pinned)
    before = {file: file.read_bytes() for file in Path(name).rglob("*") if file.is_file()}
    printed = cli(*pinned["runs"][name].split(), "-o", name, "--resume", "--json").stdout
    stored = json.loads(before[Path(name, "ghostprefix_run.json")])["result"]
    assert {key: json.loads(printed)[key] for key in stored} == stored
    assert "perplexity" in cli(*pinned["runs"][name].split(), "-o", name, "--resume").stdout
    assert {file: file.read_bytes() for file in Path(name).rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("name", ["finetune", "lora", "handover", "experiment"])
def test_an_interrupted_run_resumes_to_the_weights_that_its_release_reached(pinned, cli, name):
    require_its_transformers(pinned)
    assert "Resuming from" in cli(*pinned["runs"][name].split(), "-o", f"{name}-interrupted", "--resume").stderr
    expected = {file.relative_to(name): load_file(file) for file in Path(name).rglob("*model.safetensors")}
    actual = {file: load_file(f"{name}-interrupted" / file) for file in expected}
    assert expected and error(actual, expected) <= 1e-4  # another processor rounds differently, and Adam magnifies it


def test_an_int8_folder_writes_what_it_did(pinned):
    if not Path("int8").exists():
        pytest.skip("that release had no such folder")
    require_its_transformers(pinned)
    assert ghostprefix.generate("int8", "The tide", max_new_tokens=2) == Path("int8.txt").read_text(encoding="utf-8")


def test_all_that_was_offered_still_is(pinned):
    require_its_transformers(pinned)
    newer = [
        name for name in surface.PRINTING_JSON if not any(f"`{name}` prints" in fact for fact in pinned["surface"])
    ]
    documented = {fact for fact in pinned["surface"] if not re.fullmatch(r"ghostprefix\.\w+\.\w+", fact)}
    documented -= {"quantize has the default activations='all'"}  # CHANGELOG.md has the step
    assert sorted(documented - set(surface.surface("scratch", left_out=newer))) == []
