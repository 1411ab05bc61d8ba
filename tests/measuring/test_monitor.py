import copy
import json
import math
import pickle
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import Trainer, TrainerCallback, TrainingArguments

import ghostprefix
from tests import flash, own, zoo
from tests.ghost import test_by_hand as by_hand
from tests.oracle import error, gradients, tokens

IDS = tokens(3, 9)
KERNEL, MEAN = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, torch.ops.aten.mean.dim
FIGURES = ("block_inf_norm", "block_kurtosis", "first_token_norm_ratio", "first_token_attention", "ghost_attention")


def watched(model, *calls, attention=True):
    with ghostprefix.Monitor(model, attention=attention) as monitor:
        for call in calls:
            call(model)
        return monitor.read()


def logits(model, ids=IDS):
    return getattr(output := model(ids), "logits", output)


@pytest.mark.parametrize("n", [0, 2, 0.5])
@pytest.mark.parametrize("kind", ["llama", "own"])
def test_its_figures_are_those_of_outliers(llama, kind, n):
    model = (llama if kind == "llama" else own.net()).float()
    expected = ghostprefix.outliers(ghostprefix.wrap(model, n=n) if n else model, IDS)
    found = watched(model, lambda m: m(IDS[:1]), lambda m: m(IDS[1:]))
    assert [found[name] for name in FIGURES] == pytest.approx([expected[name] for name in FIGURES], 1e-4)
    assert found["block_kurtosis/1"] == pytest.approx(expected["layers"][1]["tensors"]["block"]["kurtosis"], 1e-4)
    assert all(type(value) is float for value in found.values())


def test_the_figures_by_their_formulas():
    model = own.net()
    states = model.blocks[0](model.embed(IDS))
    centered, norms = (states - states.mean((1, 2), keepdim=True)).flatten(1), states.norm(dim=-1)
    kurtosis = centered.pow(4).mean(1) / centered.square().mean(1).square()
    expected = [x.mean().item() for x in (states.abs().amax((1, 2)), kurtosis, norms[:, 0] / norms[:, 1:].mean(1))]
    assert [watched(model, logits)[f"{name}/0"] for name in FIGURES[:3]] == pytest.approx(expected, 1e-5)


def test_padding_on_either_side_is_ignored(llama):
    model, mask = ghostprefix.wrap(llama), torch.tensor([[0] * 3 + [1] * 6, [1] * 7 + [0] * 2, [0] * 9])
    padded = watched(model, lambda m: m(IDS, mask, (mask.cumsum(1) - 1).clamp(min=0)))
    assert padded == pytest.approx(watched(model, lambda m: m(IDS[:1, 3:]), lambda m: m(IDS[1:2, :7])), 1e-4)


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_layers(batch_first):
    layer = nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=batch_first)
    model = ghostprefix.wrap(own.randomised(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)))
    x = torch.randn(1, 7, 16).double() if batch_first else torch.randn(7, 1, 16).double()
    padded = watched(model, lambda m: m(x, src_key_padding_mask=torch.arange(7)[None] > 4))
    assert padded == pytest.approx(watched(model, lambda m: m(x.narrow(int(batch_first), 0, 5))), 1e-4)
    assert padded["ghost_attention"] > 0.05


@pytest.mark.parametrize("reentrant", [True, False])
def test_it_counts_a_checkpointed_block_once_changes_no_gradient_and_leaves_nothing(reentrant):
    model = ghostprefix.wrap(own.net(), learn_n=True, n=2, inputs=IDS)
    model.reentrant = reentrant
    twin, before = copy.deepcopy(model), zoo.fingerprint(model)
    logits(twin).sum().backward()
    found = watched(model, lambda m: logits(m).sum().backward(), lambda m: logits(m, IDS[:1, :4]))
    assert found == pytest.approx(watched(model, logits, lambda m: logits(m, IDS[:1, :4])))
    assert found["learned_n"] == pytest.approx(2)
    assert error(gradients(model), gradients(twin)) == 0 and zoo.fingerprint(model)[0] == before[0]


