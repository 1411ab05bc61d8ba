"""Running means of the attention that each head gives the first token and the ghost."""

from collections import Counter

import torch
from torch import Tensor

from ...models.observing import by_head

SINK_TOKENS = 64
SINK_THRESHOLD = 0.3
FIELDS = ("first_token_attention", "ghost_attention", "sink_rate")


class Attention:
    """An observer for the model's own softmax. Set `length` before each row of text, or else `rows`."""

    def __init__(self, slots: dict[str, int], *, may_have_virtual_tokens: bool) -> None:
        self.slots, self.may_have_virtual_tokens = slots, may_have_virtual_tokens
        self.length, self.rows, self.has_ghost_rows = 0, 1, False
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()

    def __call__(self, name: str, scores: Tensor, weights: Tensor) -> None:
        slots = self.slots.get(name, 0)
        has_ghost_rows = not self.length and self.has_ghost_rows
        weights = by_head(weights, self.rows)[:, :, slots if has_ghost_rows else -self.length :]
        first = weights[..., -self.length if self.may_have_virtual_tokens and self.length else slots].float()
        ghost = weights[..., :slots].float().sum(-1)
        is_sink = first[..., :SINK_TOKENS].mean(-1) > SINK_THRESHOLD
        values = torch.stack([first.mean(-1), ghost.mean(-1), is_sink.float()]).mean(1).cpu().double()
        self._sums[name] = values + self._sums.get(name, 0)
        self._counts[name] += 1

    def by_head(self, layer: str) -> dict[str, list[float]]:
        """Return a layer's means for each head, or empty lists if it has no attention."""
        means = [sums / self._counts[name] for name, sums in self._sums.items() if f"{name}.".startswith(f"{layer}.")]
        return dict(zip(FIELDS, torch.cat([torch.empty(3, 0), *means], 1).tolist(), strict=True))
