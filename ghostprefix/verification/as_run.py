"""Check the ghost in the model's own dtype and back end, one attention call at a time.

Rounding grows from layer to layer, and a sharp softmax magnifies the last bit of a query. So the model runs twice. The
first run has the ghost, and is recorded. The second has explicit softmax_n, and computes each attention's projections,
softmax and output in float64, but from the first run's input. Where a projection or a score differs from the recorded
one by rounding alone, it takes the recorded one. What is left is the error of one call, which is judged token by token.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ghost import layers_of
from ..running import capturing, linears_in, watching, where_float64_is
from ..saving.installing import without_zero_tokens
from .float64 import Float64
from .reference.swap import SOFTMAXES, explicit_softmax

MARGIN = 3  # times the rounding of one call
Recorded = dict[Any, list[Tensor]]


@dataclass
class Token:
    """The error of one attention's output for one token, over the size of that output."""

    error: float
    limit: float
    place: str
    overflow: str = ""  # the first layer that the model itself gave an input that is not finite

    @property
    def passed(self) -> bool:
        return self.error <= self.limit < math.inf

    @property
    def nearness(self) -> float:
        return self.error / self.limit if self.passed else math.inf


def worst_token(
    model: nn.Module,
    run: Callable[[], Any],
    mask: Tensor | None,
    n: Mapping[nn.Module, float | Tensor],
    *,
    backend: str,
    reference: str,
) -> Token:
    """Compare each attention call with explicit softmax_n, and return the token that fails first or comes nearest."""
    replay = _Replay(model, n)
    replay.record(run, with_scores=backend == "eager")
    replay.repeat(run, reference)
    tokens: list[Token] = []
    overflow = ""
    for layer in layers_of(model):
        if tokens and not replay.overflowed.isdisjoint(layer.attentions.values()):
            overflow = layer.name
            break
        for attention in (each for each in layer.attentions.values() if each in replay.expected):
            actual, expected = (torch.cat(calls[attention], 1) for calls in (replay.outputs, replay.expected))
            errors = _errors(actual.cpu().double(), expected.cpu(), mask)
            row, token = divmod(int(errors.argmax()), errors.shape[1])
            place = f"{layer.name}, token {token}" + (f" of row {row}" if len(errors) > 1 else "")
            # A fused kernel keeps its scores in float32, where they cannot be recorded.
            precision = 0 if backend == "eager" else 2.0**-23 if reference == "sdpa" else _precision(actual)
            rounding = _precision(actual) * (1 + _log_n(n[attention]) / MARGIN) + precision * replay.peaks[attention]
            tokens.append(Token(errors.max().item(), MARGIN * rounding, place))
    return replace(max(tokens, key=lambda token: token.nearness), overflow=overflow)


