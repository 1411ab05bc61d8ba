"""Attention that is written by hand gets the ghost, and no other softmax does."""

import copy
import logging
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.ghost import learned_in
from ghostprefix.ghost.custom import judging
from tests import own
from tests.oracle import error

X = torch.randn(4, 4, 16, generator=torch.Generator().manual_seed(0)).double()  # rows, tokens and heads are all 4
LONGER = torch.randn(3, 6, 16, generator=torch.Generator().manual_seed(1)).double()
EXACT = 1e-12


class Layer(nn.Module):
    """Runs `body`. Its `normalise` is torch's softmax, or with a `formula` that n's softmax_n."""

    formula = None

    def __init__(self, body):
        super().__init__()
        self.body, self.qkv, self.out = body, nn.Linear(16, 48), nn.Linear(16, 16)
        self.across_heads, self.conv, self.softmax = nn.Linear(4, 4), nn.Conv2d(4, 4, 1), nn.Softmax(-1)
        self.latents, self.router = nn.Parameter(torch.empty(4, 16)), nn.Linear(16, 4)
        self.register_buffer("codebook", torch.linspace(-1, 1, 64).view(4, 16))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        return x + self.out(self.body(self, x, q, k, v))

    def normalise(self, scores, dim=-1):
        if self.formula is None:
            return scores.softmax(dim)
        return scores.exp() / (self.formula + scores.exp().sum(dim, keepdim=True))


def joined(heads):
    return heads.transpose(1, 2).flatten(2)


def causal(m, x, q, k, v):
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    scores = (3 * (q @ k.mT / 3).tanh() + m.router.bias.view(4, 1, 1)).masked_fill(later, -torch.inf)
    return joined(F.dropout(m.normalise(scores), 0.0).contiguous() @ v)


def keys_in_the_middle(m, x, q, k, v):
    return torch.einsum("bqkh,bhkd->bqhd", m.normalise(torch.einsum("bhqd,bhkd->bqkh", q, k), 2), v).flatten(2)


def talking_heads(m, x, q, k, v):
    scores = m.across_heads((q @ k.mT).movedim(1, -1)).movedim(-1, 1)
    return joined(m.across_heads(m.conv(m.normalise(scores)).movedim(1, -1)).movedim(-1, 1) @ v)


def folded_heads(m, x, q, k, v):
    weights = m.normalise(torch.baddbmm(x.new_zeros(()), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0))
    return joined(torch.bmm(weights.view(-1, *weights.shape[1:]), v.flatten(0, 1)).view(v.shape))


def by_distance(m, x, q, k, v):
    weights = m.normalise(-(q[..., None, :] - k[..., None, :, :]).square().sum(-1) / 9)
    return joined((weights[..., None] * v[..., None, :, :]).sum(-2))


def learned_queries(m, x, q, k, v):
    return (m.normalise(m.latents @ joined(k).mT) @ joined(v)).mean(1, keepdim=True)


def pooling(m, x, q, k, v):
    return (m.normalise(m.router(x)[..., :1], 1) * joined(v)).sum(1, keepdim=True)


def with_memory_in_chunks(m, x, q, k, v):
    k, v = (torch.cat([m.latents.view(4, 4, 4).expand(len(x), -1, -1, -1), each], 2) for each in (k, v))
    return joined(torch.cat([m.normalise(chunk @ k.mT) @ v for chunk in q.split(2, 2)], 2))


def across_channels(m, x, q, k, v):
    return joined((m.normalise(q.mT @ k / x.shape[1]) @ v.mT).mT)


def top_keys(m, x, q, k, v):
    scores, chosen = (q @ k.mT).topk(3)
    values = v[:, :, None].expand(-1, -1, x.shape[1], -1, -1).gather(3, chosen[..., None].expand(-1, -1, -1, -1, 4))
    return joined((m.normalise(scores)[..., None] * values).sum(3))


def frozen(m, x, q, k, v):
    with torch.no_grad():
        return joined(m.normalise(q @ k.mT) @ v)


def beside_a_router(m, x, q, k, v):
    return causal(m, x, q, k, v) + router(m, x, q, k, v)


def router(m, x, q, k, v):
    return torch.einsum("bte,bted->btd", m.softmax(m.router(x)), torch.stack([x, joined(q), joined(k), joined(v)], 2))


def router_by_head(m, x, q, k, v):
    return joined((m.softmax(m.across_heads(q))[..., None] * torch.stack([q, k, v, q * k], -2)).sum(-2))


