"""Small models of one's own, each of which can also attend by softmax_n's formula."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Mixer(nn.Module):
    """Grouped heads, a scale of its own, biases, a cache, and a name that says nothing."""

    formula = None  # an n

    def __init__(self, width=16):
        super().__init__()
        self.qkv, self.out, self.dropout, self.past = nn.Linear(width, 2 * width), nn.Linear(width, width), 0.0, None

    def forward(self, x, mask=None, use_cache=False):
        q, k, v = self.qkv(x).unflatten(-1, (8, -1)).transpose(1, 2).split([4, 2, 2], 1)
        is_causal = mask is None and (self.past is None or not use_cache)
        if use_cache:
            self.past = k, v = (
                (k, v) if self.past is None else [torch.cat(x, 2) for x in zip(self.past, (k, v), strict=True)]
            )
        return self.out(self.mix(q, k, v, mask, is_causal).transpose(1, 2).flatten(2))

    def mix(self, q, k, v, mask, is_causal):
        if self.formula is None:
            return F.scaled_dot_product_attention(q, k, v, mask, self.dropout, is_causal, scale=0.7, enable_gqa=True)
        scores = q @ k.repeat_interleave(2, 1).mT * 0.7
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else mask
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
        return scores.exp() / (self.formula + scores.exp().sum(-1, keepdim=True)) @ v.repeat_interleave(2, 1)


class ByHand(Mixer):
    def mix(self, q, k, v, mask, is_causal):
        return (q @ k.repeat_interleave(2, 1).mT).softmax(-1) @ v.repeat_interleave(2, 1)


class Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.norm, self.mixer, self.mlp = nn.LayerNorm(16), mixer, nn.Linear(16, 16)

    def forward(self, x, *args):
        x = x + self.mixer(self.norm(x), *args)
        return x + self.mlp(x).tanh()


class Net(nn.Module):
    reentrant = None  # or how to checkpoint

    def __init__(self, *mixers):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(96, 16), nn.ModuleList(map(Block, mixers)), nn.Linear(16, 96)

    def forward(self, ids, *args):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, *args) if self.reentrant is None else checkpoint(block, x, *args, use_reentrant=self.reentrant)
        return self.head(x)


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return model.double()


def net(*mixers):
    return randomised(Net(*mixers or (Mixer(), Mixer())))


def by_formula(model, *n):
    model = copy.deepcopy(model)
    for block, each in zip(model.blocks, n * len(model.blocks), strict=False):
        block.mixer.formula = each
    return model