def _errors(actual: Tensor, expected: Tensor, mask: Tensor | None) -> Tensor:
    """Return each token's relative error, of shape [B, T].

    A token whose heads stay quiet has next to no output, so it is measured by the typical token's.
    """
    sizes = expected.flatten(2).norm(dim=2)
    is_real = torch.ones_like(sizes).bool() if mask is None else mask.cpu().bool()
    loops, virtual = divmod(sizes.shape[1], is_real.shape[1])  # a looped model attends again; prompt tuning adds tokens
    is_real = F.pad(is_real, (virtual // loops, 0), value=True).repeat(1, loops)
    errors = (actual - expected).flatten(2).norm(dim=2) / sizes.clamp(min=sizes[is_real].nanmedian() + 1e-300)
    return errors.where(is_real, 0)


def _precision(tensor: Tensor) -> float:
    """Return the relative rounding to allow for.

    Long sums lose several bits of a float32, and a GPU may multiply in TF32.
    """
    return max(torch.finfo(tensor.dtype).eps, 2.0**-10 if tensor.is_cuda else 2.0**-16)


def _log_n(n: float | Tensor) -> float:
    """Return |ln n|, the size of the ghost's score, whose rounding adds to the allowed error."""
    return n.abs().max().item() if isinstance(n, Tensor) else 0 if isinstance(n, int) else abs(math.log(n))


def _visible(scores: Tensor) -> Tensor:
    return scores.abs().where(scores > torch.finfo(scores.dtype).min / 2, 0)


def _snapped(value: Tensor, recorded: Tensor) -> Tensor:
    """Replace each entry of `value` that differs by rounding alone with its recorded one, past the ghost's rows."""
    if value.ndim != recorded.ndim or any(
        ours > theirs for ours, theirs in zip(value.shape, recorded.shape, strict=True)
    ):
        return value
    recorded = recorded[tuple(slice(-size, None) for size in value.shape)].to(value.device)
    rounding = 2 * _precision(recorded) * _visible(recorded).amax(-1, keepdim=True)
    return recorded.to(value.dtype).where((recorded - value).abs() <= rounding, value)


class _Replay(Float64):
    def __init__(self, model: nn.Module, n: Mapping[nn.Module, float | Tensor]) -> None:
        super().__init__(model)
        self.model, self.n = model, n
        self.linears = [linear for attention in n for linear in linears_in(attention)]
        self.modules = dict(model.named_modules())
        self.scores: Recorded = {}
        self.expected: Recorded = {}
        self.peaks: dict[nn.Module, float] = {}  # each attention's largest score that has any weight
        self.overflowed: set[nn.Module] = set()
        self.attention: nn.Module | None = None  # that is running
        self.is_projecting = self.has_scores = False

    def record(self, run: Callable[[], Any], *, with_scores: bool) -> None:
        def keep(name: str, scores: Tensor, weights: Tensor) -> None:
            self.scores.setdefault(self.modules[name], []).append(scores)

        with ExitStack() as stack:
            self.inputs = stack.enter_context(capturing(self.n, Tensor.clone, inputs=True, first=True))
            self.outputs = stack.enter_context(capturing(self.n, Tensor.clone))
            self.projections = stack.enter_context(capturing(self.linears, Tensor.clone))
            if with_scores:
                stack.enter_context(explicit_softmax(self.model, 0, keep))
            run()

    def repeat(self, run: Callable[[], Any], backend: str) -> None:
        with (
            where_float64_is(self.model),
            without_zero_tokens(self.model),
            watching(self.n, self._enter, inputs=True, first=True),
            watching(self.n, self._leave),
            watching(self.linears, lambda *_: setattr(self, "is_projecting", True), inputs=True),
            watching(self.linears, self._projected),
            explicit_softmax(self.model, self.n, self._see_scores, backend=backend),
            self,
        ):
            run()

    def _enter(self, attention: nn.Module, states: Tensor) -> Tensor:
        self.attention, recorded = attention, self.inputs[attention].pop(0)
        if not recorded.isfinite().all():
            self.overflowed.add(attention)
        return recorded.to(states.device)

    def _projected(self, linear: nn.Module, output: Tensor) -> Tensor:
        self.is_projecting = False
        if self.has_scores or not self.projections.get(linear):
            return output
        recorded = self.projections[linear].pop(0)
        return _snapped(output, recorded).to(recorded.dtype)

    def _see_scores(self, name: str, scores: Tensor, weights: Tensor) -> None:
        if self.attention is not None:
            peak = scores.abs().where(weights > 1e-9, 0).max().item()
            self.peaks[self.attention] = max(peak, self.peaks.get(self.attention, 0))

    def _leave(self, attention: nn.Module, output: Tensor) -> Tensor:
        self.attention, self.has_scores = None, False
        calls = self.expected.setdefault(attention, [])
        calls.append(output)
        return self.outputs[attention][len(calls) - 1].to(output.device, copy=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.attention is not None and func in (*SOFTMAXES, F.scaled_dot_product_attention) and args[0].ndim > 2:
            self.has_scores = True
            if func in SOFTMAXES and self.scores.get(self.attention):
                args = _snapped(args[0].double(), self.scores[self.attention].pop(0)), *args[1:]
        if self.is_projecting or self.has_scores:
            return super().__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})
