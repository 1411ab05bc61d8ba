import pytest
import torch

import ghostprefix
from tests import zoo
from tests.oracle import assert_exact, gradients, tokens


def loss_of(model):
    ids = tokens(2, 9)
    mask = torch.ones_like(ids)
    mask[1, 6:] = 0
    return model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss


def test_every_parameter(stock):
    def run(model):
        loss_of(model.train()).backward()
        assert len(gradients(model)) == len(list(model.parameters()))
        return gradients(model)

    assert_exact(stock, run)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("generate_between", [False, True])
def test_checkpointing(stock, reentrant, generate_between):
    def run(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = loss_of(model.train())
        if generate_between:
            model.eval().generate(tokens(1, 3), max_new_tokens=2, do_sample=False, pad_token_id=0)
            model.train()
        loss.backward()
        return gradients(model)

    assert_exact(stock, run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", zoo.few(1, ["eager", "sdpa"]))
@pytest.mark.parametrize(
    ("model_type", "depth"), [("llama", "num_hidden_layers"), ("gpt2", "n_layer"), ("gpt_neox", "num_hidden_layers")]
)
def test_finite_in_a_deep_model(model_type, depth, backend, dtype):
    model = ghostprefix.wrap(zoo.tiny(model_type, backend=backend, **{depth: 40}).to(dtype).train())
    loss_of(model).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert model.get_input_embeddings().weight.grad.any()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_backward_inside_disabled_is_stock(llama, reentrant):
    llama.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss_of(llama).backward()
    expected = gradients(llama)
    llama.zero_grad()
    with ghostprefix.disabled(ghostprefix.wrap(llama)):
        loss_of(llama).backward()
    torch.testing.assert_close(gradients(llama), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("forward_is_stock", [True, False])
def test_recomputing_on_the_other_side_of_disabled_raises(llama, reentrant, forward_is_stock):
    llama.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    ghostprefix.wrap(llama)
    with pytest.raises(ValueError, match="same side"):
        if forward_is_stock:
            with ghostprefix.disabled(llama):
                loss = loss_of(llama)
            loss.backward()
        else:
            loss = loss_of(llama)
            with ghostprefix.disabled(llama):
                loss.backward()
