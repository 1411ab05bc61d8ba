import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import CausalBias, causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.ghost import learned_in, sdpa
from tests import own, zoo
from tests.oracle import error, gradients, tokens

IDS = tokens(2, 7)
SEES = torch.rand(2, 1, 7, 7, generator=torch.Generator().manual_seed(0)) > 0.4
SEES |= torch.eye(7, dtype=torch.bool)
EXACT = 1e-12


def trained(model, *args):
    model.zero_grad()
    (output := model(IDS, *args)).square().sum().backward()
    return output, [g for name, g in gradients(model).items() if "ghost" not in name]


def decoded(model):
    return [model(ids, None, True) for ids in IDS.split([5, 1, 1], 1)]


CALLS = {
    "causal": trained,
    "boolean mask": lambda model: trained(model, SEES),
    "float mask": lambda model: trained(model, SEES.double().log()[:1, :, -1:] + 0.5),
    "cache": decoded,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("n", [1, 3, 0.5, (0, 2.5)])
def test_equals_the_formula(call, n):
    expected = call(own.by_formula(own.net(), *n if isinstance(n, tuple) else [n]))
    assert error(call(ghostprefix.wrap(own.net(), n=n, inputs=(IDS,))), expected) < EXACT
    assert error(call(own.net()), expected) > 0.01


def test_a_learned_n_gets_the_formulas_gradient():
    model = ghostprefix.wrap(own.net(), n=2, learn_n=True, inputs=IDS)
    for log_n in (learned := list(learned_in(model).values())):
        log_n.data += torch.arange(4) / 3
    twins = [log_n.detach().clone().requires_grad_() for log_n in learned]
    reference = own.net()
    for block, twin in zip(reference.blocks, twins, strict=True):
        block.mixer.formula = twin.exp().view(-1, 1, 1)
    assert error(trained(model), trained(reference)) < EXACT
    assert error([x.grad for x in learned], [x.grad for x in twins]) < EXACT


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_copying_and_pickling(reentrant):
    model, expected = ghostprefix.wrap(own.net(), n=0.5), trained(own.by_formula(own.net(), 0.5))
    model.reentrant = reentrant
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert error(trained(each), expected) < EXACT and ghostprefix.is_wrapped(each)
    assert ghostprefix.verify(model, inputs=(IDS,)).passed


def test_half_precision_holds_n_to_more_than_its_own_bits():
    query, value = torch.zeros(1, 1, 1, 8), torch.ones(1, 1, 1, 8)
    with torch.autocast("cpu", torch.bfloat16):
        share = sdpa.attend(1, 9.03, query, query, value, scale=0.125)
    assert share.dtype == torch.bfloat16 and share[0, 0, 0, 0].item() == pytest.approx(1.1975e-4, rel=0.005)


@pytest.mark.parametrize("log_n", [None, torch.tensor([0.7, -2.0]).double()], ids=["whole", "learned"])
@pytest.mark.parametrize("width", [16, 256])
@pytest.mark.parametrize(
    "mask", [None, causal_upper_left(3, 5), causal_lower_right(3, 5)], ids=["none", "upper", "lower"]
)
def test_a_call_that_could_take_the_flash_kernel_still_can(mask, width, log_n, monkeypatch):
    q, k, v = torch.randn(3, 1, 2, 5, width, generator=torch.Generator().manual_seed(0)).double().requires_grad_()
    q, calls, kernel, log_n = q[..., 2:, :], [], sdpa.kernel, None if log_n is None else log_n.clone().requires_grad_()
    hidden = torch.ones(3, 5).triu(5 if mask is None else 3 if mask.variant.name == "LOWER_RIGHT" else 1) > 0
    n = 1 if log_n is None else log_n.exp().view(2, 1, 1)
    expected = ghostprefix.softmax_one((q @ k.mT / width**0.5).masked_fill(hidden, -torch.inf), n=n) @ v
    monkeypatch.setattr(sdpa, "kernel", lambda *args, **kwargs: calls.append((args, kwargs)) or kernel(*args, **kwargs))
    actual = sdpa.attend(1, log_n, q, k, v, mask)
    leaves = [q, k, v] if log_n is None else [q, k, v, log_n]
    assert error(*([x, *torch.autograd.grad(x.square().sum(), leaves)] for x in (actual, expected))) < EXACT
    assert calls and all(args[0].shape[-1] <= 256 for args, _ in calls)
    assert all(isinstance(kwargs["attn_mask"], CausalBias | None) for _, kwargs in calls)


def test_dropout_drops_in_training():
    model = ghostprefix.wrap(own.net())
    model.blocks[0].mixer.dropout = 0.5
    assert error(model(IDS), model(IDS)) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("learn_n", "reentrant"), [(False, None), (True, False)])
