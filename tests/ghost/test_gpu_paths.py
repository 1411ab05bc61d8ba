"""What matters on an accelerator, as far as a CPU can show it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from transformers import StaticCache

import ghostprefix
from ghostprefix import running as precision
from ghostprefix.ghost.transformers import attention
from ghostprefix.ghost.transformers.fast import flex
from ghostprefix.options import Training
from ghostprefix.training import arguments
from ghostprefix.training.trainer import excess
from tests import flash, zoo
from tests.oracle import TOLERANCE, assert_exact, error, explicit, gradients, tokens

ROWS = [[4, 1, 6], [11], [9, 1, 1]]


def packed_rows(rows=ROWS, *, with_bounds=True):
    """As TRL's collator gives them."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    lengths = torch.tensor([0, *(length for row in rows for length in row)])
    bounds, longest = lengths.cumsum(0).int(), int(lengths.max())
    stated = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds.clone(), "max_length_q": longest}
    stated["max_length_k"] = longest
    return {"input_ids": tokens(*positions.shape), "position_ids": positions} | (stated if with_bounds else {})


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])
def test_flash_takes_several_packed_rows(model_type, n, monkeypatch):
    def run(model):
        logits = model(**packed_rows(), use_cache=False).logits
        logits.square().mean().backward()
        return logits, gradients(model)

    flash.install(monkeypatch)
    stock = zoo.tiny(model_type, attention_bias=True)
    expected = run(explicit(stock, n))
    assert error(run(ghostprefix.wrap(flash.on_backend(stock), n=n)), expected) <= TOLERANCE
    assert error(run(flash.on_backend(stock)), expected) > 0.01


@pytest.mark.parametrize("name", ["cu_seq_lens_k", "both"])
def test_flash_refuses_bounds_that_would_misplace_a_ghost(llama, monkeypatch, name):
    flash.install(monkeypatch)
    inputs = packed_rows()
    inputs["cu_seq_lens_k"][3] += 1
    if name == "both":
        inputs["cu_seq_lens_q"][3] += 1
    with pytest.raises(ghostprefix.UnsupportedModelError, match="must end with each row"):
        ghostprefix.wrap(flash.on_backend(llama))(**inputs, use_cache=False)


@pytest.mark.parametrize("with_bounds", [True, False])
def test_flash_makes_no_layer_wait_for_the_device(llama, monkeypatch, with_bounds):
    flash.install(monkeypatch)
    inputs = packed_rows(ROWS[:1], with_bounds=with_bounds)
    assert flash.syncs_a_layer(ghostprefix.wrap(flash.on_backend(llama)), **inputs) == 0
    assert with_bounds or flash.syncs_a_layer(flash.on_backend(llama), **inputs) > 0  # so the count can see them


