"""A GPT of one's own, trained with and without the ghost. Usage: python own_gpt.py TEXT_FILE [STEPS]"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ghostprefix

LENGTH, BATCH = 64, 16


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.to_heads(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.from_heads(self.attend(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)

    def attend(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class GPT(nn.Module):
    def __init__(self, width=96, heads=4, layers=3, length=LENGTH, block=Block):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, ids):
        return self.head(self.blocks(self.bytes(ids) + self.positions[: ids.shape[1]]))


def loss_on(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])


def train(model, rows, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with ghostprefix.Monitor(model, attention=True) as monitor:
        for step in range(1, steps + 1):
            loss = loss_on(model, rows[torch.randint(len(rows), (BATCH,))])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 100 == 0 or step == steps:
                figures = (f"{name} {value:.2f}" for name, value in monitor.read().items() if "/" not in name)
                print(f"step {step}  loss {loss.item():.3f}", *figures, sep="  ")


def main(text_file, steps=300):
    rows = torch.tensor(list(Path(text_file).read_bytes())).unfold(0, LENGTH + 1, LENGTH + 1)
    held_out = min(len(rows) // 10 + 1, 256)
    for name in ("stock softmax", "softmax_1"):
        torch.manual_seed(0)
        model = GPT()
        if name == "softmax_1":
            ghostprefix.wrap(model)  # the one added line
        train(model, rows[:-held_out], int(steps))
        with torch.no_grad():
            print(f"{name}: held-out loss {loss_on(model, rows[-held_out:]).item():.3f}\n")
    print(ghostprefix.verify(model, inputs=(rows[:2, :LENGTH],)))


if __name__ == "__main__":
    main(*sys.argv[1:])
