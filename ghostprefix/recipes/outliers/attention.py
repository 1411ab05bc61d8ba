"""Running means of the attention that each head gives the first token and the ghost."""

from collections import Counter

import torch
from torch import Tensor

SINK_TOKENS = 64
SINK_THRESHOLD = 0.3
FIELDS = ("first_token_attention", "ghost_attention", "sink_rate")


class Attention:
    """An observer for the model's own softmax. Sees one sequence at a time; set `length` before each."""

    def __init__(self, slots: dict[str, int], *, may_have_virtual_tokens: bool) -> None:
        self.slots, self.may_have_virtual_tokens = slots, may_have_virtual_tokens
        self.length = 0
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()

    def __call__(self, name: str, scores: Tensor, weights: Tensor) -> None:
        weights = weights.flatten(0, -3)[:, -self.length :]  # [H, T, K], without the ghost's rows
        slots = self.slots.get(name, 0)
        first = weights[..., -self.length if self.may_have_virtual_tokens else slots].float()
        ghost = weights[..., :slots].float().sum(-1)
        is_sink = first[:, :SINK_TOKENS].mean(-1) > SINK_THRESHOLD
        values = torch.stack([first.mean(-1), ghost.mean(-1), is_sink.float()]).cpu().double()
        self._sums[name] = values + self._sums.get(name, 0)
        self._counts[name] += 1

    def by_head(self, layer: str) -> dict[str, list[float]]:
        """Return a layer's means for each head, or empty lists if it has no attention."""
        means = [sums / self._counts[name] for name, sums in self._sums.items() if f"{name}.".startswith(f"{layer}.")]
        return dict(zip(FIELDS, torch.cat([torch.empty(3, 0), *means], 1).tolist(), strict=True))
