"""Store a refitted layer in its LoRA adapter, so that the weights under it stay the teacher's."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...errors import UnsupportedModelError
from ...ghost import Layer
from .block import Block, dequantized
from .regression import weight_of

_NAME = "default"
_ROW_NORM = 3**-0.5  # of a new adapter's first matrix, which learning rates are chosen for


def rank_in(layers: list[Layer]) -> int | None:
    """None without an adapter."""
    modules: list[Any] = [module for layer in layers for module in layer.module.modules()]
    adapted = [module for module in modules if hasattr(module, "base_layer")]
    if not adapted:
        return None
    covered = {inner for module in adapted for inner in module.modules()}
    if any(isinstance(module, nn.Linear | Conv1D) and module not in covered for module in modules):
        raise UnsupportedModelError("the adapter leaves out some of the linear maps")
    if any(module.lora_variant or module.lora_B[_NAME].weight.any() for module in adapted):
        raise UnsupportedModelError("the adapter is not plain LoRA that starts from zero")
    return min(module.r[_NAME] for module in adapted)


def write(layer: Layer, block: Block) -> None:
    module: Any
    for name, module in layer.module.named_modules():
        if hasattr(module, "base_layer"):
            refitted = weight_of(block.module.get_submodule(name))
            delta = refitted - weight_of(dequantized(module.base_layer)).to(refitted.device)
            rank = min(module.r[_NAME], *delta.shape)
            left, sizes, right = torch.svd_lowrank(delta, rank, niter=4)
            module.lora_A[_NAME].weight[:rank] = _ROW_NORM * right.T
            module.lora_B[_NAME].weight[:, :rank] = left * sizes / (_ROW_NORM * module.scaling[_NAME])
