"""The ghost goes to the modules that were wrapped, wherever and whenever their code runs, and to no others."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ghostprefix
from ghostprefix import UnsupportedModelError
from tests import own, zoo
from tests.oracle import error, tokens

X, IDS = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0)).double(), tokens(2, 5)
EXACT = 1e-12


def made(kind, formula=None):
    model = own.randomised(kind())
    model.formula = formula
    return model


class Student(own.Mixer):
    def distil(self, x, teacher, given):
        return self(x), teacher(given)


def test_a_teacher_keeps_its_own_softmax(llama):
    student, wrapped = ghostprefix.wrap(made(Student)), ghostprefix.wrap(zoo.tiny("llama", backend="sdpa"), n=0.5)
    teachers = [own.net(), ghostprefix.wrap(own.net(), n=3), llama, wrapped, zoo.tiny("gpt2", backend="eager").eval()]
    for teacher in teachers:
        ours, theirs = student.distil(X, teacher, IDS)
        assert torch.equal(theirs[0], teacher(IDS)[0]) and error(ours, made(Student, 1)(X)) < EXACT


@pytest.mark.slow
def test_a_teacher_in_one_compiled_graph():
    torch.compiler.reset()
    student, teacher = ghostprefix.wrap(made(Student)), own.net()
    ours, theirs = torch.compile(student.distil, fullgraph=True, backend="aot_eager")(X, teacher, IDS)
    assert error((ours, theirs), (made(Student, 1)(X), teacher(IDS))) < EXACT


def test_verify_leaves_a_teacher_stock():
    class Taught(own.Mixer):
        def forward(self, x, teacher):
            return super().forward(x) + teacher(x)

    assert ghostprefix.verify(made(Taught), inputs=(X, made(own.Mixer))).passed


def test_a_module_that_is_added_later_or_made_on_the_spot_is_a_part():
    class Weightless(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    class OnTheSpot(nn.Linear):
        def forward(self, x):
            return Weightless()(x)

    expected = ghostprefix.softmax_one(X @ X.mT / 4) @ X
    assert error(ghostprefix.wrap(OnTheSpot(1, 1))(X), expected) < EXACT
    model, reference = ghostprefix.wrap(own.net()), own.by_formula(own.net(), 1)
    model.blocks[1] = own.net().blocks[1]
    assert error(model(IDS), reference(IDS)) < EXACT


def test_parts_keep_their_n():
    model = nn.Sequential(ghostprefix.wrap(made(own.Mixer)), ghostprefix.wrap(made(own.Mixer), n=3))
    with pytest.raises(ValueError, match="1 already has softmax_3"):
        ghostprefix.wrap(model)
    assert error(model(X), made(own.Mixer, 3)(made(own.Mixer, 1)(X))) < EXACT
    assert ghostprefix.verify(model, inputs=X).passed
    ghostprefix.wrap((whole := ghostprefix.wrap(own.net(), n=3)).blocks[0], inputs=X)
    assert error(whole(IDS), own.by_formula(own.net(), 3)(IDS)) < EXACT


@pytest.mark.parametrize("mixer", [own.Mixer, own.ByHand])
def test_a_part_that_is_unwrapped_stays_stock_when_its_parent_calls_it(mixer):
    model, expected = (ghostprefix.wrap(own.net(own.Mixer(), mixer()), n=2, inputs=IDS) for _ in range(2))
    whole, partly = model(IDS), own.net(own.Mixer(), mixer())
    partly.blocks[0].mixer.formula = 2
    ghostprefix.unwrap(model.blocks[1])
    assert error(model(IDS), partly(IDS)) < EXACT < 0.01 < error(model(IDS), whole)
    assert ghostprefix.is_wrapped(model) and not ghostprefix.is_wrapped(model.blocks[1])
    assert ghostprefix.verify(model, inputs=IDS).passed
    for source, target in ((model, expected), (expected, model)):
        with pytest.raises(ValueError, match=r"blocks\.1\.mixer.*`unwrap` the same parts"):
            target.load_state_dict(source.state_dict())
    assert error(ghostprefix.wrap(model)(IDS), whole) < EXACT
    ghostprefix.unwrap(ghostprefix.wrap(model.blocks[1], n=3, inputs=X))
    assert error(model(IDS), partly(IDS)) < EXACT
    assert type(ghostprefix.unwrap(model).blocks[1].mixer) is mixer


class Beside(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body = zoo.tiny("llama").model
        self.head = own.randomised(nn.Sequential(nn.Linear(self.body.config.hidden_size, 16), head))

    def forward(self, ids):
        return self.head(self.body(ids)[0])


@pytest.mark.parametrize(("mixer", "inputs"), [(own.Mixer, None), (own.Mixer, IDS), (own.ByHand, IDS)])
def test_attention_beside_a_transformers_model_gets_the_ghost_too(mixer, inputs):
    model, apart = ghostprefix.wrap(Beside(mixer()), n=2, inputs=inputs), Beside(mixer())
    ghostprefix.wrap(apart.body, n=2)
    assert error(model(IDS), apart(IDS)) > 0.01
    ghostprefix.wrap(apart.head[1], n=2, inputs=X)
    assert error(model(IDS), ghostprefix.wrap(apart, inputs=inputs)(IDS)) < EXACT
    assert model.load_state_dict(apart.state_dict()) == ([], [])
    report = ghostprefix.verify(model, inputs=inputs)
    assert report.passed and len(report.softmaxes) == 1 and "transformers: logits" in str(report)
    assert error(ghostprefix.unwrap(model)(IDS), Beside(mixer())(IDS)) == 0


def test_beside_a_transformers_model_nothing_stays_stock_in_silence():
    with pytest.raises(UnsupportedModelError, match=r"head\.1 \(ByHand\) attends by hand"):
        ghostprefix.wrap(Beside(own.ByHand()))(IDS)
    with pytest.raises(ValueError, match="one by one"):
        ghostprefix.wrap(model := Beside(own.Mixer()), learn_n=True)
    assert not ghostprefix.is_wrapped(model)
    scores = ghostprefix.wrap(Beside(nn.Softmax(-1)))
    assert error(scores(IDS).sum(-1), torch.ones(2, 5)) < EXACT and "ghostprefix_record" not in scores.state_dict()
    assert ghostprefix.verify(scores).passed


def test_attention_in_a_subclass_of_a_transformers_model_is_refused():
    stock = zoo.tiny("llama")

    class Pooled(type(stock)):
        def forward(self, ids):
            return self.pool(self.model(ids)[0][..., :16])

    stock.__class__, stock.pool = Pooled, made(own.ByHand)
    with pytest.raises(UnsupportedModelError, match=r"pool \(ByHand\) attends within a transformers model"):
        ghostprefix.wrap(stock, inputs=IDS, allow_untested=True)
    ghostprefix.wrap(stock.pool, inputs=X)
    assert ghostprefix.verify(ghostprefix.wrap(stock, inputs=IDS, allow_untested=True).pool, inputs=X).passed


class Later(own.Mixer):
    def generator(self):
        x = yield
        yield F.scaled_dot_product_attention(x, x, x)

    async def coroutine(self, x):
        await asyncio.sleep(0)
        return F.scaled_dot_product_attention(x, x, x)

    async def stream(self, x):
        await asyncio.sleep(0)
        yield F.scaled_dot_product_attention(x, x, x)

    def closure(self):
        return lambda x: F.scaled_dot_product_attention(x, x, x)

    @property
    def attended(self):
        return F.scaled_dot_product_attention(X, X, X)


def test_calls_that_are_deferred():
    async def listed(items):
        return [item async for item in items]

    model, stock = ghostprefix.wrap(made(Later)), F.scaled_dot_product_attention(X, X, X)
    next(steps := model.generator())
    assert torch.equal(F.scaled_dot_product_attention(X, X, X), stock)  # between two steps
    outputs = steps.send(X), asyncio.run(model.coroutine(X)), *asyncio.run(listed(model.stream(X)))
    for output in (*outputs, model.closure()(X), model.attended):
        assert error(output, ghostprefix.softmax_one(X @ X.mT / 4) @ X) < EXACT


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_a_module_may_run_in_another_thread():
    class Threaded(nn.Sequential):
        def forward(self, x):
            return in_a_thread(self[0], x)

    for inputs in (None, X):
        model = ghostprefix.wrap(Threaded(made(own.Mixer)), inputs=inputs)
        assert error(model(X), made(own.Mixer, 1)(X)) < EXACT
    with pytest.raises(UnsupportedModelError, match="cannot follow Mixer into another thread"):
        ghostprefix.verify(model, inputs=X)


class Hiding(own.Mixer):
    def __init__(self, hide):
        super().__init__()
        self.hide = hide

    def mix(self, q, *_):
        return self.hide(q)


class ByOperation(own.Mixer):
    def mix(self, q, *_):
        return torch.ops.aten.scaled_dot_product_attention.default(q, q, q)


def _attend(q):
    return F.scaled_dot_product_attention(q, q, q)


_scripted = torch.jit.script(_attend)


class Scripted(own.Mixer):
    def mix(self, q, *_):
        return _scripted(q)


@pytest.mark.parametrize(
    ("mixer", "inputs", "cause"),
    [
        (Hiding(lambda q: checkpoint(_attend, q, use_reentrant=False)), None, "checkpoints a plain function"),
        (Hiding(lambda q: in_a_thread(_attend, q)), IDS, "another thread"),
        (Hiding(_scripted), IDS, r"mixer .* out of the ghost's reach"),
        (Scripted(), None, "attends with _scripted"),
        (ByOperation(), None, "attends with scaled_dot_product_attention"),
    ],
)
def test_calls_that_are_hidden_are_refused(mixer, inputs, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        ghostprefix.wrap(own.net(own.Mixer(), mixer), inputs=inputs)(IDS)


def test_a_call_may_skip_attention():
    class Skipping(own.Mixer):
        def forward(self, x, skips=False):
            return x if skips else super().forward(x)

    assert ghostprefix.wrap(made(Skipping), inputs=X).eval()(X, True) is X
    model = ghostprefix.wrap(made(Skipping))
    assert model(X, True) is X
    with pytest.raises(UnsupportedModelError, match="ran no attention"):
        [model(X, True) for _ in range(20)]


def test_a_pass_through_in_the_place_of_sdpa(monkeypatch, llama):
    stock, model = F.scaled_dot_product_attention, ghostprefix.wrap(llama, n=0.5)
    expected = made(own.Mixer, 1)(X), model(IDS).logits
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: stock(*args, **kwargs))
    assert error((ghostprefix.wrap(made(own.Mixer))(X), model(IDS).logits), expected) < EXACT
    assert ghostprefix.verify(made(own.Mixer), inputs=X).passed


@pytest.mark.parametrize("need_weights", [True, False])
def test_static_keys_and_values(need_weights):
    class Static(nn.Linear):
        def forward(self, x, k, v):
            apart = {f"{name}_proj_weight": self.weight for name in "qkv"} | {"use_separate_proj_weight": True}
            plain = x, x, x, 16, 1, torch.empty(0), None, None, None, False, 0.0, torch.eye(16).to(x), None
            return F.multi_head_attention_forward(*plain, need_weights=need_weights, static_k=k, static_v=v, **apart)[0]

    model, (k, v) = own.randomised(Static(16, 16)), torch.randn(2, 5, 3, 16).double()
    expected = ghostprefix.softmax_one((X @ model.weight.T).transpose(0, 1) @ k.mT / 4, n=0.5) @ v
    assert error(ghostprefix.wrap(model, n=0.5)(X, k, v), expected.transpose(0, 1)) < EXACT
    assert ghostprefix.verify(model, inputs=(X, k, v)).passed


def test_a_scale_of_zero():
    model = ghostprefix.wrap(Hiding(lambda q: F.scaled_dot_product_attention(q, q, q, scale=0.0)), n=0.5)
    assert error(model.mix(X), (X.sum(1, keepdim=True) / 5.5).expand_as(X)) < EXACT


class Awkward(own.Mixer):
    """Changes its input, its cache, its buffer and its weight, and holds what cannot be copied."""

    def __init__(self):
        super().__init__()
        self.lock, self.attend = [threading.Lock()], lambda x: own.Mixer.forward(self, x)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, cache):
        with self.lock[0], torch.no_grad():
            self.calls += 1
            self.out.bias.mul_(0.5 if self.training else 1)
        x *= 2
        cache.x = torch.cat([cache.x, x], 1)
        return self.attend(cache.x)


def test_wrap_and_verify_leave_an_awkward_model_and_its_inputs_alone():
    model, x, cache = made(Awkward).float(), X.float(), type("Cache", (), {})()
    cache.x = model.out(x)
    before, random_state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    assert ghostprefix.verify(model, inputs=(x, cache)).passed and not ghostprefix.is_wrapped(model)
    ghostprefix.wrap(model, inputs=(x, cache))
    assert all(torch.equal(model.state_dict()[name], value) for name, value in before.items())
    assert torch.equal(x, X.float()) and cache.x.shape == x.shape and torch.equal(torch.get_rng_state(), random_state)


def test_verify_takes_a_model_that_insists_on_float32_or_pads_a_whole_row():
    class Narrow(own.Mixer):
        def forward(self, x):
            assert x.dtype == torch.float32
            return super().forward(x)

    report = ghostprefix.verify(made(Narrow).float(), inputs=X.float())
    assert report.passed and report.checks[0].name == "outputs in float32"
    padding = torch.tensor([[False] * 5, [True] * 5])
    assert ghostprefix.verify(nn.MultiheadAttention(16, 2), inputs=(*[X.float().transpose(0, 1)] * 3, padding)).passed


@pytest.mark.slow
@pytest.mark.parametrize("learn_n", [False, True])
def test_tracing_and_both_onnx_exporters_at_another_length(learn_n, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Plain(nn.Linear):
        def forward(self, x):
            q = super().forward(x).unflatten(-1, (4, 4)).transpose(1, 2)
            q = F.scaled_dot_product_attention(q, q, q, is_causal=True)
            return ((q @ q.transpose(2, 3)).softmax(-1) @ q).transpose(1, 2).flatten(2)

    x, other = X.float(), torch.randn(3, 7, 16)
    model = own.randomised(Plain(16, 16)).float().eval()
    stock, expected = model(other), ghostprefix.wrap(model, n=2, learn_n=learn_n, inputs=x)(other)
    outputs = [torch.jit.trace(model, x)(other)]
    torch.onnx.export(model, (x,), old := io.BytesIO(), input_names=["x"], dynamic_axes={"x": [0, 1]}, dynamo=False)
    torch.onnx.export(model, (x,), tmp_path / "new.onnx", dynamic_shapes=({0: "rows", 1: "tokens"},), dynamo=True)
    for graph in (old.getvalue(), tmp_path / "new.onnx"):
        outputs.append(torch.tensor(onnxruntime.InferenceSession(graph).run(None, {"x": other.numpy()})[0]))
    assert all(error(output, expected) < 1e-5 for output in outputs) and error(stock, expected) > 0.01
