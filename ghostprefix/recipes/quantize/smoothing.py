"""Move the range of a linear map's largest inputs into its weights, as SmoothQuant does. The function is unchanged."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...data.corpus import Batch
from ...models.activations import capturing
from ...models.structure import Structure, weight_of

_LEAST = 1e-3  # of the median; a channel that calibration never woke may yet wake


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
