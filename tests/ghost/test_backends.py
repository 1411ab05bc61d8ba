import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorWithFlattening

import ghostprefix
from ghostprefix import UnsupportedModelError
from tests import flash, zoo
from tests.oracle import TOLERANCE, error, explicit, gradients, tokens

MASK = torch.tensor([[1] * 9, [0] * 4 + [1] * 5, [1] * 3 + [0] * 6])
LENGTHS = [4, 1, 6]


def plain(model):
    return model(tokens(2, 9).to(model.device)).logits


def one_row(model):
    return model(tokens(1, 9).to(model.device)).logits


def padded(model):
    return model(tokens(3, 9).to(model.device), attention_mask=MASK.to(model.device)).logits[MASK.bool()]


def packed(model):
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(model.device)
    return model(tokens(1, 11).to(model.device), position_ids=positions, use_cache=False).logits


def flattened(model):
    rows = [{"input_ids": ids.tolist()} for ids in tokens(11).split(LENGTHS)]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    batch = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in batch.items()}
    model(**batch, use_cache=False).loss.backward()
    return gradients(model)


def two_turns(model, mask):
    ids, mask, logits, cache = tokens(len(mask), 9).to(model.device), mask.to(model.device), [], {}
    for start, end in ((0, 5), (5, 6), (6, 9)):
        output = model(ids[:, start:end], attention_mask=mask[:, :end], use_cache=True, **cache)
        cache = {name: output[name] for name in ["cache" if "cache" in output else "past_key_values"]}
        logits.append(output.logits)
    return torch.cat(logits, 1)[mask.bool()]


def cached(model):
    return two_turns(model, MASK[:1])


def cached_and_padded(model):
    return two_turns(model, MASK[:2])


def static_cache(model):
    options = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True, "min_new_tokens": 3}
    ids, mask = tokens(2, 9).to(model.device), MASK[:2].to(model.device)
    return model.generate(ids, attention_mask=mask, max_new_tokens=3, cache_implementation="static", **options).logits


CALLS = [plain, one_row, padded, packed, flattened, cached, cached_and_padded]


@pytest.fixture(autouse=True)
def _flash_stand_in(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        flash.install(monkeypatch)


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("call", [*CALLS, static_cache])
def test_flash(llama, call, n):
    expected = call(explicit(llama, n))
    assert error(call(ghostprefix.wrap(flash.on_backend(llama), n=n)), expected) <= TOLERANCE
    assert error(call(flash.on_backend(llama)), expected) > 0.01


@pytest.mark.parametrize("call", CALLS)
def test_the_stand_in_equals_sdpa_on_a_stock_model(llama, call):
    assert error(call(flash.on_backend(llama)), call(llama)) <= TOLERANCE


@pytest.mark.parametrize("call", [plain, padded, packed, cached])
def test_flash_is_exact_within_a_sliding_window_and_refused_past_it(call):
    stock = zoo.tiny("mistral", sliding_window=10)
    assert error(call(ghostprefix.wrap(flash.on_backend(stock))), call(explicit(stock))) <= TOLERANCE
    with pytest.raises(UnsupportedModelError, match="would slide past the ghost"):
        call(ghostprefix.wrap(flash.on_backend(zoo.tiny("mistral", sliding_window=6))))


@pytest.mark.parametrize("call", [plain, padded, packed, cached_and_padded])
def test_flex(call):
    stock = zoo.tiny("mistral").float()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = call(explicit(stock, 2))
        assert error(call(ghostprefix.wrap(flash.on_backend(stock, "flex_attention"), n=2)), expected) <= TOLERANCE
        assert error(call(flash.on_backend(stock, "flex_attention")), expected) > 0.01


def test_an_unpadded_batch_keeps_the_mask_free_causal_kernel(llama, monkeypatch):
    calls, sdpa = [], F.scaled_dot_product_attention

    def spy(*args, **kwargs):
        calls.append((kwargs["attn_mask"], bool(kwargs["is_causal"])))
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    ghostprefix.wrap(llama)(tokens(2, 9), attention_mask=torch.ones(2, 9))
    assert calls == [(None, True)] * 4


def test_an_unknown_back_end_is_refused_at_wrap_and_later(llama):
    with pytest.raises(UnsupportedModelError, match="formula_1"):
        ghostprefix.wrap(explicit(llama))
    with pytest.raises(UnsupportedModelError, match="formula_1"):
        plain(explicit(ghostprefix.wrap(llama)))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["eager", "sdpa", "flex_attention", "flash_attention_2"])
@pytest.mark.parametrize("call", CALLS)
def test_on_a_gpu(llama, call, backend):
    if backend == "flash_attention_2":
        pytest.importorskip("flash_attn")
    llama.cuda()
    expected, stock = call(explicit(llama)), call(flash.on_backend(llama, "sdpa"))
    half = flash.on_backend(llama, backend).half()
    rounding = error(call(flash.on_backend(half, backend)), stock)
    assert error(call(ghostprefix.wrap(half)), expected) <= 4 * rounding < error(stock, expected)


@pytest.mark.gpu
def test_verify_on_a_gpu(llama):
    assert ghostprefix.verify(llama.to("cuda", torch.bfloat16)).passed
