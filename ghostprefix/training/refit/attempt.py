"""Try the refit, and undo it unless it helps."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...data.corpus import Corpus
from ...output.files import writing
from . import method


@dataclass(frozen=True)
class Outcome:
    before: float
    after: float

    @property
    def is_kept(self) -> bool:
        return self.after < self.before


def refit_if_better(
    model: Any,
    corpus: Corpus,
    loss: Callable[[], float],
    *,
    before: float | None = None,
    scratch: Path | None = None,
    **options: Any,
) -> Outcome:
    """Refit the model in place, and restore it if `loss` does not fall.

    `before` saves computing the present loss. What the refit overwrites waits on disk, in `scratch`.
    """
    before, outcome = loss() if before is None else before, None
    with tempfile.TemporaryDirectory(prefix="ghostprefix-", dir=scratch) as folder:
        saved: dict[nn.Module, Path] = {}

        def save(layer: nn.Module) -> None:
            weights = dict(layer.named_parameters())
            adapter = {name: weight for name, weight in weights.items() if "lora_" in name}
            with writing(file := Path(folder, str(len(saved)))):
                torch.save({name: weight.detach().cpu() for name, weight in (adapter or weights).items()}, file)
            saved[layer] = file

        try:
            method.refit(model, corpus, before_writing=save, **options)
            outcome = Outcome(before, loss())
            return outcome
        finally:
            for layer, file in saved.items() if outcome is None or not outcome.is_kept else ():
                layer.load_state_dict(torch.load(file), strict=False)
