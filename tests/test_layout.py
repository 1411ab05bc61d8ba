"""The rules of the package's layout, and what its front door offers."""

import ast
import inspect
from importlib.util import resolve_name
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import ghostprefix
from ghostprefix.cli.terminal import main

ROOT = Path(ghostprefix.__file__).parent
TREES = {
    file.relative_to(ROOT).with_suffix("").parts: ast.parse(file.read_text("utf-8")) for file in ROOT.rglob("*.py")
}
FREE = ("__init__", "__main__", "migrations")  # to import from any level
FEATURES = ("verification", "refitting", "measuring", "training", "exporting", "quantizing", "generating")
LEVELS = {"ghost": 0, "saving": 1, "data": 2, "running": 2, "loading": 2, "api": 3, "pretrained": 5, "cli": 5}
LEVELS |= dict.fromkeys(FEATURES, 4)


def imports():
    for parts, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((parts, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = ".".join(("ghostprefix", *parts[:-1]))
                yield parts, resolve_name("." * node.level + (node.module or ""), package).split(".")


def test_imports_run_one_way_and_reach_the_ghost_by_its_front_door():
    for parts, target in imports():
        assert target[0] != "click" or parts[0] == "cli", parts
        if target[0] == "ghostprefix" and target[1:2] not in ([], [parts[0]]) and parts[-1] not in FREE:
            assert LEVELS.get(target[1], -1) <= LEVELS.get(parts[0], -1), (parts, target)
            assert target[1] != "ghost" or parts[0] in ("saving", "api") or len(target) == 2, (parts, target)
        if "reference" in parts and target[0] == "ghostprefix":
            assert target[1:3] in (["verification", "reference"], ["internals"]), (parts, target)


def test_one_file_owns_the_attribute_that_holds_the_ghosts_state():
    users = [parts for parts, tree in TREES.items() if "'_ghostprefix_state'" in ast.unparse(tree)]
    assert users == [("saving", "state")]


@pytest.mark.parametrize("name", main.commands)
def test_every_command_is_a_function_with_the_same_defaults(name):
    if name in ("finetune", "handover", "experiment"):
        pytest.importorskip("accelerate")
    parameters = inspect.signature(getattr(ghostprefix, name)).parameters
    for option in main.commands[name].params:
        if option.name in parameters and isinstance(option.default, int | float | str) and not option.callback:
            assert parameters[option.name].default == option.default, option.name


def test_a_name_serves_where_a_model_is_wanted_or_the_error_says_so(folder, llama, tmp_path):
    assert ghostprefix.verify(folder).passed and ghostprefix.verify(str(folder), dtype="bfloat16").passed
    for function in (ghostprefix.wrap, ghostprefix.unwrap, ghostprefix.is_wrapped):
        with pytest.raises(ValueError, match="takes a model in memory"):
            function(str(folder))
    with pytest.raises(ValueError, match="`dtype` is for loading"):
        ghostprefix.outliers(llama, AutoTokenizer.from_pretrained(folder), dtype="float32")


@pytest.mark.parametrize("name", ["load", "export", "generate", "handover", "finetune"])
def test_a_model_where_a_name_is_wanted(llama, tmp_path, name):
    pytest.importorskip("accelerate")
    rest = {"load": [], "generate": ["Hi"], "finetune": [tmp_path, "a.txt"]}.get(name, [tmp_path])
    with pytest.raises(ValueError, match="takes a hub name or a folder, not a LlamaForCausalLM"):
        getattr(ghostprefix, name)(llama, *rest)
