"""Spread the few large channels of the residual stream over all of them, as QuaRot does. The function stays the same.

An RMS norm without a weight commutes with an orthogonal R. So embeddings and readers become W R, and writers Rᵀ W.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.corpus import Batch
from ...ghost import layers_of
from ...models.activations import capturing
from ...models.structure import Structure, weight_of
from .smoothing import counted


def why_not(model: Any, structure: Structure) -> str | None:
    if any("RMSNorm" not in type(stage.norm).__name__ for stage in structure.stages):
        return "its norms are not RMS norms"
    layers = layers_of(model)
    if not all(layer.is_plain for layer in layers) or len(structure.writers) != 2 * len(layers):
        return "its layers are not one attention and one MLP"
    width = model.get_input_embeddings().weight.shape[1]
    widths = {len(weight_of(writer)) for writer in structure.writers} | {len(x.norm.weight) for x in structure.stages}
    if widths != {width}:
        return "its layers are not as wide as its embeddings"
    return None


def rotate(model: Any, structure: Structure, batches: Iterable[Batch]) -> None:
    rotation = _with_mean_on_the_diagonal(_mean_direction(model, structure, batches))
    table = model.get_input_embeddings().weight
    table.copy_(table @ rotation)
    for stage in structure.stages:
        stage.divide(stage.gain.where(stage.gain != 0, 1e-30))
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
