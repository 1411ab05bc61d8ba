"""Even out a model's activations by rotation and smoothing, and check that it still computes the same.

Rotation is QuaRot's. An RMS norm without a weight commutes with an orthogonal R, so the embeddings and the maps that
read the residual stream become W R, and those that write it Rᵀ W. So does a LayerNorm, if R keeps a vector of ones.
Smoothing is SmoothQuant's: it moves the range of a map's largest inputs into its weights.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.corpus import Batch
from ..errors import InputError, UnsupportedModelError
from ..ghost import by_attention, ghost_count, layers_of
from ..running import capturing
from . import sink
from .structure import Structure, weight_of
from .texts import first_tokens

log = logging.getLogger(__name__)
TOLERANCE = 1e-3  # of the logits' spread, in float32. Stock softmax in place of softmax_1 is off by 0.1 and more.
TOKENS_FOR_PEAKS, _TOKENS_FOR_A_MEAN = 3072, 512

_LEAST, _LEAST_OUTPUT = 1e-3, 0.1  # of the median; a channel that calibration never woke may yet wake


@dataclass
class Probe:
    """The logits of the model as it was given, with its adapter unmerged, and behind its sink token if it has one."""

    name: str
    ids: Tensor  # one row
    expected: Tensor
    sink_token: int | None

    @classmethod
    def of(cls, name: str, model: Any, ids: Tensor, sink_token: int | None) -> "Probe":
        probe = cls(name, sink.without_leading(sink_token, ids)[None], torch.empty(0), sink_token)
        probe.expected = probe.logits_of(model)
        if not probe.expected.std(-1).any():
            raise InputError(f"{name} is broken: it gives every token the same logit.")
        return probe

    def logits_of(self, model: Any) -> Tensor:
        return model(input_ids=sink.behind(self.sink_token, self.ids[0]), use_cache=False).logits[
            :, -self.ids.shape[1] :
        ]

    def error(self, logits: Tensor) -> float:
        return ((logits - self.expected).norm() / (self.expected - self.expected.mean(-1, keepdim=True)).norm()).item()

    def require_equal(self, what: str, logits: Tensor) -> None:
        error = self.error(logits)
        if not error <= TOLERANCE:
            raise UnsupportedModelError(f"the {what} differs from {self.name} by {error:.1e}, so nothing was written.")


def condition(load: Callable[[], Any], model: Any, rows: list[Tensor], probe: Probe) -> tuple[Any, bool]:
    """Rotate and smooth a model as far as its logits stay the same. Returns it, and whether it was rotated."""
    batches = [_batch(model, row, probe.sink_token) for row in first_tokens(rows, TOKENS_FOR_PEAKS)]
    structure, for_a_mean = Structure.of(model), len(first_tokens(rows, _TOKENS_FOR_A_MEAN))
    reason = why_not_rotated(model, structure)
    if not reason:
        rotate(model, structure, batches[:for_a_mean])
        if not probe.error(probe.logits_of(model)) <= TOLERANCE:
            model, reason = load(), "a rotation changes what it computes"
    if reason:
        log.warning("This model cannot be rotated, so it is only smoothed: %s.", reason)
    centre(model, Structure.of(model), batches[:for_a_mean])
    smooth(model, Structure.of(model), batches)
    if probe.error(probe.logits_of(model)) <= TOLERANCE:
        return model, not reason
    log.warning("Smoothing changes what this model computes, so it is rounded as it is.")
    return load(), False


def _batch(model: Any, row: Tensor, sink_token: int | None) -> Batch:
    """Return a row as a batch whose `counts` leave out the sinks, which the int8 graph removes or clips."""
    ids = sink.behind(sink_token, row)
    if sink_token is None and not ghost_count(model):
        return {"input_ids": ids}
    counts = ~sink.with_sinks_found(model.base_model, ids)[1]
    counts[: ids.shape[1] - len(row)] = False
    return {"input_ids": ids, "counts": counts}


def why_not_rotated(model: Any, structure: Structure) -> str | None:
    if len(structure.writers) != 2 * len(layers_of(model)):
        return "its layers are not one attention and one MLP"
    width = model.get_input_embeddings().weight.shape[1]
    widths = {len(weight_of(writer)) for writer in structure.writers} | {len(x.norm.weight) for x in structure.stages}
    if widths != {width}:
        return "its layers are not as wide as its embeddings"
    return None


def rotate(model: Any, structure: Structure, batches: Iterable[Batch]) -> None:
    table = model.get_input_embeddings().weight
    takes_off_a_mean = any("RMSNorm" not in type(stage.norm).__name__ for stage in structure.stages)
    mean = table.new_ones(table.shape[1]) if takes_off_a_mean else _mean_direction(model, structure, batches)
    rotation = _with_mean_on_the_diagonal(mean)
    for embedding in (part for part in structure.parts if isinstance(part, nn.Embedding)):  # of positions too
        if embedding.embedding_dim == len(rotation):
            embedding.weight.copy_(embedding.weight @ rotation)
    for stage in structure.stages:
        stage.divide(stage.gain.where(stage.gain != 0, 1e-30))
        if getattr(stage.norm, "bias", None) is not None:
            stage.norm.bias.copy_(stage.norm.bias @ rotation)
        for reader in stage.readers:
            weight_of(reader).copy_(weight_of(reader) @ rotation)
    for writer in structure.writers:
        _rotate_output(writer, rotation)
    for values, output, width in structure.values_and_outputs():
        by_head = _spreading(width).to(table)
        _rotate_output(values, by_head)
        weight_of(output).copy_((weight_of(output).unflatten(1, (-1, width)) @ by_head).flatten(1))


def _rotate_output(linear: Any, rotation: Tensor) -> None:
    """Rotate each group of `len(rotation)` outputs of a linear map."""
    for tensor in (weight_of(linear), *([] if linear.bias is None else [linear.bias[:, None]])):
        tensor.copy_((rotation.T @ tensor.unflatten(0, (-1, len(rotation)))).flatten(0, 1))


def _spreading(size: int) -> Tensor:
    """Return a Hartley transform with random signs. It spreads as evenly as Hadamard's, to within √2, at any size."""
    angles = torch.arange(size, dtype=torch.float64).outer(torch.arange(size)) * (2 * torch.pi / size)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return signs * (angles.cos() + angles.sin()) / size**0.5


