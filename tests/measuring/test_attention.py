import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit

PROMPT = "A name is $bound, or\x1b not"


@pytest.mark.parametrize(("n", "formula"), [(None, 1), (3, 3), ([0, 0.5], lambda a: a.layer_idx / 2)])
def test_shares_are_what_the_formulas_weights_leave_over(folder, n, formula):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    weights = []
    for layer in (reference := explicit(model, formula)).model.layers:
        layer.self_attn.register_forward_hook(lambda module, args, output: weights.append(output[1][0]))
    reference(torch.tensor([tokenizer(PROMPT)["input_ids"]]))
    before = zoo.fingerprint(model)
    for result in (
        ghostprefix.attention(model, PROMPT, tokenizer=tokenizer, n=n, refit=False),
        ghostprefix.attention(folder, PROMPT, n=n, refit=False),
    ):
        shares = torch.tensor([layer["ghost"] for layer in result["layers"]])
        assert error(shares, 1 - torch.stack(weights).sum(-1)) <= TOLERANCE and "".join(result["tokens"]) == PROMPT
    assert zoo.fingerprint(model) == before


@pytest.mark.draws
def test_table_json_and_figure(cli, folder, tmp_path):
    pytest.importorskip("matplotlib")
    result = json.loads(cli("attention", "--no-refit", folder, PROMPT, "--json", "--plot", tmp_path / "a.png").stdout)
    by_head = cli("attention", "--no-refit", folder, PROMPT, "--layer", 1).stdout.splitlines()
    assert by_head[-1].split()[-4:] == [f"{head[-1]:.2f}" for head in result["layers"][1]["ghost"]]
    assert (
        "\x1b" not in cli("attention", "--no-refit", folder, PROMPT).stdout
        and (tmp_path / "a.png").stat().st_size > 1000
    )
    assert "has 2 layers" in cli("attention", "--no-refit", folder, PROMPT, "--layer", 2, status=2).stderr
    assert "empty" in cli("attention", "--no-refit", folder, "", status=2).stderr
