"""The statistics of hidden states that `outliers` and `Monitor` both report."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .sequences import Sequences


def by_sequence(states: Tensor, sequences: Sequences) -> dict[str, Tensor]:
    """Return each sequence's largest magnitude, kurtosis, and first token's norm over the others'.

    `states` are [B, T, D], and each figure has an entry for each of `sequences.lengths`. The kurtosis is Pearson's, of
    which a Gaussian has 3. `norm_spread` is the standard deviation of the tokens' norms, over their mean.
    """
    states, mean = states.float(), sequences.mean
    squares = (states - mean(states.mean(-1))[sequences.index, None]).square_()
    norms = vector_norm(states, dim=-1)
    return {
        "inf_norm": sequences.largest(torch.maximum(states.amax(-1), -states.amin(-1))),
        "kurtosis": mean(vector_norm(squares, dim=-1).square()) / states.shape[-1] / mean(squares.mean(-1)).square(),
        "first_token_norm_ratio": mean(norms, sequences.first) / mean(norms, sequences.real & ~sequences.first),
        "norm_spread": mean((norms / mean(norms)[sequences.index] - 1).square()).sqrt(),
    }
