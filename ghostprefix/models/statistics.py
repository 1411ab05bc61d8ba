"""The statistics of hidden states that `outliers` and `Monitor` both report."""

import torch
from torch import Tensor
from torch.linalg import vector_norm


def first_of(real: Tensor) -> Tensor:
    return real & (real.cumsum(-1) == 1)


def by_sequence(states: Tensor, real: Tensor) -> dict[str, Tensor]:
    """Return each sequence's largest magnitude, kurtosis, and first token's norm over the others'.

    `states` are [B, T, D], and `real` is false for the tokens to leave out. Each figure is [B]. The kurtosis is
    Pearson's, of which a Gaussian has 3.
    """
    states = states.float()

    def mean(by_token: Tensor, tokens: Tensor = real) -> Tensor:
        return by_token.where(tokens, 0).sum(-1) / tokens.sum(-1)

    squares = (states - mean(states.mean(-1))[:, None, None]).square_()
    norms, first = vector_norm(states, dim=-1), first_of(real)
    return {
        "inf_norm": torch.maximum(states.amax(-1), -states.amin(-1)).where(real, 0).amax(-1),
        "kurtosis": mean(vector_norm(squares, dim=-1).square()) / states.shape[-1] / mean(squares.mean(-1)).square(),
        "first_token_norm_ratio": mean(norms, first) / mean(norms, real & ~first),
    }