def top_two(m, x, q, k, v):
    scores = F.linear(x, F.normalize(m.latents, dim=-1)) + torch.ones_like(x[..., :4])
    return (scores.topk(2).values.softmax(-1)[..., None] * torch.stack([x, joined(v)], 2)).sum(2)


def stacked_gates(m, x, q, k, v):
    gates = torch.stack([m.router(x)[..., 0], m.router(joined(v))[..., 1]], -1).softmax(-1)
    return (gates[..., None, :] @ torch.stack([x, joined(v)], 2))[..., 0, :]


def codes(m, x, q, k, v):
    return torch.softmax(x @ m.codebook.T, dim=-1) @ (m.codebook * x.mean())


def soft_contrastive_loss(m, x, q, k, v):
    targets = (joined(q)[:, 0] @ joined(k)[:, 0].T).softmax(-1)
    return x - (targets * (x[:, 0] @ x[:, 1].T).log_softmax(-1)).sum(-1).mean()


def pointer(m, x, q, k, v):
    return x + ((x @ x.mT).softmax(-1) * (x[:, None, :, 0] > 0)).sum(-1, keepdim=True)


def decay(m, x, q, k, v):
    return joined((q @ k.mT * (-(q @ q.mT).abs()).exp()) @ v)


ATTENTIONS = [causal, keys_in_the_middle, talking_heads, folded_heads, by_distance, learned_queries, pooling]
ATTENTIONS += [across_channels, top_keys, with_memory_in_chunks, frozen, beside_a_router]
OTHERS = [router, router_by_head, top_two, stacked_gates, codes, soft_contrastive_loss, decay]


def net(*bodies, formula=None):
    model = own.randomised(nn.Sequential(*(Layer(body) if body else own.Mixer() for body in bodies)))
    for layer, n in zip(model, formula or (), strict=False):
        layer.formula = n
    return model


def trained(model, x=LONGER):
    (output := model(x := x.clone().requires_grad_())).square().sum().backward()
    return output, x.grad


@pytest.mark.parametrize("body", ATTENTIONS)
@pytest.mark.parametrize("n", [1, 2.5])
def test_equals_the_formula_at_another_length(body, n):
    expected, model = trained(net(body, formula=[n])), ghostprefix.wrap(net(body), n=n, inputs=X)
    assert error(trained(model), expected) < EXACT and error(trained(net(body)), expected) > 1e-3
    assert ghostprefix.verify(model, inputs=LONGER).passed


@pytest.mark.parametrize("body", ATTENTIONS)
def test_without_inputs_it_is_refused_and_later_inputs_mend_that(body):
    model = ghostprefix.wrap(net(None, body))
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), pytest.raises(UnsupportedModelError, match=r"1 \(Layer\) attends by hand.*inputs="):
            model(X)
    assert error(ghostprefix.wrap(model, inputs=X)(X), net(None, body, formula=[1, 1])(X)) < EXACT


@pytest.mark.parametrize("body", OTHERS)
@pytest.mark.parametrize("inputs", [X, None], ids=["inputs", "none"])
def test_other_softmaxes_stay_stock(body, inputs):
    model = ghostprefix.wrap(net(None, body), inputs=inputs)
    for _ in range(2):
        assert error(trained(model), trained(net(None, body, formula=[1]))) < EXACT
    assert ghostprefix.verify(model, inputs=X).passed


def test_verify_finds_what_wrap_missed_or_mistook(monkeypatch):
    monkeypatch.setattr(judging, "_verdict_by_hand", lambda *_: judging.Verdict(False))
    for body in (body for body in ATTENTIONS if body is not across_channels):  # of which it has no opinion
        report = ghostprefix.verify(net(None, body), inputs=X)
        assert report.verdict == "failed" and report.checks[0].detail == "first diverges in 1", body
    assert "no ghost in 1 (Layer:" in str(ghostprefix.verify(net(None, scripted), inputs=X))
    monkeypatch.setattr(
        judging, "_verdict_by_hand", lambda softmax, *_: judging.Verdict(softmax.operation == "_softmax")
    )
    for body in OTHERS[:-1]:
        assert "a ghost in 1 (Layer:" in str(ghostprefix.verify(net(None, body), inputs=X)), body