def test_one_compiled_graph(learn_n, reentrant):
    torch.compiler.reset()
    model, stock = own.net(), trained(own.net())
    model.reentrant = reentrant
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert error(trained(compiled), stock) < EXACT
    ghostprefix.wrap(compiled, learn_n=learn_n, inputs=IDS)
    assert error(trained(compiled), trained(own.by_formula(own.net(), 1))) < EXACT
    with ghostprefix.disabled(model):
        assert error(trained(compiled), stock) < EXACT
    assert error(trained(ghostprefix.unwrap(compiled)), stock) < EXACT


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_after_a_graph_break_there_is_still_one_ghost(backend):
    llama = zoo.tiny("llama", backend="sdpa", num_hidden_layers=1)
    for model, part in ((own.net(own.Mixer()), "blocks.0.mixer.qkv"), (llama, "model.layers.0.self_attn.q_proj")):
        torch.compiler.reset()
        ghostprefix.wrap(model, n=0.5).get_submodule(part).register_forward_hook(
            torch.compiler.disable(lambda *_: None)
        )
        assert error(torch.compile(model, backend=backend)(IDS)[0], model(IDS)[0]) < EXACT


@pytest.mark.slow
def test_torchs_own_layers_in_one_compiled_graph():
    model, x = encoder(), torch.randn(2, 5, 16).double()
    expected = quiet(model, 1)(x)
    assert error(torch.compile(ghostprefix.wrap(model), fullgraph=True, backend="aot_eager")(x), expected) < EXACT


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 4, 32, 0.0, **{"batch_first": True, **options})
    return own.randomised(nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options))


def quiet(model, n):
    model = copy.deepcopy(model)
    for layer in model.layers:
        layer.self_attn = ghostprefix.QuietAttention.like(layer.self_attn, n=n)
    return model


@pytest.mark.parametrize("n", [1, 0.5])
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_layers_with_a_causal_hint_and_on_their_fast_path(n, batch_first):
    stock, x = encoder(batch_first=batch_first).eval(), torch.randn(5, 5, 16).double()
    later, padding = torch.ones(5, 5).triu(1) > 0, torch.ones(5, 5).triu(3) > 0
    model, reference = ghostprefix.wrap(copy.deepcopy(stock), n=n), quiet(stock, n)
    for options in ({}, {"mask": later, "is_causal": True}, {"mask": later, "src_key_padding_mask": padding}):
        with torch.no_grad():
            assert error(model(x, **options), expected := reference(x, **options)) < EXACT
            assert error(stock(x, **options), expected) > 0.01
        assert ghostprefix.verify(stock, inputs={"src": x, **options}, n=n, learn_n=n < 1).passed


@pytest.mark.parametrize("n", [1, 2, 0.5])
def test_multihead_attention_with_its_weights(n):
    stock, x, memory = own.randomised(nn.MultiheadAttention(16, 4)), *(torch.randn(t, 2, 16).double() for t in (3, 5))
    expected = ghostprefix.QuietAttention.like(stock, n=n)(x, memory, memory)
    assert error(stock(x, memory, memory), expected) > 0.01
    assert error(ghostprefix.wrap(stock, n=n)(x, memory, memory), expected) < EXACT
    apart = own.randomised(nn.MultiheadAttention(16, 4, kdim=8, vdim=8))
    for weights in (True, False):
        inputs = x[:, 0], memory[:, 0, :8], memory[:, 0, 8:], None, weights
        assert ghostprefix.verify(apart, inputs=inputs, n=n).passed


def test_unwrap_disabled_and_other_models():
    model, other = own.net(), own.net()
    before, stock = zoo.fingerprint(model), other(IDS)
    assert ghostprefix.wrap(model, learn_n=True, inputs=IDS) is ghostprefix.wrap(model) and learned_in(model)
    assert error(model(IDS), stock) > 0.01 and torch.equal(other(IDS), stock) and not ghostprefix.is_wrapped(other)
    assert error(model.blocks[0].mixer.forward(x := torch.ones(1, 3, 16).double()), other.blocks[0].mixer(x)) > 0.01
    with ghostprefix.disabled(model):
        assert torch.equal(model(IDS), stock)
    with pytest.raises(ValueError, match="Unwrap it"):
        ghostprefix.wrap(model, n=2)
    assert zoo.fingerprint(ghostprefix.unwrap(model)) == before and type(model) is own.Net
    assert torch.equal(model(IDS), stock) and model.state_dict().keys() == other.state_dict().keys()


