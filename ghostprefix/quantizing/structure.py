"""Find which linear maps read the same input, and which norm makes it, by running the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..internals import viewed_tensor
from ..running import capturing, linears_in
from ..saving.installing import without_zero_tokens


def weight_of(linear: Any) -> Tensor:
    """Return a view of the weight, of shape [outputs, inputs]."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


@dataclass
class Stage:
    """The linear maps that read one tensor, and the norm that made it, if one did."""

    norm: Any
    readers: list[Any]

    @property
    def gain(self) -> Tensor:
        """What the norm multiplies by. Some, as Gemma's, add 1 to their weight."""
        if type(self.norm) is nn.LayerNorm:
            return self.norm.weight.clone()
        signs = torch.ones_like(self.norm.weight)
        signs[..., ::2] = -1  # so that a norm which takes the mean off leaves them
        return (self.norm(2.0**20 * signs) - self.norm(-(2.0**20) * signs)) * signs / 2

    def divide(self, scales: Tensor) -> None:
        """Move scales from the norm into its readers: W (g x) = (W s) (g x / s)."""
        gain = self.gain
        self.norm.weight += gain / scales - gain
        if getattr(self.norm, "bias", None) is not None:
            self.norm.bias /= scales
        for reader in self.readers:
            weight_of(reader).mul_(scales)


class Structure:
    """The stages of a model or of one layer, which are found by calling `run` once."""

    def __init__(self, module: nn.Module, run: Callable[[], Any]) -> None:
        self.parts: list[Any] = list(module.modules())
        norms = [p for p in self.parts if "Norm" in type(p).__name__ and getattr(p, "weight", None) is not None]
        # Both keep their tensors alive, so no id is used twice.
        with capturing(norms, viewed_tensor) as made, capturing(linears_in(module), viewed_tensor, inputs=True) as read:
            run()
        makers = {id(outputs[0]): norm for norm, outputs in made.items()}
        by_input: dict[int, Stage] = {}
        for linear, (source, *_) in read.items():
            by_input.setdefault(id(source), Stage(makers.get(id(source)), [])).readers.append(linear)
        self.all_stages = list(by_input.values())  # in order of running
        self.stages = [stage for stage in self.all_stages if stage.norm is not None]
        self.writers = [linear for stage in self.all_stages if stage.norm is None for linear in stage.readers]

    @classmethod
    def of(cls, model: Any) -> "Structure":
        with without_zero_tokens(model):  # so that attention reads the norm's own output
            return cls(model, lambda: model(input_ids=torch.arange(4, device=model.device)[None], use_cache=False))

    def values_and_outputs(self) -> list[tuple[Any, Any, int]]:
        """Return `v_proj`, `o_proj` and a head's width, for each attention that has them apart."""
        usual = self._having("v_proj", "o_proj", "head_dim")
        return [(a.v_proj, a.o_proj, a.head_dim) for a in usual if a.o_proj in self.writers]

    def gated_mlps(self) -> list[Any]:
        """Return the MLPs that compute `down_proj(act_fn(gate_proj(x)) * up_proj(x))`."""
        return [mlp for mlp in self._having("gate_proj", "up_proj", "down_proj") if mlp.down_proj in self.writers]

    def _having(self, *names: str) -> list[Any]:
        return [part for part in self.parts if all(hasattr(part, name) for name in names)]
