"""Running statistics of the tensors that Qualcomm's "Quantizable Transformers" code watches."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...compat import unobserved
from ...errors import UnsupportedModelError
from ...ghost import Layer
from ...models.activations import watching
from ...models.sequences import Sequences
from ...models.statistics import by_sequence
from ...models.stream import HANDED_ON, NO_STATES, OWN, Stream, choose, first_states, modules_to_watch

BLOCK = "block"
FINAL = "final"
DEVIATIONS = 6
FIELDS = ("inf_norm", "kurtosis", "inf_norm_without_first", "kurtosis_without_first", "first_token_norm_ratio")


def standardized(x: Tensor) -> Tensor:
    centered = x - x.mean()
    return centered / centered.square().mean().sqrt()


def kurtosis(x: Tensor) -> Tensor:
    rows = x.reshape(1, len(x), -1)
    return by_sequence(rows, Sequences.of_whole_rows(rows))["kurtosis"][0]


def watched_in(layer: Layer) -> dict[str, nn.Module]:
    parts = {
        name: child
        for name, child in layer.module.named_children()
        if re.search("Norm|MLP|Mo[eE]|FeedForward|FFN", type(child).__name__) or name == "fc2"
    }
    parts |= {name: module for name, module in layer.module.named_modules() if name == "output.dense"}  # BERT's FFN
    return layer.attentions | parts


def _final_norm(model: nn.Module, layers: list[Layer]) -> dict[str, nn.Module]:
    decoder = model.get_submodule(".".join(layers[0].name.split(".")[:-2]))
    return dict([item for item in decoder.named_children() if "Norm" in type(item[1]).__name__][-1:])


class Activations:
    """Gathers statistics of the watched tensors, from rows without padding. Set `ids` before each row of text."""

    def __init__(self, model: nn.Module, layers: list[Layer], *, finds_the_stream: bool) -> None:
        self.model, self.layers, self.finds_the_stream = model, layers, finds_the_stream
        self.ids: Tensor | None = None
        self._sums: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        # Outlying values in each layer's output: at the first position, and by token, or else position, at the others.
        self._on_first: Counter[tuple[str, str]] = Counter()
        self._on_token: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)

    @contextmanager
    def watching(self) -> Iterator[None]:
        groups = {layer.name: watched_in(layer) for layer in self.layers} | {
            FINAL: _final_norm(self.model, self.layers)
        }
        names = {module: (group, name) for group, modules in groups.items() for name, module in modules.items()}
        stream = Stream(self.layers, lambda i, kind, x: self._see(self.layers[i].name, kind, x), self.finds_the_stream)

        def tell(event: Any, block: int, module: nn.Module, *values: Any) -> None:
            event(block, first_states(values if event == stream.enter else values[1:]))

        with ExitStack() as hooks:
            hooks.enter_context(watching(names, lambda module, states: self._see(*names[module], states)))
            for module, block in modules_to_watch(
                self.model, self.layers, finds_the_stream=self.finds_the_stream
            ).items():
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(tell, stream.enter, block), with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(partial(tell, stream.leave, block)))
            yield

    def means(self, group: str) -> dict[str, dict[str, float]]:
        """Return the figures of each of a layer's tensors, with the stream after it first."""
        found = {name: self._means(group, name) for owner, name in self._sums if owner == group}
        stream = {} if group == FINAL else {BLOCK: found[self._stream_of(group)]}
        parts = {name: figures for name, figures in found.items() if name not in (OWN, HANDED_ON)}
        return {name: {field: figures[field] for field in FIELDS} for name, figures in (stream | parts).items()}

    def outliers(self, layer: str) -> tuple[int, Counter[int]]:
        key = layer, self._stream_of(layer)
        return self._on_first[key], self._on_token[key]

    def _means(self, group: str, name: str) -> dict[str, float]:
        return {field: total / self._sums[group, name]["rows"] for field, total in self._sums[group, name].items()}

    def _stream_of(self, layer: str) -> str:
        index = {each.name: number for number, each in enumerate(self.layers)}
        figures = {(index[x], kind): self._means(x, kind) for x, kind in self._sums if kind in (OWN, HANDED_ON)}
        kind = choose(self.layers, figures).get(index[layer], NO_STATES)
        if kind not in (OWN, HANDED_ON):
            raise UnsupportedModelError(f"{layer} cannot be measured: {kind}")
        return kind

    @unobserved()  # the simulation would take its sums for the layer's
    def _see(self, group: str, name: str, states: Tensor) -> None:
        if self.ids is not None:
            states = states.flatten(0, -2)[None, -len(self.ids) :]  # the ghost's rows come first
        states = (states[None] if states.ndim == 2 else states.flatten(1, -2)).float()
        for rows, suffix in ((states, ""), (states[:, 1:] if states.shape[1] > 1 else states, "_without_first")):
            found = by_sequence(rows, Sequences.of_whole_rows(rows))
            if rows.shape[1] == 1:
                del found["norm_spread"]
            self._sums[group, name].update({field + suffix: x[: len(rows)].sum().item() for field, x in found.items()})
        self._sums[group, name]["rows"] += len(states)
        for row in states if name in (OWN, HANDED_ON) else ():
            first, *rest = (standardized(row).abs() > DEVIATIONS).sum(-1).tolist()
            self._on_first[group, name] += first
            for token, count in zip(
                range(1, len(row)) if self.ids is None else self.ids[1:].tolist(), rest, strict=True
            ):
                if count:
                    self._on_token[group, name][token] += count
