"""A GPT of one's own, trained with and without the ghost. Usage: python own_gpt.py TEXT_FILE [STEPS]"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ghostprefix

WIDTH, HEADS, LAYERS, LENGTH, BATCH = 96, 4, 3, 64, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.to_heads(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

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


text, steps = Path(sys.argv[1]).read_bytes(), int(sys.argv[2]) if sys.argv[2:] else 300
rows = torch.tensor(list(text)).unfold(0, LENGTH + 1, LENGTH + 1)
held_out = min(len(rows) // 10, 256)

for name in ("stock softmax", "softmax_1"):
    torch.manual_seed(0)
    model = GPT()
    if name == "softmax_1":
        ghostprefix.wrap(model)  # the one added line
    train(model, rows[:-held_out], steps)
    with torch.no_grad():
        print(f"{name}: held-out loss {loss_on(model, rows[-held_out:]).item():.3f}\n")

print(ghostprefix.verify(model, inputs=(rows[:2, :LENGTH],)))
