"""Running statistics of the tensors that Qualcomm's "Quantizable Transformers" code watches."""

import re
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ...ghost import Layer
from ...models.activations import watching
from ...models.statistics import by_sequence, first_of

BLOCK = "block"
FINAL = "final"
DEVIATIONS = 6
FIELDS = ("inf_norm", "kurtosis", "inf_norm_without_first", "kurtosis_without_first", "first_token_norm_ratio")


def standardized(x: Tensor) -> Tensor:
    centered = x - x.mean()
    return centered / centered.square().mean().sqrt()


def kurtosis(x: Tensor) -> Tensor:
    rows = x.reshape(1, len(x), -1)
    return by_sequence(rows, rows.new_ones(rows.shape[:2], dtype=torch.bool))["kurtosis"]


def watched_in(layer: Layer) -> dict[str, nn.Module]:
    parts = {
        name: child
        for name, child in layer.module.named_children()
        if re.search("Norm|MLP|Mo[eE]|FeedForward|FFN", type(child).__name__) or name == "fc2"
    }
    parts |= {name: module for name, module in layer.module.named_modules() if name == "output.dense"}  # BERT's FFN
    return {BLOCK: layer.module, **layer.attentions, **parts}


def _final_norm(model: nn.Module, layers: list[Layer]) -> dict[str, nn.Module]:
    decoder = model.get_submodule(".".join(layers[0].name.split(".")[:-2]))
    return dict([item for item in decoder.named_children() if "Norm" in type(item[1]).__name__][-1:])


class Activations:
    """Gathers statistics of the watched tensors.

    Sees one sequence at a time, so there is no padding. Set `ids` before each.
    """

    def __init__(self) -> None:
        self.ids = torch.empty(0)
        self._sums: dict[tuple[str, str], Tensor] = defaultdict(lambda: torch.zeros(len(FIELDS), dtype=torch.float64))
        self._counts: Counter[tuple[str, str]] = Counter()
        # Outlying values in each layer's output: at the first position, and by token at the others.
        self.on_first: Counter[str] = Counter()
        self.on_token: dict[str, Counter[int]] = defaultdict(Counter)

    def watching(self, model: nn.Module, layers: list[Layer]) -> Any:
        groups = {layer.name: watched_in(layer) for layer in layers} | {FINAL: _final_norm(model, layers)}
        names = {module: (group, name) for group, modules in groups.items() for name, module in modules.items()}
        return watching(names, lambda module, states: self._see(*names[module], states))

    def means(self, group: str) -> dict[str, dict[str, float]]:
        return {
            name: dict(zip(FIELDS, (sums / self._counts[owner, name]).tolist(), strict=True))
            for (owner, name), sums in self._sums.items()
            if owner == group
        }

    def _see(self, group: str, name: str, states: Tensor) -> None:
        states = states.flatten(0, -2)[-len(self.ids) :].float()  # the ghost's rows come first
        every = states.new_ones(1, len(states), dtype=torch.bool)
        found, later = (by_sequence(states[None], real) for real in (every, every & ~first_of(every)))
        found |= {f"{field}_without_first": value for field, value in later.items()}
        self._sums[group, name] += torch.cat([found[field] for field in FIELDS]).cpu()
        self._counts[group, name] += 1
        if name == BLOCK:
            first, *rest = (standardized(states).abs() > DEVIATIONS).sum(-1).tolist()
            self.on_first[group] += first
            for token, count in zip(self.ids[1:].tolist(), rest, strict=True):
                if count:
                    self.on_token[group][token] += count
