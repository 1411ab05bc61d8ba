"""Find which norm feeds which linear maps, by running the model."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...compat import viewed_tensor
from ...ghost import Layer, disabled, layers_of
from ...training.refit import weight_of


@dataclass
class Stage:
    """A norm, and all the linear maps that read its output."""

    norm: Any
    readers: list[Any]

    @property
    def gain(self) -> Tensor:
        """What the norm multiplies by. Some, as Gemma's, add 1 to their weight."""
        if isinstance(self.norm, nn.LayerNorm):
            return self.norm.weight.clone()
        return self.norm(torch.full_like(self.norm.weight, 2.0**20))

    def divide(self, scales: Tensor) -> None:
        """y = W (g x) = (W s) (g x / s)"""
        gain = self.gain
        self.norm.weight += gain / scales - gain
        if getattr(self.norm, "bias", None) is not None:
            self.norm.bias /= scales
        for reader in self.readers:
            weight_of(reader).mul_(scales)


@dataclass
class Structure:
    layers: list[Layer]
    stages: list[Stage]  # in the order of running, so the head's is last
    writers: list[Any]  # the other linear maps in the layers

    @classmethod
    def of(cls, model: Any) -> "Structure":
        stages: dict[int, tuple[Tensor, Stage]] = {}  # by the norm's output, which is kept so that its id stays its own
        writers: list[nn.Module] = []

        def see(module: nn.Module, args: Any, output: Tensor) -> None:
            if not isinstance(module, nn.Linear | Conv1D):
                stages[id(output)] = output, Stage(module, [])
            elif (source := id(args[0]) if id(args[0]) in stages else id(viewed_tensor(args[0]))) in stages:
                stages[source][1].readers.append(module)
            else:
                writers.append(module)

        with ExitStack() as hooks, disabled(model):
            for module in model.modules():
                is_norm = "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None
                if is_norm or isinstance(module, nn.Linear | Conv1D):
                    hooks.enter_context(module.register_forward_hook(see))
            model(input_ids=torch.arange(4, device=model.device)[None], use_cache=False)
        return cls(layers_of(model), [stage for _, stage in stages.values() if stage.readers], writers)

    def values_and_outputs(self) -> list[tuple[Any, Any, int]]:
        """Of each attention that has them apart, with the width of a head."""
        attentions: list[Any] = [attention for layer in self.layers for attention in layer.attentions.values()]
        usual = (a for a in attentions if all(hasattr(a, name) for name in ("v_proj", "o_proj", "head_dim")))
        return [(a.v_proj, a.o_proj, a.head_dim) for a in usual if a.o_proj in self.writers]

    def ups_and_downs(self) -> list[tuple[Any, Any]]:
        """Of each gated MLP, in which a neuron is linear in its `up_proj`."""
        modules: list[Any] = [module for layer in self.layers for module in layer.module.modules()]
        gated = (m for m in modules if all(hasattr(m, name) for name in ("gate_proj", "up_proj", "down_proj")))
        return [(mlp.up_proj, mlp.down_proj) for mlp in gated if mlp.down_proj in self.writers]


def untie(model: Any) -> None:
    head = model.get_output_embeddings()
    head.weight, model.config.tie_word_embeddings = nn.Parameter(head.weight.detach().clone(), False), False