def test_a_part_that_was_left_unwrapped_fails_verify():
    ghostprefix.wrap((model := net(None, causal))[0])
    assert ghostprefix.verify(model, inputs=X).verdict == "failed"


def test_a_learned_n_is_by_head_where_there_are_heads():
    model = ghostprefix.wrap(net(causal, keys_in_the_middle, folded_heads), n=[2, 3, 0], learn_n=True, inputs=X)
    first, second = learned_in(model).values()
    assert (len(first), len(second)) == (4, 1)
    first.data += torch.arange(4) / 3
    twins = [log_n.detach().clone().requires_grad_() for log_n in (first, second)]
    reference = net(causal, keys_in_the_middle, folded_heads, formula=[twins[0].exp().view(4, 1, 1), twins[1].exp()])
    assert error(trained(model), trained(reference)) < EXACT
    assert error([first.grad, second.grad], [twin.grad for twin in twins]) < EXACT
    assert ghostprefix.verify(model, inputs=LONGER).passed


def test_it_says_which_modules_have_the_ghost(caplog):
    with caplog.at_level(logging.INFO, "ghostprefix"):
        model = ghostprefix.wrap(net(causal, router, None), n=0.5, inputs=X)
    assert "The ghost is in 0 (Layer), 2 (Mixer)." in caplog.text
    assert ["ghost: n=0.5" in repr(layer) for layer in model] == [True, False, True]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_copying_pickling_and_disabled(reentrant):
    model, expected = ghostprefix.wrap(net(causal), n=3, inputs=X), trained(net(causal, formula=[3]))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert error(trained(lambda x, each=each: checkpoint(each[0], x, use_reentrant=reentrant)), expected) < EXACT
    with ghostprefix.disabled(model):
        assert error(trained(model), trained(net(causal))) == 0


def test_half_precision_keeps_its_dtype_and_the_bits_of_n():
    scores = torch.zeros(1, 1, 1, 2, dtype=torch.bfloat16)
    weights = ghostprefix.ghost.softmax.attend(1, 9.03, scores, -1, None)
    assert weights.dtype == torch.bfloat16 and weights[0, 0, 0, 0].item() == pytest.approx(1.1973e-4, rel=0.005)
    assert ghostprefix.ghost.softmax.attend(1, None, scores, -1, torch.float32).dtype == torch.float32


@pytest.mark.slow
def test_one_compiled_graph_with_and_without_inputs():
    def compiled(model):
        torch.compiler.reset()
        return trained(torch.compile(model, fullgraph=True, backend="aot_eager"))

    for bodies, inputs in (((beside_a_router, None), X), ((None, router, top_two), None)):
        expected = trained(net(*bodies, formula=[0.5] * 3))
        assert error(compiled(ghostprefix.wrap(net(*bodies), n=0.5, inputs=inputs)), expected) < EXACT
    with pytest.raises(Exception, match=r"may be attention\. Pass `wrap` example inputs"):
        compiled(ghostprefix.wrap(net(None, causal)))


def with_a_break(m, x, q, k, v):
    for scores in [q @ k.mT]:  # the compiler gives up on a function that breaks within a loop
        torch._dynamo.graph_break()
        weights = m.softmax(scores) if m.formula is None else m.normalise(scores)
    return joined(weights @ v) + router(m, x, q, k, v)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_graph_breaks_and_compiled_parts(backend):
    torch.compiler.reset()
    expected = trained(net(with_a_break, causal, formula=[1, 1]))
    model = ghostprefix.wrap(net(with_a_break, causal), inputs=X)
    assert error(trained(torch.compile(model, backend=backend)), expected) < EXACT
    model[1].compile(backend=backend)
    assert error(trained(model), expected) < EXACT


def _attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


_scripted = torch.jit.script(_attend)


def scripted(m, x, q, k, v):
    return joined(_scripted(q, k, v))


