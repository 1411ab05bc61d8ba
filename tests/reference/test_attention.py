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
