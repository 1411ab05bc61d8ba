import copy

import pytest
import torch

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, assert_exact, error, explicit, gradients, tokens

IDS = tokens(2, 7)


def logits(model):
    return model(IDS).logits


@pytest.fixture
def shallow():
    return zoo.tiny("llama", backend="sdpa", attention_bias=True, num_hidden_layers=1)


@pytest.mark.slow
def test_compiles_without_a_graph_break(stock):
    del next(m for m in stock.modules() if isinstance(m, torch.nn.ModuleList))[1:]  # tracing is slow
    expected, plain = logits(explicit(stock)), logits(stock)
    torch.compiler.reset()
    compiled = torch.compile(ghostprefix.wrap(stock), backend="eager", fullgraph=True)
    assert error(logits(compiled), expected) <= TOLERANCE
    assert error(plain, expected) > 0.01


@pytest.mark.slow
def test_disabled_reaches_a_compiled_model(shallow):
    expected, plain = logits(explicit(shallow)), logits(shallow)
    torch.compiler.reset()
    compiled = torch.compile(ghostprefix.wrap(shallow), backend="eager", fullgraph=True)
    assert error(logits(compiled), expected) <= TOLERANCE
    with ghostprefix.disabled(compiled):
        assert error(logits(compiled), plain) <= TOLERANCE
    assert error(logits(compiled), expected) <= TOLERANCE


@pytest.mark.slow
def test_compiled_gradients(shallow):
    def run(model):
        torch.compiler.reset()
        torch.compile(model, backend="aot_eager")(IDS, labels=IDS).loss.backward()
        return gradients(model)

    assert_exact(shallow, run)


@pytest.mark.slow
def test_a_learned_n_under_checkpointing_in_one_graph(shallow):
    def run(model):
        model.train().activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
        torch.compiler.reset()
        if ghostprefix.is_wrapped(model):
            model = torch.compile(ghostprefix.wrap(model, learn_n=True), backend="aot_eager", fullgraph=True)
        model(IDS, use_cache=False).logits.square().sum().backward()
        return [gradient for name, gradient in gradients(model).items() if "ghost" not in name]

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):  # as stock attention needs
        assert_exact(shallow, run, n=0.5)


@pytest.mark.parametrize("in_place", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_wrap_and_unwrap_reach_a_model_that_was_already_compiled(shallow, in_place):
    expected, plain = logits(explicit(shallow)), logits(shallow)
    torch.compiler.reset()
    compiled = (
        shallow.compile(backend="eager") or shallow
        if in_place
        else torch.compile(shallow, backend="eager", fullgraph=True)
    )
    logits(compiled)
    assert error(logits(ghostprefix.wrap(compiled)), expected) <= TOLERANCE
    assert error(logits(ghostprefix.unwrap(compiled)), plain) <= TOLERANCE


@pytest.mark.slow
def test_a_compiled_stock_twin_does_not_lend_its_graph(shallow):
    expected, plain = logits(explicit(shallow)), logits(shallow)
    wrapped = ghostprefix.wrap(copy.deepcopy(shallow))
    torch.compiler.reset()
    assert error(logits(torch.compile(shallow, backend="eager")), plain) <= TOLERANCE
    assert error(logits(torch.compile(wrapped, backend="eager")), expected) <= TOLERANCE
