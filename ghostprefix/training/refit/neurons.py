"""Two edits to the neurons of a gated MLP."""

from typing import Any

import torch
from torch import Tensor

from .regression import Sample

_CONSTANT_SIZE = 20  # in deviations of a typical neuron
_BALANCE = 0.6


def make_constant(mlp: Any, inputs: Sample, activations: Tensor) -> None:
    """Turn the least useful neuron into a constant, so that the MLP can add a bias though it has none.

    `activations` are brought up to date.
    """
    # Both of the neuron's factors grow with `inputs.unit`, which is only roughly 1. Where x * act(x) peaks
    # below zero, their errors cancel.
    gates = torch.linspace(-6, 0, 601, device=activations.device)
    gate = gates[(gates * mlp.act_fn(gates)).argmax()]
    if gate * mlp.act_fn(gate) <= 0:
        return
    spread = activations[inputs.importance == 1].std(0)
    neuron = (spread * mlp.down_proj.weight.norm(dim=0)).argmin()
    for linear, value in ((mlp.gate_proj, gate), (mlp.up_proj, _CONSTANT_SIZE * spread.median() / mlp.act_fn(gate))):
        linear.weight[neuron] = value * inputs.unit
        if linear.bias is not None:
            linear.weight[neuron] -= linear.bias[neuron] * inputs.unit
    activations[..., neuron] = mlp.act_fn(_row(mlp.gate_proj, neuron, inputs)) * _row(mlp.up_proj, neuron, inputs)


def _row(linear: Any, neuron: Tensor, inputs: Sample) -> Tensor:
    return inputs.inputs @ linear.weight[neuron] + (0 if linear.bias is None else linear.bias[neuron])


def balance(mlp: Any, peaks: Tensor) -> None:
    """Scale down the neurons with the highest peaks, and their output weights up. The function stays the same."""
    scales = (peaks / peaks.median()).nan_to_num(1, 1).clamp(min=1) ** _BALANCE
    mlp.up_proj.weight /= scales[:, None]
    mlp.down_proj.weight *= scales
    if mlp.up_proj.bias is not None:
        mlp.up_proj.bias /= scales
