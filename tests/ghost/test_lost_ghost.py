"""Ways in which other tools take the ghost away, and what must not be mistaken for one."""

import copy
import gc
import weakref
from types import MethodType

import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import ghostprefix
from ghostprefix import UnsupportedModelError
from ghostprefix.ghost.transformers import tested
from tests import zoo
from tests.oracle import TOLERANCE, assert_exact, error, explicit, tokens

IDS = tokens(1, 7)


def logits(model, length=7):
    return model(IDS[:, :length]).logits


@pytest.mark.parametrize("part", ["", "model.layers.1", "model.layers.1.self_attn"])
@pytest.mark.parametrize(
    "kinds", [["_forward_hooks"], ["_forward_pre_hooks"], ["_forward_hooks", "_forward_pre_hooks"]]
)
def test_cleared_hooks_are_refused_and_wrap_mends_them(llama, part, kinds):
    expected = logits(explicit(llama, 2))
    for module in ghostprefix.wrap(llama, n=2).get_submodule(part).modules():
        for kind in kinds:
            getattr(module, kind).clear()
    assert not ghostprefix.is_wrapped(llama)
    if part or len(kinds) == 1:  # with no hook left at all, no code of ours runs
        with pytest.raises(UnsupportedModelError, match="hooks"):
            logits(llama)
    assert error(logits(ghostprefix.wrap(llama)), expected) <= TOLERANCE


def test_a_replaced_backbone_is_refused_and_wrap_mends_it(llama):
    expected, spare = logits(explicit(llama, 2)), copy.deepcopy(llama.model)
    ghostprefix.wrap(llama, n=2).model = spare
    with pytest.raises(UnsupportedModelError, match="backbone was replaced"):
        logits(llama)
    assert error(logits(ghostprefix.wrap(llama)), expected) <= TOLERANCE


@pytest.mark.parametrize("on", ["instance", "class"])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_patched_layer_must_call_its_attention(monkeypatch, model_type, on):
    def forward(layer, hidden_states, **kwargs):
        attend = layer.self_attn.forward if is_direct else layer.self_attn
        return hidden_states + attend(hidden_states=layer.input_layernorm(hidden_states), **kwargs)[0]

    def run(model):
        layer = model.model.layers[1]
        monkeypatch.setattr(
            *(layer, "forward", MethodType(forward, layer)) if on == "instance" else (type(layer), "forward", forward)
        )
        return logits(model, 1)

    stock, is_direct = zoo.tiny(model_type), False
    wrapped = ghostprefix.wrap(copy.deepcopy(stock))
    assert error(run(wrapped), run(explicit(stock))) <= TOLERANCE
    is_direct = True
    with pytest.raises(UnsupportedModelError, match="went round its attention's hooks"):
        run(wrapped)


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.1.self_attn"])
@pytest.mark.parametrize("wrapper", [checkpoint_wrapper, lambda module: torch.compile(module, backend="eager")])
def test_a_wrapper_round_a_part_is_no_loss(llama, part, wrapper):
    def run(model):
        model.set_submodule(part, wrapper(model.get_submodule(part)))
        with torch.compiler.set_stance("force_eager"):
            return model(IDS, use_cache=False).logits

    assert_exact(llama, run)


def test_torchs_context_parallelism_is_refused(llama, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.experimental import context_parallel

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        sharded = {"buffers": [IDS[:, :4].clone()], "buffer_seq_dims": [1]}
        with (
            context_parallel(init_device_mesh("cpu", (1,)), **sharded),
            pytest.raises(UnsupportedModelError, match="each shard"),
        ):
            logits(ghostprefix.wrap(llama))
    finally:
        distributed.destroy_process_group()


def test_accelerates_context_parallelism_is_refused(llama):
    pytest.importorskip("accelerate.big_modeling")._attach_context_parallel_hooks(ghostprefix.wrap(llama))
    with pytest.raises(UnsupportedModelError, match="each shard"):
        logits(llama)


def test_an_attention_function_that_took_the_stock_ones_name_is_refused_until_it_is_vouched_for(llama, monkeypatch):
    expected, sdpa = logits(explicit(llama)), ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", lambda *args, **kwargs: sdpa(*args, **kwargs))
    with pytest.raises(UnsupportedModelError, match="sequence parallelism"):
        logits(ghostprefix.wrap(llama))
    assert error(logits(ghostprefix.wrap(llama, allow_untested=True)), expected) <= TOLERANCE
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    with pytest.raises(UnsupportedModelError, match="each shard"):
        logits(llama)


def test_a_version_of_transformers_that_was_not_run_is_called_untested(llama, monkeypatch):
    monkeypatch.setattr(tested.transformers, "__version__", "5.99.0")
    monkeypatch.setattr(transformers, "__version__", "5.99.0")
    with pytest.warns(UserWarning, match=r"untested on 5\.99\.0"):
        ghostprefix.wrap(llama)


@pytest.fixture
def without_the_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_attention_weights_are_freed(without_the_collector):
    model, seen = ghostprefix.wrap(zoo.tiny("llama")), []
    model.model.layers[0].self_attn.register_forward_hook(
        lambda *args: seen.append(weakref.ref(args[2][1])), prepend=True
    )
    with torch.no_grad():
        logits(model)
    assert [weights() for weights in seen] == [None]


def test_del_frees_a_model_at_once(folder, tmp_path, without_the_collector):
    model = ghostprefix.wrap(copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder)))
    logits(model)
    parts = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
    del model
    assert not any(part() is not None for part in parts)