def test_an_interrupt_leaves_no_mode_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, stock = ghostprefix.wrap(own.net()), own.net()(IDS)
    model.blocks[1].mixer.out.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(IDS)
    assert torch.equal(own.net()(IDS), stock)


def flash_attn_func(q, k, v):
    return q


class ByKernel(own.Mixer):
    def mix(self, q, k, v, *_):
        return flash_attn_func(q, k, v)


class Routed(own.Mixer):
    def forward(self, x):
        shares = self.out(x)[..., :2].softmax(-1)
        return (shares.unsqueeze(-2) @ torch.stack([super().forward(x), x], -2)).squeeze(-2)


def by_formula():
    mixer = own.Mixer()
    mixer.formula = 0
    return mixer


@pytest.mark.parametrize("make", [by_formula, ByKernel])
def test_attention_out_of_reach_is_named(make):
    model = own.net(own.Mixer(), make())
    before, named = zoo.fingerprint(model), r"blocks\.1\.mixer .* reach\. Have it call"
    with pytest.raises(UnsupportedModelError, match=named):
        ghostprefix.wrap(model, inputs=(IDS,))
    assert zoo.fingerprint(model) == before
    with pytest.raises(UnsupportedModelError, match=named):
        ghostprefix.wrap(model)(IDS)


def test_a_router_is_no_attention():
    assert ghostprefix.verify(own.net(Routed(), Routed()), inputs=(IDS,)).passed


class CheckpointsAFunction(own.Mixer):
    def mix(self, q, *_):
        return checkpoint(F.scaled_dot_product_attention, q, q, q, use_reentrant=True)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: own.net(nn.Identity()), {"inputs": IDS}, "ran no attention"),
        (lambda: own.net(CheckpointsAFunction()), {}, "checkpoints a plain function"),
        (lambda: nn.MultiheadAttention(16, 4, add_zero_attn=True), {}, "sink of its own"),
        (own.net, {"learn_n": True}, "inputs="),
        (own.net, {"n": [1, 1, 1], "inputs": IDS}, "3 entries, and 2 modules"),
    ],
)
def test_what_cannot_work_raises(make, options, cause):
    with pytest.raises(ValueError, match=cause):
        ghostprefix.wrap(make(), **options)(IDS)


def test_a_state_dict_carries_the_softmax():
    model, file = ghostprefix.wrap(own.net(), n=2), io.BytesIO()
    torch.save(model.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    with pytest.raises(RuntimeError, match=r"Unexpected.*ghost"):
        own.net().load_state_dict(saved)
    for options in ({}, {"n": 2, "learn_n": True, "inputs": IDS}):
        with pytest.raises(ValueError, match=r"trained with softmax_2.*n=2"):
            ghostprefix.wrap(own.net(), **options).load_state_dict(saved, strict=False)
        assert ghostprefix.wrap(own.net(), **options).load_state_dict(own.net().state_dict()) == ([], [])
    assert ghostprefix.wrap(own.net(), n=2).load_state_dict(saved) == ([], []) and "ghostprefix_record" in saved


def test_verify_notices_a_wrong_ghost_and_leaves_the_model_alone(monkeypatch):
    model, attend = own.net(), sdpa.attend
    before = zoo.fingerprint(model)
    assert ghostprefix.verify(model.float(), inputs=(IDS, None, True), n=[1, 0.5], learn_n=True).passed
    assert model.blocks[0].mixer.past is None and zoo.fingerprint(model.double()) == before and not gradients(model)
    monkeypatch.setattr(sdpa, "attend", lambda count, *args, **kwargs: attend(2, *args, **kwargs))
    assert [check.passed for check in ghostprefix.verify(model, inputs=IDS).checks[:3]] == [False, False, True]


def test_outliers_and_attention_take_ids(llama):
    for model in (own.net().float(), llama.float()):
        stock, found = ghostprefix.outliers(model, IDS), ghostprefix.outliers(ghostprefix.wrap(model), IDS)
        logits = model(IDS).logits if model is llama else model(IDS)
        assert found["perplexity"] == pytest.approx(F.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]).exp().item(), 1e-4)
        assert stock["ghost_attention"] == 0 and len(found["layers"]) == (4 if model is llama else 2)
        rows = [[layer["ghost"] for layer in ghostprefix.attention(model, row)["layers"]] for row in IDS]
        assert 0.05 < found["ghost_attention"] == pytest.approx(torch.tensor(rows).mean().item(), 1e-4)
