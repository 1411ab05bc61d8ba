"""Attention and routers, put together from parts as people write them by hand. Each can also be its own oracle."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 16, 2


def split(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def windows(x, size=3):
    return torch.cat([x[:, :, 1 - size :], x], 2).unfold(2, size, 1).mT


def in_slices(q, k):
    scores = q.new_zeros(*q.shape[:-1], k.shape[-2])
    for head in range(HEADS):
        scores[:, head] = q[:, head] @ k[:, head].mT
    return scores


def rotated(x):
    turns = torch.polar(torch.ones(()).to(x), torch.arange(x.shape[2]).to(x)[:, None] / torch.arange(1, 5))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)


TOKENS = {
    "as they are": lambda m, x: x,
    "normalised": lambda m, x: m.norm(x),
    "LSTM": lambda m, x: m.lstm(x)[0],
    "GRU": lambda m, x: m.gru(x)[0],
    "convolved": lambda m, x: m.conv(x.mT).mT,
}
VECTORS = {
    "projected": lambda m, x: [*map(split, m.qkv(x).chunk(3, -1))],
    "unprojected": lambda m, x: [split(m.out(x)), split(x), split(x)],
    "rotary": lambda m, x: [*map(rotated, map(split, m.qkv(x).chunk(3, -1)[:2])), split(m.qkv(x)[..., -WIDTH:])],
    "normed keys": lambda m, x: [F.rms_norm(split(each), [8], m.gain) for each in m.qkv(x).chunk(3, -1)],
    "with memory": lambda m, x: [
        torch.cat([m.memory.expand(len(x), -1, -1, -1)[:, :, :rows], split(each)], 2)
        for rows, each in zip((0, 2, 2), m.qkv(x).chunk(3, -1), strict=False)
    ],
}
KEYS = {  # for each query, as [batch, heads, queries or 1, keys, width]
    "all": lambda x: x[:, :, None],
    "unfolded": windows,
    "stacked": lambda x: torch.stack([x.roll(shift, 2) for shift in range(3)], 3),
    "gathered": lambda x: x[:, :, (torch.arange(x.shape[2])[:, None] - torch.arange(3)) % x.shape[2]],
}
SCORES = {
    "matmul": lambda m, q, k: (q[..., None, :] @ k.mT)[..., 0, :],
    "einsum": lambda m, q, k: torch.einsum("bhqd,bhqkd->bhqk", q, k),
    "summed": lambda m, q, k: (q[..., None, :] * k).sum(-1),
    "additive": lambda m, q, k: m.score((q[..., None, :] + k).tanh())[..., 0],
    "cosine": lambda m, q, k: 3 * F.cosine_similarity(q[..., None, :], k, -1),
    "distance": lambda m, q, k: -torch.cdist(q[..., None, :], k)[..., 0, :] / 2,
    "in slices": lambda m, q, k: in_slices(q, k[:, :, 0]),
}
ADJUSTMENTS = {
    "none": lambda m, s: s,
    "scaled in place": lambda m, s: s.clone().mul_(0.5),
    "biased": lambda m, s: s + m.table[: s.shape[-2], : s.shape[-1]],
    "capped": lambda m, s: 4 * (s / 4).tanh(),
    "masked": lambda m, s: s.masked_fill(torch.ones(s.shape[-2:], dtype=torch.bool).triu(2), -torch.inf),
    "top two": lambda m, s: s.masked_fill(s < s.topk(2).values[..., -1:], -1e9),
    "talking heads": lambda m, s: m.talk(s),
}
SUMS = {
    "matmul": lambda w, v: (w[..., None, :] @ v)[..., 0, :],
    "einsum": lambda w, v: torch.einsum("bhqk,bhqkd->bhqd", w, v),
    "summed": lambda w, v: (w[..., None] * v).sum(-2),
    "in a loop": lambda w, v: sum(w[..., j, None] * v[..., j, :] for j in range(w.shape[-1])),
    "through a copy": lambda w, v: (torch.empty_like(w).copy_(w)[..., None] * v).sum(-2),
}


def finite(scores):
    return scores.masked_fill(scores < -1e3, 0)


def joined(m, s, v):
    halves = [(s[..., part], v[..., part, :]) for part in (slice(1), slice(1, None))]
    shares = torch.stack([scores.logsumexp(-1) for scores, _ in halves]).exp()
    results = torch.stack([m.sum(m.softmax(scores), values) for scores, values in halves])
    return ((shares / shares.sum(0))[..., None] * results).sum(0)


TRAPS = {
    "maximum": lambda m, s, v: m.sum(m.softmax(s - s.amax(-1, keepdim=True).detach().clamp(min=-9e3).clone()), v),
    "maximum without gradient": lambda m, s, v: m.sum(m.softmax(s - torch.no_grad()(s.amax)(-1, True)), v),
    "sorted": lambda m, s, v: m.sum(m.softmax(s - s.sort().values[..., -1:] + m.table[0, : s.shape[-1]]), v),
    "largest of all": lambda m, s, v: m.sum(m.softmax(s - s.max().item()), v),
    "mean": lambda m, s, v: m.sum(m.softmax(s - finite(s).sum(-1, True) / (s > -1e3).sum(-1, True)), v),
    "log_softmax": lambda m, s, v: m.sum(m.softmax(s.log_softmax(-1)), v),
    "divided by the sum": lambda m, s, v: m.sum((w := m.softmax(s)) / (w.sum(-1, True) + 1e-9), v),
    "normalize": lambda m, s, v: m.sum(F.normalize(m.softmax(s), 1, -1), v),
    "divided afterwards": lambda m, s, v: m.sum(w := m.softmax(s), v) / w.sum(-1, True),
    "norm on each head": lambda m, s, v: F.rms_norm(m.sum(m.softmax(s), v), [8], eps=1e-9),
    "gated by the scores": lambda m, s, v: m.sum(m.softmax(s), v) * s.amax(-1, True).sigmoid(),
    "joined": joined,
    "dropped column": lambda m, s, v: m.sum(m.softmax(F.pad(s, (0, 1)))[..., :-1], v),
    "learned sink": lambda m, s, v: m.sum(m.softmax(torch.cat([m.gain[0].expand_as(s[..., :1]), s], -1))[..., 1:], v),
    "zero value": lambda m, s, v: m.sum(m.softmax(F.pad(s, (1, 0))), F.pad(v, (0, 0, 1, 0))),
}


class Attention(nn.Module):
    n = None  # or else it is the oracle for this n

    def __init__(self, tokens, vectors, keys, scores, adjustment, total, trap=None):
        super().__init__()
        self.names = tokens, vectors, keys, "matmul" if scores == "in slices" and keys != "all" else scores, adjustment
        self.sum_name, self.trap = total, trap
        self.norm, self.conv = nn.LayerNorm(WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score, self.talk = nn.Linear(8, 1), nn.Conv2d(HEADS, HEADS, 1)
        self.gain, self.table = nn.Parameter(torch.empty(8)), nn.Parameter(torch.empty(12, 12))
        self.memory = nn.Parameter(torch.empty(1, HEADS, 2, 8))

    def extra_repr(self):
        return repr((*self.names, self.sum_name, self.trap))

    def softmax(self, scores):
        return scores.softmax(-1) if self.n is None else scores.exp() / (self.n + scores.exp().sum(-1, True))

    def sum(self, weights, values):
        return SUMS[self.sum_name](weights, values)

    def forward(self, x):
        tokens, vectors, keys, scores, adjustment = self.names
        q, k, v = VECTORS[vectors](self, TOKENS[tokens](self, x))
        k, v = (KEYS[keys](each)[:, :, -q.shape[2] :].expand(-1, -1, q.shape[2], -1, -1) for each in (k, v))
        s = ADJUSTMENTS[adjustment](self, SCORES[scores](self, q, k))
        heads = TRAPS[self.trap](self, s, v) if self.trap else self.sum(self.softmax(s), v)
        return x + self.out(heads.transpose(1, 2).flatten(2))


def sparsely(m, x, shares):
    weights, chosen = shares.flatten(0, 1).topk(2)
    weights, rows = weights / weights.sum(-1, True), x.flatten(0, 1)
    output = torch.zeros_like(rows)
    for index, expert in enumerate(m.experts):
        token, rank = torch.where(chosen == index)
        output.index_add_(0, token, expert(rows[token]) * weights[token, rank, None])
    return output.view_as(x)


def dispatched(m, x, shares):
    slots = F.one_hot(shares.argmax(-1), 4)[..., None] * torch.eye(x.shape[1])[:, None]  # [B, T, experts, slots]
    outputs = torch.einsum("btes,btd,edf->besf", slots.to(x), x, m.stacked)
    return torch.einsum("btes,besf->btf", slots * shares[..., None], outputs)


GATES = {
    "linear": lambda m, x: m.gate(x),
    "two layers": lambda m, x: m.gate(m.experts[0](x).tanh()),
    "cosine": lambda m, x: F.normalize(x, dim=-1) @ F.normalize(m.centres, dim=-1).T / m.centres[0, 0].exp(),
    "cdist": lambda m, x: -torch.cdist(x, m.centres[None]),
    "distance": lambda m, x: -(x[..., None, :] - m.centres).square().mean(-1),
    "by task": lambda m, x: m.gate(x) + m.by_task((x[..., 0] > 0).long()),
    "projected centres": lambda m, x: x @ m.experts[1](m.centres).T,
    "normalised": lambda m, x: F.layer_norm(m.gate(x), [4]),
    "shifted": lambda m, x: m.gate(x) - m.gate(x).amax(-1, True),
    "by sequence": lambda m, x: m.gate(x.mean(1, True)).expand(-1, x.shape[1], -1),
    "constant": lambda m, x: m.gate.bias.expand(*x.shape[:2], -1),
}
MIXTURES = {
    "stacked": lambda m, x, w: (w[..., None] * torch.stack([each(x) for each in m.experts], -2)).sum(-2),
    "in a loop": lambda m, x, w: sum(w[..., i, None] * each(x) for i, each in enumerate(m.experts)),
    "with residuals": lambda m, x, w: (w[..., None, :] @ torch.stack([x + e(x) for e in m.experts], -2))[..., 0, :],
    "batched": lambda m, x, w: torch.einsum("bte,btef->btf", w, torch.einsum("btd,edf->btef", x, m.stacked).tanh()),
    "of weights": lambda m, x, w: (x[..., None, :] @ torch.einsum("bte,edf->btdf", w, m.stacked))[..., 0, :],
    "codebook": lambda m, x, w: w @ m.centres,
    "sparse": sparsely,
    "dispatched": dispatched,
}


class Router(nn.Module):
    def __init__(self, gate, mixture):
        super().__init__()
        self.names, self.experts = (gate, mixture), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.by_task = nn.Linear(WIDTH, 4), nn.Embedding(2, 4)
        self.centres, self.stacked = nn.Parameter(torch.empty(4, WIDTH)), nn.Parameter(torch.empty(4, WIDTH, WIDTH))

    def extra_repr(self):
        return repr(self.names)

    def forward(self, x):
        return x + MIXTURES[self.names[1]](self, x, GATES[self.names[0]](self, x).softmax(-1))


def random_model(seed, trap=None):
    """Return an attention and a router in some order, after an attention that keeps `verify`'s control alive."""
    draw = random.Random(seed)
    attention = Attention(*(draw.choice([*x]) for x in (TOKENS, VECTORS, KEYS, SCORES, ADJUSTMENTS, SUMS)), trap)
    layers = [attention, Router(draw.choice([*GATES]), draw.choice([*MIXTURES]))]
    model = nn.Sequential(
        Attention("normalised", "projected", "all", "matmul", "none", "matmul"), *draw.sample(layers, 2)
    )
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data = 0.25 * torch.randn(parameter.shape, generator=generator)
    return model.double(), attention