def test_only_read_waits_for_the_device(llama):
    with ghostprefix.Monitor(model := own.net().to("meta"), attention=True) as monitor:
        model(IDS.to("meta"))  # which has no values to wait for
    with pytest.raises(NotImplementedError, match="meta"):
        monitor.read()
    with pytest.warns(UserWarning, match="did not call SDPA"):
        assert "first_token_attention" not in watched(flash.on_backend(llama, "eager"), logits)


def selective(operations):
    return partial(create_selective_checkpoint_contexts, operations)


CHECKPOINTS = {
    "none": None,
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "keeps attention": {"use_reentrant": False, "context_fn": selective([KERNEL, torch.ops.aten.bmm.default])},
    "keeps sums": {"use_reentrant": False, "context_fn": selective([torch.ops.aten.sum.dim_IntList, MEAN])},
}


class Checkpointed(nn.Module):
    def __init__(self, block, options):
        super().__init__()
        self.block, self.options = block, options

    def forward(self, x):
        return checkpoint(self.block, x, **self.options)


def a_run(seed, backend=None):
    """Return a function that trains a model for two steps, all of which the seed chooses."""
    choose = random.Random(seed).choice
    kind, options = choose(["own", "llama", "torch's", "by hand", "parent adds"]), choose([*CHECKPOINTS.values()])
    dropout, ghost = choose([0.0, 0.3]), choose([None, {}, {"n": 2}, {"learn_n": True}])
    if backend and options:
        options = CHECKPOINTS["not reentrant"]
    if kind == "llama":
        model = zoo.tiny("llama", backend="sdpa", attention_dropout=dropout, num_hidden_layers=2, use_cache=False)
        if options:
            model.gradient_checkpointing_enable(options)
    else:
        blocks = {
            "own": lambda: own.Block(own.Mixer()),
            "torch's": lambda: nn.TransformerEncoderLayer(16, 4, 32, dropout, batch_first=True),
            "by hand": lambda: by_hand.Layer(by_hand.causal),
            "parent adds": own.Mixer,
        }[kind]
        blocks = [Checkpointed(blocks(), options) if options else blocks() for _ in range(2)]
        model = own.randomised(Parent(nn.ModuleList(blocks), adds=kind == "parent adds", dropout=dropout))
        for mixer in (part for part in model.modules() if isinstance(part, own.Mixer)):
            mixer.dropout = dropout
    model = model.float().train()
    model = model if ghost is None else ghostprefix.wrap(model, **ghost, inputs=IDS)

    is_one_graph = not (kind == "llama" and options)  # which a stock one is not either

    def run(watching):
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, fullgraph=is_one_graph) if backend else model
        torch.manual_seed(seed)
        model.zero_grad()
        with watching(model) as monitor:
            for _ in range(2):
                logits(compiled).square().mean().backward()
        return [x.grad.clone() for x in model.parameters() if x.grad is not None], torch.get_rng_state(), monitor

    return run, partial(ghostprefix.Monitor, attention=choose([False, True, True]))


def assert_no_harm(seed, backend=None):
    run, watching = a_run(seed, backend)
    (*expected, _), (*found, monitor) = run(nullcontext), run(watching)
    assert all(map(torch.equal, [*found[0], found[1]], [*expected[0], expected[1]]))
    assert monitor.read()["block_kurtosis/1"] > 1


