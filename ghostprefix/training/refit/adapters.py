"""Store a refitted layer in its LoRA adapter, so that the weights under it stay the teacher's."""

import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback

from ...errors import UnsupportedModelError
from ...ghost import Layer
from ...models.structure import linears_in, weight_of
from .block import Block, dequantized

_NAME = "default"
_ROW_NORM = 3**-0.5  # of a new adapter's first matrix, which learning rates are chosen for


def rank_in(layers: list[Layer]) -> int | None:
    """Return the lowest rank of the layers' adapter, or None if they have none."""
    modules: list[Any] = [module for layer in layers for module in layer.module.modules()]
    adapted = [module for module in modules if hasattr(module, "base_layer")]
    if not adapted:
        return None
    covered = {inner for module in adapted for inner in module.modules()}
    if any(linear not in covered for layer in layers for linear in linears_in(layer.module)):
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


def first_matrices(model: Any) -> dict[nn.Module, Tensor]:
    """Return a copy of each adapted module's A."""
    adapted = (module for module in model.modules() if _NAME in getattr(module, "lora_A", ()))
    return {module: module.lora_A[_NAME].weight.detach().clone() for module in adapted}


@torch.no_grad()
def set_aside(model: Any, fresh: dict[nn.Module, Tensor]) -> bool:
    """Freeze what the adapter holds, give it as many new ranks to train, and return whether that was possible.

    The refit fills the ranks, and with directions in which small steps undo it. The new ranks start from `fresh`,
    the `first_matrices` from before the refit, and so as those of a control with the same seed do.
    """
    if any(getattr(module, "lora_embedding_A", None) for module in model.modules()):
        return False  # an embedding's adapter would keep the old rank, which the config could not say
    config = model.peft_config[_NAME]
    growth = 2**0.5 if config.use_rslora else 2  # of alpha, which keeps the scale
    config.r, config.lora_alpha = 2 * config.r, growth * config.lora_alpha
    config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {name: growth * alpha for name, alpha in config.alpha_pattern.items()}
    module: Any
    for module, new in fresh.items():
        first, second, rank = module.lora_A[_NAME], module.lora_B[_NAME], module.r[_NAME]
        first.weight = nn.Parameter(torch.cat([first.weight, new.to(first.weight)]))
        second.weight = nn.Parameter(torch.cat([second.weight, torch.zeros_like(second.weight)], 1))
        first.out_features = second.in_features = module.r[_NAME] = 2 * rank
        module.lora_alpha[_NAME] *= growth
        first.register_forward_hook(partial(_with_first_half_frozen, 0))
        second.register_forward_hook(partial(_with_first_half_frozen, 1))
    return True


class UndoDecay(TrainerCallback):
    """The frozen ranks get no gradient, but they share a parameter with the others, and so its weight decay."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.kept = []
        for name, weight in model.named_parameters() if args.weight_decay else ():
            if matrix := re.search(rf"lora_([AB])\.{_NAME}\.weight$", name):
                is_frozen = torch.zeros(weight.shape, dtype=torch.bool, device=weight.device)
                is_frozen.chunk(2, "AB".index(matrix[1]))[0].fill_(True)
                if isinstance(weight, DTensor):
                    is_frozen = distribute_tensor(is_frozen, weight.device_mesh, weight.placements)
                self.kept.append((weight, is_frozen, weight.detach().clone()))

    @torch.no_grad()
    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        for weight, is_frozen, original in self.kept:
            weight.copy_(original.where(is_frozen, weight))


def _with_first_half_frozen(axis: int, linear: Any, args: Any, output: Tensor) -> Tensor:
    frozen, trained = linear.weight.chunk(2, axis)
    return F.linear(args[0], torch.cat([frozen.detach(), trained], axis), linear.bias)
