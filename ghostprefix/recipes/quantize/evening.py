"""Even out what the fused graph stores, so that 8 bits go further. The function stays the same."""

import math

import torch
from torch import Tensor

from .decoder import WRITERS, Decoder
from .simulation import Simulation

HADAMARD_SIZE = 64
_DIRECTIONS = 8
_LONGEST = 16  # times the median token. A sink is far longer, and would leave no room for any other direction.


def spread_mlps(decoder: Decoder) -> None:
    """Spread the range of each `down` map's input over its channels.

    A few neurons dwarf the rest. An orthogonal H mixes them with their neighbours, and W H undoes it.
    """
    size, matrix = math.gcd(HADAMARD_SIZE, decoder.blocks[0].linears["down"].weight.shape[1]), torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, matrix)
    decoder.spreading = matrix
    for down in (block.linears["down"] for block in decoder.blocks):
        down.weight = (down.weight.unflatten(1, (-1, size)) @ matrix).flatten(1)


def shrink_stream(decoder: Decoder, batches: list[tuple[Tensor, Tensor]]) -> None:
    """Store the residual stream's largest directions only as large as the next one, and stretch them before a norm.

    Some tokens are ten times as long as the rest, in one direction. A later layer takes that away again, so they must
    not be clipped, and no rotation makes them shorter.
    """
    energies, directions = torch.linalg.eigh(_second_moments(decoder, batches))
    count = min(_DIRECTIONS, len(energies) // 2)
    directions, factors = directions[:, -count:].float(), (energies[-count:] / energies[-count - 1]).sqrt().float()

    def shrunk(rows: Tensor) -> Tensor:
        return rows - (rows @ directions * (1 - 1 / factors)) @ directions.T

    decoder.table, decoder.stretching = shrunk(decoder.table), (directions, (directions * (factors - 1)).T)
    for writer in (block.linears[name] for block in decoder.blocks for name in WRITERS):
        writer.weight = shrunk(writer.weight.T).T
        writer.bias = None if writer.bias is None else shrunk(writer.bias)


def _second_moments(decoder: Decoder, batches: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Return XᵀX of the residual stream, in which each layer counts alike."""
    total = 1e-3 * torch.eye(len(decoder.gain), dtype=torch.float64)  # for a text of fewer tokens than directions

    def see(x: Tensor, name: str) -> Tensor:
        if name.endswith(".sum"):
            tokens = x[real] - x[real].mean()  # which the zero point absorbs
            lengths = tokens.norm(dim=-1, keepdim=True)
            tokens /= (lengths / _LONGEST).maximum(lengths.median()).clamp(min=1e-12)
            total.add_(tokens.T @ tokens)
        return x

    for ids, real in batches:  # noqa: B007, since `see` reads it
        Simulation(decoder, see).states(ids)
    return total