@pytest.mark.filterwarnings("ignore:The monitor leaves out the attention")
@pytest.mark.parametrize("seed", range(60))
def test_gradients_and_random_streams_stay_bit_for_bit(seed):
    assert_no_harm(seed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The monitor leaves out the attention")
@pytest.mark.parametrize(
    "case", zoo.few(2, [*((seed, "aot_eager") for seed in range(6)), (7, "inductor")], pytest.mark.sweep), ids=str
)
def test_they_do_in_one_compiled_graph_too(case):
    assert_no_harm(*case)


@pytest.mark.slow
def test_a_compiled_model_is_watched_whenever_asked_and_traced_twice_at_most():
    torch.compiler.reset()
    model, counter = ghostprefix.wrap(own.net()), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for _ in range(3):
        logits(compiled)
        assert watched(compiled, logits, attention=False) == pytest.approx(watched(model, logits, attention=False))
    assert counter.frame_count == 2
    assert watched(compiled, logits) == pytest.approx(watched(model, logits))


class Parent(nn.Module):
    def __init__(self, layers, *, adds=False, dropout=0.0, norm=None):
        super().__init__()
        self.embed, self.layers, self.head = nn.Embedding(96, 16), layers, nn.Linear(16, 96)
        self.adds, self.dropout, self.norm, self.streams = adds, dropout, norm or nn.Identity(), None

    def forward(self, ids, **_):
        x = self.embed(ids)
        for layer in self.layers.children():
            for part in layer if isinstance(layer, nn.ModuleList) else [layer]:
                branch = F.dropout(part(self.norm(x)), self.dropout)
                x = x + branch if self.adds else branch
            if self.streams is not None:
                self.streams.append(x)
        return self.head(self.norm(x))


def normed(module):
    return nn.Sequential(nn.LayerNorm(16), module)


def two(make):
    return [make(), make()]


LAYOUTS = {
    "a dict": lambda: Parent(nn.ModuleDict({name: own.Block(own.Mixer()) for name in "01"})),
    "branches": lambda: Parent(nn.ModuleList(two(own.Mixer)), adds=True, norm=nn.LayerNorm(16)),
    "lists of parts": lambda: Parent(
        nn.ModuleList(two(lambda: nn.ModuleList([normed(own.Mixer()), nn.Tanh()]))), adds=True, norm=lambda x: x
    ),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_the_stream_is_found(make):
    model = own.randomised(make())
    model.embed.weight.data[IDS[:, 0], 3], model.streams = 1000, []
    with ghostprefix.Monitor(model) as monitor:
        model(IDS)
    expected, found = [x.abs().amax((1, 2)).mean().item() for x in model.streams], monitor.read()
    assert monitor.blocks == ["layers.0", "layers.1"] and min(expected) > 900
    assert [found[f"block_inf_norm/{index}"] for index in (0, 1)] == pytest.approx(expected, 1e-5)
    model.streams = None
    layers = ghostprefix.outliers(model, IDS)["layers"]
    assert [layer["tensors"]["block"]["inf_norm"] for layer in layers] == pytest.approx(expected, 1e-5)


def test_a_stream_out_of_sight_is_named_and_blocks_can_be():
    model = own.randomised(Parent(nn.ModuleList(two(own.Mixer)), adds=True, norm=lambda x: F.rms_norm(x, [16])))
    with ghostprefix.Monitor(model) as monitor, pytest.warns(UserWarning, match="normalises the stream"):
        model(IDS)
        assert not monitor.read() and [*monitor.unmeasured] == [f"hidden states of layers.{i}" for i in (0, 1)]
    with pytest.raises(ghostprefix.UnsupportedModelError, match="normalises the stream"):
        ghostprefix.outliers(model, IDS)
    expected = model.layers[0](model.norm(model.embed(IDS))).abs().amax((1, 2)).mean().item()
    for blocks in ("layers", model.layers, ["layers.0"], [model.layers[0]]):
        with ghostprefix.Monitor(model, blocks=blocks) as monitor:
            model(IDS)
        assert monitor.read()["block_inf_norm/0"] == pytest.approx(expected)
    assert ghostprefix.outliers(model, IDS, blocks=["layers.0"])["block_inf_norm"] == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"'layers\.7', which is no part"):
        ghostprefix.Monitor(model, blocks=["layers.7"])


def test_a_nan_shows_in_the_overall_figures():
    model = own.net()
    model.blocks[1].mlp.bias.data[0] = torch.nan
    for found in (watched(model, logits), ghostprefix.outliers(model, IDS)):
        assert all(math.isnan(found[name]) for name in FIGURES[:3])


def test_each_way_of_giving_padding_and_packing(llama):
    model, real = ghostprefix.wrap(llama), torch.tensor([[0] * 3 + [1] * 6, [1] * 7 + [0] * 2, [1] * 9]) > 0
    rows = [row[keeps][None] for row, keeps in zip(IDS, real, strict=True)]
    expected = watched(model, *(partial(logits, ids=row) for row in rows))
    sees = (real[:, None, None] & torch.ones(9, 9).tril().bool()).contiguous()
    for mask in (real, real.double(), sees, sees.double().log().clamp(min=-1e30)):
        assert watched(model, lambda m, mask=mask: m(IDS, attention_mask=mask)) == pytest.approx(expected, 1e-4)
    packed, positions = torch.cat(rows, 1), torch.cat([torch.arange(row.shape[1]) for row in rows])[None]
    assert watched(model, lambda m: m(packed, position_ids=positions, use_cache=False)) == pytest.approx(expected, 1e-4)

    plain = own.randomised(Parent(nn.ModuleList([nn.Sequential(nn.Linear(16, 16), nn.Tanh())])))
    expected = watched(plain, *(partial(logits, ids=row) for row in rows), attention=False)
    for told in ({"mask": real}, {"padding_mask": ~real}, {"attention_mask": real.double().log()}):
        assert watched(plain, lambda m, told=told: m(IDS, **told), attention=False) == pytest.approx(expected, 1e-5)
    with pytest.warns(UserWarning, match="does not show which tokens are padding"):
        assert not watched(plain, lambda m: m(IDS[:2], mask=real[:2]), attention=False)
    with pytest.raises(ValueError, match="padded or packed"):
        ghostprefix.outliers(model, inputs={"input_ids": IDS, "attention_mask": real})


def test_a_token_after_a_cache_is_not_the_first(llama):
    cache = llama(IDS[:, :4], use_cache=True).past_key_values
    assert "first_token_norm_ratio" not in watched(llama, lambda m: m(IDS[:, 4:], None, None, cache))


def test_a_copy_is_not_watched_and_needs_none_of_our_code():
    model, alone = own.net(), watched(own.net(), logits)
    with ghostprefix.Monitor(model, attention=True) as monitor:
        twin, pickled = copy.deepcopy(model), pickle.dumps(model)
        model(IDS), twin(IDS[:1]), pickle.loads(pickled)(IDS[:1])
    assert monitor.read() == alone and b"ghostprefix" not in pickled


class Odd(own.Mixer):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x):
        return self.run(super().forward, x)


