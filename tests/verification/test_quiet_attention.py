import copy

import pytest
import torch
from torch import nn

from ghostprefix import QuietAttention


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 5, 8)


def torch_attention(quiet, x, *, add_zero_attn, **masks):
    """With `add_zero_attn`, PyTorch appends a zero key and value, which is softmax_1."""
    module = nn.MultiheadAttention(8, 2, batch_first=True, add_zero_attn=add_zero_attn)
    module.in_proj_weight, module.in_proj_bias = quiet.in_proj.weight, quiet.in_proj.bias
    module.out_proj = quiet.out_proj
    return module(x, x, x, **masks)[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["boolean", "integer", "additive", "3d", "4d"])
def test_equals_torch_with_a_zero_key(x, causal, form):
    quiet = QuietAttention(8, 2, causal=causal)
    keep = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0]]).bool()
    mask = {
        "boolean": keep,
        "integer": keep.long(),
        "additive": keep.float().log(),
        "3d": keep[:, None].expand(2, 5, 5),
        "4d": keep[:, None, None],
    }[form]
    masks = {"key_padding_mask": ~keep, "attn_mask": torch.ones(5, 5).triu(1).bool() & causal}
    torch.testing.assert_close(quiet(x, mask), torch_attention(quiet, x, add_zero_attn=True, **masks))
    assert not torch.allclose(quiet(x, mask), torch_attention(quiet, x, add_zero_attn=False, **masks), atol=1e-2)


def test_a_token_that_sees_nothing_is_quiet(x):
    output = QuietAttention(8, 2, bias=False)(x.requires_grad_(), torch.zeros(2, 5, dtype=torch.bool))
    output.sum().backward()
    assert not output.any() and x.grad.isfinite().all()


def test_dropout_acts_in_training_alone(x):
    quiet = QuietAttention(8, 2, dropout=0.5)
    assert not torch.equal(quiet(x), quiet(x))
    assert torch.equal(quiet.eval()(x), quiet(x))


def test_bad_shapes_are_named(x):
    with pytest.raises(ValueError, match="multiple of num_heads=3"):
        QuietAttention(8, 3)
    with pytest.raises(ValueError, match=r"mask of shape \[5, 5\]"):
        QuietAttention(8, 2)(x, torch.ones(5, 5))
    with pytest.raises(ValueError, match="batch, tokens"):
        QuietAttention(8, 2)(x[0])


def with_quiet_attention(model):
    """Also returns the same model with torch's own zero key and value, which is softmax_1 by another way."""
    quiet, expected = copy.deepcopy(model), copy.deepcopy(model)
    for parent, other in zip(list(quiet.modules()), expected.modules(), strict=True):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.MultiheadAttention):
                setattr(parent, name, QuietAttention.like(child))
                getattr(other, name).add_zero_attn = True
    return quiet, expected


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("is_padded", [True, False])
def test_stands_in_within_torchs_transformer_and_its_fused_path(batch_first, is_padded):
    torch.manual_seed(0)
    stock = nn.Transformer(16, 2, 2, 1, 32, dropout=0.0, batch_first=batch_first).double()
    for parameter in stock.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    source, target = (torch.randn(3, length, 16).double().transpose(0, 1 - batch_first) for length in (5, 4))
    padding = torch.arange(5) >= torch.tensor([[5], [2], [4]]) if is_padded else None
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = torch.ones(4, 4, dtype=torch.bool).triu(1)
    quiet, explicit = with_quiet_attention(stock)
    expected = explicit.train()(source, target, **masks, tgt_is_causal=False)
    torch.testing.assert_close(quiet(source, target, **masks), expected)
    with torch.no_grad():
        torch.testing.assert_close(quiet.eval()(source, target, **masks), expected)
        assert (stock.eval()(source, target, **masks) - expected).abs().max() > 0.01


def test_as_multihead_attention_it_returns_weights_and_must_know_its_layout():
    x, theirs = torch.randn(5, 2, 8), nn.MultiheadAttention(8, 2)
    ours, theirs.add_zero_attn = QuietAttention.like(theirs), True
    mask = torch.randn(4, 5, 5)
    output, weights = theirs(x, x, x, attn_mask=mask)
    torch.testing.assert_close(ours(x, x, x, attn_mask=mask), (output, weights[..., :-1]))
    with pytest.raises(ValueError, match="batch_first"):
        QuietAttention(8, 2)(x, x, x)
