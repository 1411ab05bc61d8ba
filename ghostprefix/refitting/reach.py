"""Choose each attention's reach. A short one serves the first tokens of a text best, and fails on distant ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ghost import context_of
from ..models.activations import capturing, watching
from ..wrapping.api import disabled, trying
from .closed_form import Sink

_SHARES = (0.25, 0.35, 0.5, 0.7, 1)  # of the span
_PIECES = 8
_USUAL_SPAN = 4096


def span_of(config: Any, imposed_window: int | None) -> int:
    """Return how far back a token can look."""
    all_slide = "full_attention" not in (getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None) if all_slide else None
    return max(2, min(filter(None, (context_of(config), window, imposed_window)), default=_USUAL_SPAN))


def choose_reaches(model: Any, sink: Sink, text: list[int], span: int) -> list[int]:
    """Return for each attention the reach at which it comes nearest to the stock model with the sink in front.

    The text is cut into pieces that are spread over the span, and so stands in for a long one at little cost.
    """
    modules = [each.module for each in sink.attentions]
    if not any(each.frequencies.any() for each in sink.attentions):
        return [span] * len(modules)
    ids = torch.tensor([[sink.token, *text][:span]], device=model.device)
    places = torch.arange(length := ids.shape[1], device=model.device)
    positions = (places + places * _PIECES // length * (max(span - length, 0) // (_PIECES - 1)))[None]

    def run(start: int) -> None:
        # Without a mask, transformers would take each gap for the start of another text.
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
        model.base_model(**{name: tensor[:, start:] for name, tensor in inputs.items()}, use_cache=False)

    def compare(module: Any, output: Tensor) -> Tensor:
        errors[module].append(F.mse_loss(output.float(), expected[module][0].float()).item())
        return expected[module][0]  # so that each layer is judged on the stock model's inputs

    with disabled(model), capturing(modules, lambda output: output[:, 1:].clone()) as expected:
        run(start=0)
    reaches = [round(share * span) for share in _SHARES]
    errors: dict[Any, list[float]] = {module: [] for module in modules}
    for reach in reaches:
        with trying(model, sink.refit([reach] * len(modules))), watching(modules, compare):
            run(start=1)
    return [min(zip(errors[module], reaches, strict=True))[1] for module in modules]
