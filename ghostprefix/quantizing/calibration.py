"""Put a decoder in 8 bits: spread the MLP's outliers, round the weights, and learn the activations' ranges."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..internals import Tensors
from ..output.progress import progress
from . import gptq
from .decoder import READERS, WRITERS, Decoder, Linear
from .simulation import Simulation
from .sink import is_massive

STEPS, LEARNING_RATE = 32, 0.06
TOKENS_A_STEP = 256
_BATCHES_FOR_DIRECTIONS = 12
_HEADROOM = 1.5  # over a channel's own peak, which other text will pass
_LEAST_PEAK = 0.1  # of the median channel's; one that calibration never woke may yet wake


HADAMARD_SIZE = 64
_DIRECTIONS = 8
_LONGEST = 16  # times the median token. A sink is far longer, and would leave no room for any other direction.


@dataclass
class Ranges:
    """The range of each activation that is rounded, by name."""

    everything: bool
    symmetric: bool
    extremes: Tensors = field(default_factory=dict)  # minus the lowest, and the highest
    fixed: set[str] = field(default_factory=set)  # the names whose ranges are not learned

    def covers(self, name: str) -> bool:
        return self.everything or name.endswith(".in")

    def grid(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the step, and which of the 256 levels is zero."""
        below, above = self.extremes[name].clamp(min=1e-8)
        if self.symmetric:
            return torch.maximum(below, above) / 127, torch.tensor(128.0)
        zero = 255 * below / (below + above)
        return (below + above) / 255, zero + (zero.round() - zero).detach()  # whose gradient ignores the rounding

    def round(self, x: Tensor, name: str) -> Tensor:
        """Round to 256 levels, with gradients for the range as in LSQ (Esser et al.)."""
        if not self.covers(name):
            return x
        step, zero = self.grid(name)
        return torch._fake_quantize_learnable_per_tensor_affine(x, step[None], zero[None], 0, 255)


def calibrate(
    decoder: Decoder,
    rows: list[Tensor],
    ranges: Ranges,
    *,
    clips_sinks: bool,
    make: Callable[..., Simulation] = Simulation,
) -> None:
    """Round `decoder`'s weights in place, and fill `ranges`.

    With `clips_sinks`, tokens with massive activations widen no range.
    """
    batches = _batches(rows)
    spread_mlps(decoder)
    if ranges.everything:
        shrink_stream(decoder, batches[:_BATCHES_FOR_DIRECTIONS])
    teacher, head = _round_weights(make, decoder, batches, ranges, clips_sinks)
    _learn(make(decoder, ranges.round), batches, ranges, teacher, head)


def _batches(rows: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Return the rows as padded batches: their ids, and which of those are no padding."""
    count = max(1, round(TOKENS_A_STEP * len(rows) / sum(map(len, rows))))
    groups = (rows[start : start + count] for start in range(0, len(rows), count))
    padded = (nn.utils.rnn.pad_sequence(group, batch_first=True, padding_value=-1) for group in groups)
    return [(ids.clamp(min=0), ids >= 0) for ids in padded]


class _Statistics:
    """The extremes and the products XᵀX of one block's activations in float."""

    def __init__(self) -> None:
        self.seen: Tensors = {}
        self.extremes: dict[str, list[Tensor]] = defaultdict(list)
        self.products: Tensors = {}

    def see(self, x: Tensor, name: str) -> Tensor:
        self.seen[name] = x
        return x

    def keep(self, tokens: Tensor) -> None:
        for name, x in ((name, x[tokens]) for name, x in self.seen.items() if tokens.any()):
            self.extremes[name].append(torch.stack([-x.amin(0), x.amax(0)]))
            if name.endswith(".in"):
                self.products.setdefault(name, x.new_zeros(x.shape[1], x.shape[1])).addmm_(x.T, x)
        self.seen.clear()

    def start(self, ranges: Ranges) -> None:
        """Start each range at the mean of the batches' extremes. A finer step pays for clipping the rarest values."""
        covered = {name: torch.stack(x) for name, x in self.extremes.items() if ranges.covers(name)}
        ranges.extremes |= {name: x.amax(2).mean(0) for name, x in covered.items()}

    def give_each_output_a_range(self, linear: Linear, name: str, ranges: Ranges) -> None:
        """Scale each of a map's outputs to fill ±1, since they differ too much to share a step."""
        peaks = torch.stack(self.extremes[name]).amax((0, 1))
        linear.float_scale = _HEADROOM * peaks.clamp(min=max(_LEAST_PEAK * peaks.median().item(), 1e-8))
        linear.weight, ranges.extremes[name] = linear.weight / linear.float_scale[:, None], torch.ones(2)
        ranges.fixed.add(name)


def _round_weights(
    make: Callable[..., Simulation],
    decoder: Decoder,
    batches: list[tuple[Tensor, Tensor]],
    ranges: Ranges,
    clips_sinks: bool,
) -> tuple[list[Tensor], Linear]:
    """Round the weights by GPTQ, a block at a time.

    Returns the float head's input for each batch, and the float head.
    """
    states, ends = [decoder.table[ids] for ids, _ in batches], _Statistics()
    counted = [real & ~(is_massive(x) & clips_sinks) for x, (_, real) in zip(states, batches, strict=True)]
    for x, tokens in zip(states, counted, strict=True):
        ends.see(x, "embeddings")
        ends.keep(tokens)
    with progress("rounding the weights", len(decoder.blocks), "layers") as advance:
        for block in decoder.blocks:
            found = _Statistics()
            ops = make(decoder, found.see)
            for index, tokens in enumerate(counted):
                states[index] = ops.run_block(block, states[index])
                if clips_sinks:  # for good: the last layers take a sink's activations away, by as large ones
                    tokens &= ~is_massive(states[index])
                found.keep(tokens)
            found.start(ranges)
            for name, linear in block.linears.items():
                if ranges.everything and name in READERS:
                    found.give_each_output_a_range(linear, f"{block.index}.{name}.out", ranges)
                linear.weight, linear.step = gptq.rounded(linear.weight, found.products[f"{block.index}.{name}.in"])
            advance()
    for index, tokens in enumerate(counted):
        states[index] = ends.see(ops.norm(ops.stretched(states[index]), decoder.gain), "head.in")
        ends.keep(tokens)
    ends.start(ranges)
    head = Linear(decoder.head.weight, decoder.head.bias)
    decoder.head.weight, decoder.head.step = gptq.rounded(head.weight, ends.products["head.in"])
    decoder.table_step = step = gptq.step_of(decoder.table)
    decoder.table = (decoder.table / step[:, None]).round() * step[:, None]
    return states, head


@torch.enable_grad()
def _learn(
    student: Simulation, batches: list[tuple[Tensor, Tensor]], ranges: Ranges, teacher: list[Tensor], head: Linear
) -> None:
    """Train both ends of each range, so that the predictions come nearer to the float model's."""
    names = [name for name in ranges.extremes if name not in ranges.fixed]
    logs = torch.stack([ranges.extremes[name] for name in names]).clamp(min=1e-8).log().requires_grad_()
    optimizer = torch.optim.Adam([logs], LEARNING_RATE, eps=1e-12)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    with progress("learning the ranges", STEPS, "steps") as advance:
        for (ids, real), states in islice(cycle(zip(batches, teacher, strict=True)), STEPS):
            ranges.extremes |= dict(zip(names, logs.exp(), strict=True))
            expected = student.linear(states[real], head).softmax(-1)
            F.cross_entropy(student.linear(student.states(ids)[real], student.decoder.head), expected).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            advance()
    ranges.extremes |= dict(zip(names, logs.detach().exp(), strict=True))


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