def shifted(m, x, q, k, v):
    scores = q @ k.mT
    return joined((scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v)


def by_logarithms(m, x, q, k, v):
    return joined(((scores := q @ k.mT) - scores.logsumexp(-1, keepdim=True)).exp() @ v)


def by_a_norm(m, x, q, k, v):
    return joined(F.normalize((q @ k.mT).exp(), 1, -1) @ v)


def by_ones(m, x, q, k, v):
    weights = (q @ k.mT).exp()
    return joined(weights @ v / (weights @ torch.ones_like(v)))


def over_edges(m, x, q, k, v):
    source, target = torch.cartesian_prod(*[torch.arange(x.shape[1])] * 2).T
    weights = (q[:, :, target] * k[:, :, source]).sum(-1, True).exp()
    weights = weights / torch.zeros_like(q[..., :1]).index_add(2, target, weights)[:, :, target]
    return joined(torch.zeros_like(v).index_add(2, target, weights * v[:, :, source]))


def gumbel(m, x, q, k, v):
    return joined(F.gumbel_softmax(q @ k.mT) @ v)


def one_line_for_both(m, x, q, k, v):
    return joined(m.normalise(q @ k.mT) @ v + m.normalise(m.across_heads(q)))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (scripted, r"attends by `softmax` in line \d+, out of"),
        (gumbel, r"attends by `softmax` in line \d+, out of"),
        (by_logarithms, r"attends by `logsumexp` in line \d+, out of"),
        (by_a_norm, "attends by `exp`"),
        (over_edges, "attends by `exp`"),
        (by_ones, "attends by `exp`"),
        (shifted, "largest score or their mean subtracted"),
        (pointer, "may or may not be attention"),
        (one_line_for_both, "both for attention and for something else"),
    ],
)
def test_what_cannot_be_reached_is_refused_by_name(body, cause):
    with pytest.raises(UnsupportedModelError, match=rf"1 \(Layer\).*{cause}"):
        ghostprefix.wrap(model := net(None, body), inputs=X)
    assert not ghostprefix.is_wrapped(model) and type(model[1]) is Layer


def by_position(m, x, q, k, v):
    return m.normalise(m.router(x), -1) @ joined(v)


def renormalised(m, x, q, k, v):
    return joined(F.normalize(m.normalise(q @ k.mT), 1, -1) @ v)


def over_one_key(m, x, q, k, v):
    return joined(m.normalise(q @ k[:, :, :1].mT) @ v[:, :, :1])


@pytest.mark.parametrize("body", [by_position, over_one_key])
@pytest.mark.parametrize("word", [True, False])
def test_doubt_is_a_refusal_that_the_user_can_settle(body, word):
    with pytest.raises(UnsupportedModelError, match=r"1 \(Layer\) .* line \d+ that may or may not be"):
        ghostprefix.wrap(net(None, body))(X)
    with pytest.raises(UnsupportedModelError, match="may or may not be") as refusal:
        ghostprefix.wrap(model := net(None, body), inputs=X)
    suggested = re.search(r'is_attention={"(.*)": True}', str(refusal.value))[1]
    expected = trained(net(None, body, formula=[2, 2 if word else None]), X)
    for key in (suggested, "1", "[1-9]:*"):
        model = ghostprefix.wrap(net(None, body), n=2, inputs=X, is_attention={key: word})
        for each in (ghostprefix.wrap(model, inputs=X), pickle.loads(pickle.dumps(model))):
            assert error(trained(each, X), expected) < EXACT
    report = ghostprefix.verify(model, inputs=X)
    assert report.passed and (report.softmaxes[1].ghost, report.softmaxes[1].reason) == (word, "as you said")
    ghostprefix.wrap(model, inputs=X, is_attention={"1": not word})
    assert error(trained(model, X), trained(net(None, body, formula=[2, None if word else 2]), X)) < EXACT


def test_a_word_can_leave_any_attention_stock_and_cannot_make_a_wrong_one():
    model = ghostprefix.wrap(net(None, renormalised, causal), inputs=X, is_attention={"Mixer": False, "1": False})
    assert error(trained(model), trained(net(None, renormalised, causal, formula=[None, None, 1]))) < EXACT
    assert ghostprefix.verify(model, inputs=X).passed
    assert [any(x["heads"]["ghost_attention"]) for x in ghostprefix.outliers(model, inputs=X)["layers"]] == [0, 0, 1]
    with pytest.raises(UnsupportedModelError, match="normalised again"):
        ghostprefix.wrap(net(renormalised), inputs=X, is_attention={"0": True})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs": X, "is_attention": {"Lyer": False}}, "names 'Lyer', and no softmax ran there"),
        ({"inputs": X, "is_attention": ["0"]}, "takes a dict"),
        ({"is_attention": {"0": False}}, "needs example inputs"),
    ],
)
def test_a_word_that_settles_nothing_is_an_error(options, cause):
    with pytest.raises(ValueError, match=cause):
        ghostprefix.wrap(net(causal), **options)


