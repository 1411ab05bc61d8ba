"""Read from a call's arguments which tokens are padding, and where each sequence starts. Nothing waits for a device."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from ..internals import Tensors

# The arguments that may say so. torch's `memory_` masks are about another sequence.
TELLING = re.compile(
    r"(?!memory_)(attention|attn|src|tgt|key|seq|input|\w*pad\w*)?_?mask|position_ids|positions|cu_seq_?lens(_q)?"
)
_TORCHS = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")
_HIDDEN = -100  # and below, in a mask that is added to scores


def first_of(real: Tensor) -> Tensor:
    return real & (real.cumsum(-1) == 1)


@dataclass
class Sequences:
    """The sequences in a batch of rows. A packed row holds several. Each tensor is [B, T]."""

    real: Tensor
    first: Tensor  # the first token of each, unless that is in a cache
    is_readable: Tensor | bool = True  # or else there is padding, and nothing says on which tokens

    @classmethod
    def of_whole_rows(cls, states: Tensor) -> "Sequences":
        real = states.new_ones(states.shape[:2], dtype=torch.bool)
        return cls(real, first_of(real))

    @classmethod
    def read(cls, arguments: Mapping[str, Tensor], states: Tensor, *, has_prefix: bool = False) -> "Sequences":
        """Return the sequences of hidden states. With `has_prefix`, rows may have more tokens in front than a mask."""
        (rows, length), found = states.shape[:2], cls.of_whole_rows(states)
        by_row = {name: x[None] if x.ndim == 1 else x for name, x in arguments.items() if x.ndim}
        given = {name: x.to(states.device) for name, x in by_row.items() if len(x) in (1, rows)}
        masks = sorted((name for name in given if name.endswith("mask")), key=lambda x: x != "attention_mask")
        if whole := next(filter(None, (_from_a_mask(name, given[name], length) for name in masks)), None):
            fits = whole.real.shape[1] == length or has_prefix or whole.real.all()
            extra = length - whole.real.shape[1]
            real = F.pad(whole.real, (extra, 0), value=True).expand(rows, -1)
            later = F.pad(whole.first & ~first_of(whole.real), (extra, 0))
            found = cls(real, later | (first_of(real) if extra > 0 else F.pad(whole.first, (extra, 0))), fits)
            found.is_readable = found.is_readable & whole.is_readable
        for positions in (given[name] for name in ("position_ids", "positions") if name in given):
            if positions.shape[1:] == (length,):
                is_in_a_cache = (positions[:, :1] > 0) & found.real[:, :1]
                found.first = found.real & ((positions == 0) | (found.first & ~is_in_a_cache))
        for ends in (x for name, x in arguments.items() if name.startswith("cu_seq") and rows == 1):
            found.first = found.real & torch.isin(torch.arange(length, device=ends.device), ends).to(states.device)
        return found

    @cached_property
    def index(self) -> Tensor:
        """Which sequence each token is in. There is room for as many as there are tokens."""
        starts = self.first | first_of(self.real)
        return (starts.flatten().cumsum(0) - 1).clamp(min=0).view(starts.shape)

    @cached_property
    def lengths(self) -> Tensor:
        return self.total(self.real.float())

    def total(self, by_token: Tensor, tokens: Tensor | None = None) -> Tensor:
        values = by_token.where(self.real if tokens is None else tokens, 0).flatten()
        return torch.zeros_like(values).index_add_(0, self.index.flatten(), values)

    def mean(self, by_token: Tensor, tokens: Tensor | None = None) -> Tensor:
        return self.total(by_token, tokens) / (self.lengths if tokens is None else self.total(tokens.float()))

    def largest(self, by_token: Tensor) -> Tensor:
        values = by_token.where(self.real, 0).flatten()
        peaks = torch.zeros_like(values).scatter_reduce_(0, self.index.flatten(), values, "amax")
        return peaks + self.total(by_token.where(by_token.isnan(), 0))  # not every device's maximum keeps a NaN


def _from_a_mask(name: str, mask: Tensor, length: int) -> Sequences | None:
    """Return the sequences that a mask shows, or None if it is not about padding."""
    if name == "attention_mask" and mask.ndim == 2:
        is_added = mask.min() < 0 if mask.is_floating_point() else mask.new_zeros((), dtype=torch.bool)
        real = torch.where(is_added, mask > _HIDDEN, mask != 0)
        is_new = (mask != F.pad(mask, (1, -1))) & (mask > 1)  # some collators number the documents of a row
        return Sequences(real, first_of(real) | is_new)
    if name in _TORCHS and mask.ndim == 2:
        real = mask > _HIDDEN if mask.is_floating_point() else mask == 0
        return Sequences(real, first_of(real))
    if name == "attention_mask" and mask.ndim > 2:
        sees = mask > _HIDDEN if mask.is_floating_point() else mask != 0
        sees = sees.reshape(len(mask), -1, *mask.shape[-2:])[:, 0]
        if sees.shape[1] == 1:
            return Sequences(sees[:, 0], first_of(sees[:, 0]))
        if sees.shape[1] == sees.shape[2]:  # a real token sees itself, and the one before unless it starts a sequence
            real = sees.diagonal(0, 1, 2)
            return Sequences(real, real & ~F.pad(sees.diagonal(-1, 1, 2) & real[:, :-1], (1, 0)))
    if mask.ndim < 2 or mask.shape[-1] != length:
        return None
    flags = mask.reshape(len(mask), -1, length) != 0
    if flags.shape[1] > 1:  # by query, so rows that differ have padding or packing, in a form that we cannot know
        real = flags[:, 0] | True
        return Sequences(real, first_of(real), (flags == flags[:1]).all())
    # Other names are used both ways round, and for masks that are not padding. A row without any tells which.
    flags, causal = flags[:, 0], torch.ones_like(flags[:, 0]).tril()
    is_causal = ((flags == causal).all() | (flags != causal).all()) & (len(flags) == length)
    is_padding = ((flags[:, 1:] != flags[:, :-1]).sum(-1) <= 1).all() & ~is_causal
    true_is_real, false_is_real = flags.all(-1).any(), (~flags).all(-1).any()
    real = (flags == true_is_real) | ~is_padding
    return Sequences(real, first_of(real), (true_is_real != false_is_real) | ~is_padding)


def by_sequence(states: Tensor, sequences: Sequences) -> Tensors:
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