def _with_mean_on_the_diagonal(mean: Tensor) -> Tensor:
    """Return a spreading rotation that makes `mean` the same in every channel, where the zero point absorbs it."""
    rotation = _spreading(len(mean))
    mirror = F.normalize(F.normalize(mean.cpu().double(), dim=0) @ rotation - len(mean) ** -0.5, dim=0)
    return (rotation - 2 * (rotation @ mirror).outer(mirror)).to(mean)


def _mean_direction(model: Any, structure: Structure, batches: Iterable[Batch]) -> Tensor:
    norms = [stage.norm for stage in structure.stages]
    with capturing(norms, lambda states: F.normalize(counted(states, batch), dim=-1).mean(0), inputs=True) as seen:
        for batch in batches:
            model.base_model(input_ids=batch["input_ids"].to(model.device), use_cache=False)
    return torch.stack([direction for calls in seen.values() for direction in calls]).mean(0)


def centre(model: Any, structure: Structure, batches: Iterable[Batch]) -> None:
    """Take each channel's mean off the output of the norms that have a bias, and put it into their readers' biases."""
    stages = [stage for stage in structure.stages if getattr(stage.norm, "bias", None) is not None]
    with capturing([stage.norm for stage in stages], lambda states: counted(states, batch).mean(0)) as seen:
        for batch in batches if stages else ():
            model.base_model(input_ids=batch["input_ids"], use_cache=False)
    for stage in stages:
        mean = torch.stack(seen[stage.norm]).mean(0)
        stage.norm.bias -= mean
        for reader in stage.readers:
            bias = weight_of(reader) @ mean + (0 if reader.bias is None else reader.bias)
            reader.bias = nn.Parameter(bias, requires_grad=False)