@pytest.mark.parametrize(
    ("run", "shape", "left_out"),
    [
        (lambda attend, x: attend(x.reshape(-1, 3, 16)).reshape(x.shape), (2, 6, 16), ["attention"]),
        (lambda attend, x: attend(x.flatten(2).mT).mT.reshape(x.shape), (2, 16, 3, 3), ["attention", FIGURES[2]]),
        (lambda attend, x: {"count": 3, "states": attend(x)}, (2, 6, 16), []),
        (lambda attend, x: (attend(x), x), (2, 6, 16), ["hidden states"]),
        (lambda attend, x: attend(x).argmax(), (2, 6, 16), ["hidden states"]),
    ],
)
def test_what_it_cannot_measure_it_names(run, shape, left_out, recwarn):
    model = ghostprefix.wrap(nn.Sequential(Odd(run)))
    with ghostprefix.Monitor(model, attention=True) as monitor:
        model(torch.randn(shape))
    found = monitor.read()
    assert [*monitor.unmeasured] == [f"{what} of 0" for what in left_out] and len(recwarn) == len(left_out)
    assert ("block_kurtosis" in found) == ("hidden states" not in left_out)
    assert ("ghost_attention" in found) == ("attention" not in left_out)


def test_a_trainers_reporters_get_the_figures(llama, tmp_path):
    pytest.importorskip("accelerate")
    reported = []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.append(dict(logs))

    options = {"max_steps": 2, "learning_rate": 0.0, "logging_steps": 1, "use_cpu": True, "report_to": []}
    rows, callbacks = [{"input_ids": ids, "labels": ids} for ids in IDS], [Reporter(), ghostprefix.MonitorCallback()]
    Trainer(llama, TrainingArguments(tmp_path, **options), train_dataset=rows, callbacks=callbacks).train()
    assert reported[1]["block_kurtosis"] == pytest.approx(watched(llama, logits)["block_kurtosis"], 1e-4)
    assert not llama.model.layers[0]._forward_hooks


def test_finetune_has_a_flag(cli, folder, text_file, tmp_path):
    pytest.importorskip("accelerate")
    short = ["--steps", 1, "--seq-len", 16, "--eval-tokens", 32, "--no-refit"]
    assert "block_kurtosis" in cli("finetune", folder, text_file, "-o", tmp_path, *short, "--monitor").stderr
    assert json.loads((tmp_path / "history.json").read_text())["history"][0]["block_inf_norm"] > 0