def sdpa_with_a_zero_token(m, x, q, k, v):
    return joined(F.scaled_dot_product_attention(q, *(F.pad(each, (0, 0, 1, 0)) for each in (k, v))))


def sdpa_with_a_norm(m, x, q, k, v):
    return joined(F.normalize(F.scaled_dot_product_attention(q, k, v), dim=-1))


@pytest.mark.parametrize(("body", "cause"), [(sdpa_with_a_zero_token, "a sink already"), (sdpa_with_a_norm, "cancel")])
def test_the_traps_hold_for_sdpa_too(body, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        ghostprefix.wrap(net(body), inputs=X)
    report = ghostprefix.verify(ghostprefix.wrap(net(None, body)), inputs=X)
    assert report.verdict == "failed" and cause in str(report)


def test_weights_that_start_at_zero_hide_no_trap_and_raise_no_alarm():
    def zeroed(body):
        model = net(None, body)
        for weight in (model[1].out.weight, model[1].latents):
            weight.data.zero_()
        return model

    assert ghostprefix.verify(zeroed(with_memory_in_chunks), inputs=X).passed
    with pytest.raises(UnsupportedModelError, match="normalised again"):
        ghostprefix.wrap(zeroed(renormalised), inputs=X)


def test_weights_that_autocast_has_cast_before_are_still_weights():
    with torch.autocast("cpu", torch.bfloat16):
        (model := net(None, top_two).float())(X.float())
        assert "ghost" not in repr(ghostprefix.wrap(model, inputs=X.float())[1])


def test_a_model_on_the_meta_device_is_judged_by_its_shapes():
    with torch.device("meta"):
        model = ghostprefix.wrap(
            nn.Sequential(Layer(causal), Layer(router)), learn_n=True, inputs=torch.empty(2, 5, 16)
        )
    assert {name: len(log_n) for name, log_n in learned_in(model).items()} == {"0.ghost_log_n": 4}


def test_attention_that_only_a_loss_follows_is_attention():
    class Scored(Layer):
        def forward(self, x):
            q, k, v = self.qkv(x).chunk(3, -1)
            return (self.normalise(q @ k.mT) @ v - x).square().mean()

    model, expected = (own.randomised(Scored(None)) for _ in range(2))
    expected.formula = 1
    assert error(ghostprefix.wrap(model, inputs=X)(X), expected(X)) < EXACT


def test_a_batch_norm_in_training_raises_no_doubt():
    def normed(m, x, q, k, v):
        return causal(
            m, x, *(F.batch_norm(each, None, None, training=True) if m.training else each for each in (q, k, v))
        )

    assert ghostprefix.verify(net(normed), inputs=X).passed


def test_the_report_lists_every_softmax():
    report = ghostprefix.verify(net(None, beside_a_router, soft_contrastive_loss), n=[0, 1], inputs=X)
    assert [(x["place"].split(":")[0], x["ghost"], x["reason"]) for x in report.to_dict()["softmaxes"]] == [
        ("0 (Mixer", False, "its n is 0"),
        ("1 (Layer", True, ""),
        ("1 (Layer", False, "its entries are classes or experts"),
        ("2 (Layer", False, "it weighs no vectors"),
        ("2 (Layer", False, "it weighs no vectors"),
    ]
    assert report.passed and re.search(r"1 \(Layer:\d+\) +ghost", str(report))


def test_outliers_and_attention_take_inputs():
    model = net(causal, with_memory_in_chunks)
    q, k, _ = model[0].qkv(LONGER).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
    scores = (3 * (q @ k.mT / 3).tanh() + model[0].router.bias.view(4, 1, 1)).exp().tril()
    ghost = (1 / (1 + scores.sum(-1))).mean(0)
    found = ghostprefix.attention(model, inputs=LONGER)
    assert error(torch.tensor(found["layers"][0]["ghost"]), ghost) < 1e-6 and len(found["tokens"]) == 6
    assert ghostprefix.outliers(model, inputs=LONGER)["ghost_attention"] == 0
    layer = ghostprefix.outliers(ghostprefix.wrap(model, inputs=X), inputs=(LONGER,))["layers"][0]
    assert layer["heads"]["ghost_attention"] == pytest.approx(ghost.mean(1).tolist(), 1e-5)
    assert layer["tensors"]["block"]["inf_norm"] == pytest.approx(model[0](LONGER).abs().amax((1, 2)).mean().item())
