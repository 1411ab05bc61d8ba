"""Find attention sinks wherever they are: the tokens that get far more attention than an even spread gives them."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from ..ghost import Inputs, transformers_models_in
from ..internals import tensors_in
from ..options import Json
from .tokens import TOP, Vocabulary

_TIMES_EVEN = 4


def attention_on_sinks(received: Tensor, even: Tensor) -> Tensor:
    """Return the attention that each key has `received` from all queries if it is a sink, and else zero.

    `even` is what it would get if each query spread its attention over all that it sees. A decoder's last tokens are
    seen by few, so every key is allowed at least one query's worth.
    """
    return received * (received > _TIMES_EVEN * even.clamp(min=1))


def even_spread(is_seen: Tensor) -> Tensor:
    """Return what each key would get from queries that each weigh alike all the keys that they see."""
    return (is_seen / is_seen.sum(-1, keepdim=True).clamp(min=1)).sum(-2)


@dataclass
class Sinks:
    """The sinks of one attention, over the sequences so far."""

    sequences: int = 0
    attention: float = 0.0  # summed over them, as are the next two
    share_of_tokens: float = 0.0
    by_token: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # an id, or else a position
    in_the_first: list[float] = field(default_factory=list)  # the share that each of its tokens gets

    def see(self, weights: Tensor, ids: Tensor | None) -> None:
        """Add a batch's weights, [B, H, Q, K]. `ids` names the keys of a batch of one."""
        weights = weights.mean(1)
        received = weights.sum(-2)
        on_sinks = (attention_on_sinks(received, even_spread(weights > 0)) / weights.shape[-2]).cpu()
        self.in_the_first = self.in_the_first or (received[0] / weights.shape[-2]).tolist()
        self.sequences += len(weights)
        self.attention += on_sinks.sum().item()
        self.share_of_tokens += (on_sinks > 0).float().mean(-1).sum().item()
        for row, position in on_sinks.nonzero().tolist():
            self.by_token[position if ids is None else int(ids[position])] += on_sinks[row, position].item()


def described(every: list[Sinks], vocabulary: Vocabulary) -> Json:
    """Return the mean figures of some attentions, with the tokens that are their largest sinks."""
    by_token: dict[int, float] = defaultdict(float)
    for sinks in every:
        for token, total in sinks.by_token.items():
            by_token[token] += total / sinks.sequences / len(every)
    top = sorted(by_token, key=by_token.__getitem__, reverse=True)[:TOP]
    return {
        "sink_attention": fmean(x.attention / x.sequences for x in every) if every else None,
        "sink_token_share": fmean(x.share_of_tokens / x.sequences for x in every) if every else None,
        "sinks": [{"id": token, "text": vocabulary.text(token), "attention": by_token[token]} for token in top],
    }


def grid_of(model: nn.Module, inputs: Inputs, tokens: int) -> list[int] | None:
    """Return the rows and columns of the patches that are the last of an image's `tokens`, or None for other inputs."""
    images = next((x for x in tensors_in(inputs) if x.ndim == 4), None)
    owners = [*(inner.config for inner in transformers_models_in(model)), *model.modules()]
    size = next((owner.patch_size for owner in owners if hasattr(owner, "patch_size")), None)
    sizes = [size, size] if isinstance(size, int) else size
    if images is None or not isinstance(sizes, list | tuple) or len(sizes) != 2:
        return None
    rows, columns = (whole // part for whole, part in zip(images.shape[2:], sizes, strict=True))
    return [rows, columns] if 0 <= tokens - rows * columns < columns else None


def as_a_grid(by_token: Any, grid: list[int]) -> Tensor:
    return torch.as_tensor(by_token)[-grid[0] * grid[1] :].view(grid)