def smooth(model: Any, structure: Structure, batches: Iterable[Batch]) -> None:
    mlps = [(mlp.up_proj, mlp.down_proj) for mlp in structure.gated_mlps()]
    consumers = [*structure.writers, *(stage.readers[0] for stage in structure.stages)]
    inputs, outputs = _peaks(model, consumers, [up for up, _ in mlps], batches)
    for up, down in mlps:
        # One scale serves two ranges. A neuron's peak comes from rare tokens, so only its root is trusted.
        scales = torch.maximum(_relative(inputs[down]).sqrt(), _relative(outputs[up]))
        _move(up, down, scales, scales)
    for values, output, width in structure.values_and_outputs():
        by_value = (len(weight_of(values)) // width, -1, width)  # heads that share a value have one scale
        scales = _balanced(inputs[output].view(by_value).amax(1), _column_peaks(output).view(by_value).amax(1))
        _move(values, output, scales.flatten(), scales[:, None].expand_as(inputs[output].view(by_value)).flatten())
    for stage in structure.stages:
        stage.divide(_balanced(inputs[stage.readers[0]], _column_peaks(*stage.readers)))


def give_each_output_a_range(model: Any, rows: list[Tensor]) -> None:
    """Scale all channels of the queries, keys and values alike, for a graph that rounds each tensor with one step.

    A hook undoes that after the rounding, and adds the bias only then, since a key's may be in the hundreds.
    """
    in_attention = {part for attention in by_attention(layers_of(model), 1) for part in attention.modules()}
    readers = [reader for stage in Structure.of(model).stages for reader in stage.readers if reader in in_attention]
    biases = {reader: 0 if reader.bias is None else reader.bias.clone() for reader in readers}
    batches = [_batch(model, row, None) for row in first_tokens(rows, TOKENS_FOR_PEAKS)]
    with capturing(readers, lambda states: torch.stack(counted(states, batch).aminmax(dim=0))) as seen:
        for batch in batches:
            model.base_model(input_ids=batch["input_ids"], use_cache=False)
    for reader, bias in biases.items():
        scales = _relative((torch.cat(seen[reader]) - bias).abs().amax(0)).clamp(min=_LEAST_OUTPUT)
        weight_of(reader).div_(scales[:, None])
        if reader.bias is not None:
            reader.bias.zero_()
        reader.register_forward_hook(lambda _, __, output, scales=scales, bias=bias: output * scales + bias)


def counted(states: Tensor, batch: Batch) -> Tensor:
    """Return [tokens, width]. A batch of one row may say which of its tokens count."""
    states = states.flatten(0, -2)
    return states[batch["counts"]] if len(states) == len(batch.get("counts", ())) else states


def _relative(peaks: Tensor) -> Tensor:
    return (peaks / peaks.median()).nan_to_num(1, 1).clamp(min=_LEAST)


def _balanced(inputs: Tensor, weights: Tensor) -> Tensor:
    return (_relative(inputs) / _relative(weights)).sqrt()


def _column_peaks(*linears: Any) -> Tensor:
    return torch.stack([weight_of(linear).abs().amax(0) for linear in linears]).amax(0)


def _move(producer: Any, consumer: Any, by_row: Tensor, by_column: Tensor) -> None:
    weight_of(producer).div_(by_row[:, None])
    if producer.bias is not None:
        producer.bias /= by_row
    weight_of(consumer).mul_(by_column)


def _peaks(
    model: Any, inputs_of: list[nn.Module], outputs_of: list[nn.Module], batches: Iterable[Batch]
) -> tuple[dict[nn.Module, Tensor], ...]:
    """Return each channel's largest magnitude."""

    def peak(states: Tensor) -> Tensor:
        return counted(states, batch).abs().amax(0)

    with capturing(inputs_of, peak, inputs=True) as inputs, capturing(outputs_of, peak) as outputs:
        for batch in batches:
            model(input_ids=batch["input_ids"], use_cache=False)
    return tuple({linear: torch.stack(peaks).amax(0) for linear, peaks in side.items()} for side in (inputs, outputs))
