import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, assert_exact, error, explicit, tokens

IDS = tokens(2, 7)


def logits(model):
    return model(IDS).logits


def test_wrap_is_in_place_and_adds_no_state(stock):
    cls, keys, config = type(stock), list(stock.state_dict()), stock.config.to_dict()
    backend = stock.config._attn_implementation
    assert not ghostprefix.is_wrapped(stock)
    assert ghostprefix.wrap(stock) is stock
    assert ghostprefix.is_wrapped(stock)
    assert (type(stock), list(stock.state_dict()), stock.config.to_dict()) == (cls, keys, config)
    assert stock.config._attn_implementation == backend
    assert not any("forward" in vars(module) for module in stock.modules())


def test_wrapping_twice_gives_one_ghost(stock):
    expected = logits(explicit(stock))
    ghostprefix.wrap(ghostprefix.wrap(stock))
    ghostprefix.wrap(stock.base_model)
    assert error(logits(stock), expected) <= TOLERANCE


def test_unwrap_restores_the_stock_model(stock):
    before, expected = zoo.fingerprint(stock), logits(stock)
    assert ghostprefix.unwrap(ghostprefix.wrap(stock, n=2)) is stock
    assert not ghostprefix.is_wrapped(stock)
    assert zoo.fingerprint(stock) == before
    assert torch.equal(logits(stock), expected)


def test_n_cannot_change_while_wrapped(llama):
    with pytest.raises(ValueError, match="already wrapped with n=2"):
        ghostprefix.wrap(ghostprefix.wrap(llama, n=2), n=3)


def test_disabled_nests_and_survives_an_error(stock):
    plain, expected = logits(stock), logits(explicit(stock))
    ghostprefix.wrap(stock)
    with pytest.raises(KeyError), ghostprefix.disabled(stock):
        with ghostprefix.disabled(stock):
            assert torch.equal(logits(stock), plain)
        assert torch.equal(logits(stock), plain)
        raise KeyError
    assert error(logits(stock), expected) <= TOLERANCE


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_copies_are_wrapped_and_independent(stock, duplicate):
    original = copy.deepcopy(stock)
    plain, expected = logits(stock), logits(explicit(stock))
    with ghostprefix.disabled(ghostprefix.wrap(original)):
        twin = duplicate(original)
        assert error(logits(twin), expected) <= TOLERANCE
    assert torch.equal(logits(ghostprefix.unwrap(twin)), plain)
    assert error(logits(original), expected) <= TOLERANCE


def test_threads(stock):
    batches = [tokens(1 + i % 2, 1 + i % 5, seed=i) for i in range(16)]

    def run(model):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda ids: model(ids).logits, batches))

    assert_exact(stock, run)


def test_disabled_leaves_other_threads_alone(llama):
    expected, seen = logits(explicit(llama)), []
    with ghostprefix.disabled(ghostprefix.wrap(llama)):
        thread = threading.Thread(target=lambda: seen.append(logits(llama)))
        thread.start()
        thread.join()
    assert error(seen[0], expected) <= TOLERANCE
