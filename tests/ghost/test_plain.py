"""slot.py is right on its own, and each shortcut gives what it gives."""

import ast
import copy
import inspect

import pytest
import torch

import ghostprefix
from ghostprefix.ghost import cache_name_of, layers_of, slot
from tests import flash, zoo
from tests.ghost.test_backends import CALLS, cached_and_padded, packed, padded, static_cache
from tests.oracle import TOLERANCE, error, explicit


def with_slot_py_alone(model, n):
    model = copy.deepcopy(model)
    for attention in (attention for layer in layers_of(model) for attention in layer.attentions.values()):
        ghost = slot.ZeroToken(n, cache_name_of(attention))
        attention.register_forward_pre_hook(ghost.before, with_kwargs=True)
        attention.register_forward_hook(ghost.after, with_kwargs=True)
    return model


def test_it_needs_nothing_else_of_ours_but_an_error():
    nodes = ast.walk(ast.parse(inspect.getsource(slot)))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    ours = [line for line in imports if line.startswith("from .") or "ghostprefix" in line]
    assert ours == ["from ..errors import UnsupportedModelError"]


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize("call", [*CALLS, static_cache])
def test_it_equals_the_formula_and_wrap_equals_it(call, backend):
    stock = zoo.tiny("llama", backend=backend, attention_bias=True, num_hidden_layers=2).float()
    plain = call(with_slot_py_alone(stock, 2))
    assert error(plain, call(explicit(stock, 2))) <= TOLERANCE < 0.01 < error(plain, call(copy.deepcopy(stock)))
    assert error(call(ghostprefix.wrap(stock, n=2)), plain) == 0


@pytest.mark.parametrize("backend", ["flash_attention_2", "flex_attention"])
@pytest.mark.parametrize("call", [padded, packed, cached_and_padded])
def test_flash_and_flex_equal_it(call, backend, monkeypatch):
    flash.install(monkeypatch)
    stock = zoo.tiny("llama", backend="sdpa", attention_bias=True, num_hidden_layers=2).float()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        plain, other = call(with_slot_py_alone(stock, 2)), flash.on_backend(stock, backend)
        assert error(call(other), plain) > 0.01
        assert error(call(ghostprefix.wrap(other, n=2)), plain) <= TOLERANCE