@pytest.mark.slow
@pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="its stock flash code does not compile")
def test_flash_compiles_without_a_graph_break(monkeypatch):
    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
        queries, keys = torch.arange(len(q)), torch.arange(len(k))
        own, theirs = (torch.bucketize(x, b, right=True) for x, b in ((queries, cu_seqlens_q), (keys, cu_seqlens_k)))
        sees = (own[:, None] == theirs) & ((queries - cu_seqlens_q[own])[:, None] >= keys - cu_seqlens_k[theirs])
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True).transpose(0, 1).contiguous()

    monkeypatch.setattr(flash, "flash_attn_varlen_func", varlen)  # one that the compiler can trace
    flash.install(monkeypatch)
    stock, inputs = zoo.tiny("llama", attention_bias=True, num_hidden_layers=1), packed_rows() | {"use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(ghostprefix.wrap(flash.on_backend(stock)), backend="eager", fullgraph=True)
    expected = explicit(stock)(**inputs).logits
    assert error(compiled(**inputs).logits, expected) <= TOLERANCE < 0.01 < error(stock(**inputs).logits, expected)


@pytest.mark.parametrize(("length", "n"), [(512, 1), (500, 3), (384, 130), (640, 1)])
def test_flex_blocks_cover_what_a_mask_built_anew_has(length, n):
    def sees(batch, head, query, key):
        return (key <= query) & (query - key < 300 + 500 * batch)

    def full(mask):
        return BlockMask.from_kv_blocks(mask.full_kv_num_blocks, mask.full_kv_indices).to_dense()

    ours = flex.with_ghost(create_block_mask(sees, 2, None, length, length, "cpu"), n, n)
    exact = create_block_mask(ours.mask_mod, 2, None, length + n, length + n, "cpu")
    real = slice(-(-n // 128), None)  # what the ghost's own rows see does not matter
    assert ours.shape == exact.shape and (ours.to_dense() >= exact.to_dense()).all()
    assert (full(ours) <= full(exact))[..., real, :].all() and (length < 640 or full(ours).any())


def test_a_mask_that_changes_in_place_between_forwards_is_read_again(llama):
    def run(model):
        mask = torch.zeros(1, 1, 6, 6, dtype=torch.float64)
        model(tokens(1, 6), attention_mask=mask)
        return model(tokens(1, 6), attention_mask=mask.index_fill_(3, torch.tensor(2), -1e9)).logits

    assert_exact(llama, run)


def decode(model, cache, start, end):
    positions = torch.arange(start, end)
    more = {"cache_position": positions} if zoo.IS_TRANSFORMERS_4 else {}
    return model(tokens(2, 12)[:, positions], None, positions[None], cache, **more).logits


@pytest.mark.parametrize("between", ["nothing", "deepcopy", "pickle", "reorder", "reset"])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_static_cache_stays_right(model_type, between):
    @torch.no_grad()
    def run(model):
        cache = StaticCache(config=model.config, max_cache_len=12)
        logits = [decode(model, cache, 0, 2), decode(model, cache, 2, 3)]
        cache = {"deepcopy": copy.deepcopy, "pickle": lambda c: pickle.loads(pickle.dumps(c))}.get(
            between, lambda c: c
        )(cache)
        if between == "reset":
            cache.reset()
            decode(model, cache, 0, 3)
        for step in range(3, 12):
            logits.append(decode(model, cache, step, step + 1))
            if between == "reorder":
                cache.reorder_cache(torch.tensor([1, 0]))
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    assert_exact(zoo.tiny(model_type, backend="sdpa"), run)


@torch.no_grad()
@pytest.mark.parametrize("is_compiled", zoo.few(1, [False, True]))
def test_a_static_cache_is_not_copied(is_compiled, monkeypatch):
    stock = zoo.tiny("llama", backend="sdpa", attention_bias=True, num_hidden_layers=1)
    expected, cache = explicit(stock)(tokens(2, 12)).logits[:, 4:7], StaticCache(config=stock.config, max_cache_len=12)
    decode(model := ghostprefix.wrap(stock), cache, 0, 4)
    for module in ("slot", "transformers.fast.cache"):
        monkeypatch.setattr(f"ghostprefix.ghost.{module}.prepend_zeros", None)
    torch.compiler.reset()
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    assert error(torch.cat([decode(model, cache, i, i + 1) for i in range(4, 7)], 1), expected) <= TOLERANCE


@pytest.mark.parametrize("n", [1, 2])
def test_cudas_faulty_layout_is_avoided(n, monkeypatch):
    shapes, sdpa = [], F.scaled_dot_product_attention
    stock = zoo.tiny("llama", backend="sdpa", attention_bias=True, num_key_value_heads=1)

    def spy(query, key, *args, **kwargs):
        shapes.append((query.shape[2] % 32, key.shape[2] % 32))
        return sdpa(query, key, *args, **kwargs)

    @torch.no_grad()
    def run(model):
        mask = (torch.arange(34 - n) >= torch.tensor([[0], [5]])).long()
        prompt = model(tokens(2, 33 - n), attention_mask=mask[:, :-1], use_cache=True)
        cache = prompt["cache" if "cache" in prompt else "past_key_values"]
        return prompt.logits[:, 5:], model(tokens(2, 1), mask, None, cache).logits

    monkeypatch.setattr(attention, "_has_tail_bug", lambda device: True)
    assert_exact(stock, run, n=n)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    run(ghostprefix.wrap(stock, n=n))
    assert shapes[:4] == [(2, 2)] * 4


def test_the_faulty_layout_is_cudas_alone(monkeypatch):
    affected = []
    for version, device in (("2.13.0", "cuda:1"), ("2.13.0", "cpu"), ("2.14.0", "cuda")):
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
        affected.append(attention._has_tail_bug(torch.device(device)))
    assert affected == [True, False, False]


def test_the_trainer_takes_the_gpu_that_was_asked_for(tmp_path, monkeypatch):
    current, second = [], torch.device("cuda:1")
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(arguments, "has_bfloat16", lambda device: False)
    options = Training(tmp_path, eval_tokens=1, batch_size=1, lr=1.0, overrides={"fp16": False})
    settings = arguments.training_arguments(options, tmp_path, second, {})
    try:
        assert settings.device == settings.distributed_state.device == current[-1] == second and settings.n_gpu == 1
    finally:
        settings.distributed_state._reset_state()


def test_the_penalty_takes_a_mask_from_another_device():
    with FakeTensorMode():
        assert excess(torch.ones(2, 5, 8, device="cuda"), torch.ones(2, 5)).is_cuda


def test_mps_is_asked_for_no_float64():
    with FakeTensorMode():
        doubles = [
            torch.ones(2, device=precision.float64_device(torch.device(device))).double() for device in ("mps", "cuda")
        ]
    assert [(each.device.type, each.dtype) for each in doubles] == [("cpu", torch.float64), ("cuda", torch.float64)]


def test_a_model_visits_the_cpu_for_float64_and_comes_back(llama, monkeypatch):
    moves = []
    monkeypatch.setattr(precision, "float64_device", lambda device: "elsewhere")
    monkeypatch.setattr(type(llama), "to", lambda model, device: moves.append(str(device)))
    assert ghostprefix.verify(llama.float()).passed
    assert len(moves) > 2 and moves == ["elsewhere", "cpu"] * (len(moves) // 2)


@pytest.mark.parametrize("sinks", [False, True])
def test_an_export_wraps_while_zero_3_holds_its_weights(folder, tmp_path, sinks):
    if sinks and zoo.IS_TRANSFORMERS_4:
        pytest.skip("needs transformers 5")
    ghostprefix.export(folder, tmp_path / "out", sinks=sinks)
    model = ghostprefix.unwrap(ghostprefix.load(tmp_path / "out"))
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
    assert ghostprefix.is_wrapped(ghostprefix.wrap(model))
