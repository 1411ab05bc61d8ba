"""Compare the ghost with explicit softmax_n. docs/verify.md says what each check proves."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError, first_line
from ..ghost import (
    LEARNED,
    attention_backend,
    by_attention,
    find_backbones,
    is_decoder,
    layers_of,
    transformers_models_in,
    zero_tokens_in,
)
from ..internals import Tensors
from ..running import watching, where_float64_is
from ..saving.installing import without_zero_tokens
from ..saving.record import Record
from . import runs
from .as_run import Token, worst_token
from .float64 import exactly
from .reference.swap import Observer, explicit_softmax
from .report import CONTROL, Check, within
from .runs import Outputs

TOLERANCE = 1e-9  # of the largest reference value; float64 rounding stays near 1e-13
CONTROL_MARGIN = 1000
_DECODING = "cached decoding"
_BREAKAGE = (RuntimeError, ValueError, TypeError, AttributeError, LookupError)


def relative_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """Return the largest difference over the largest expected value. NaN stays NaN, which fails every comparison."""
    if actual.shape != expected.shape:
        return math.inf
    scale = expected.abs().max().clamp(min=max(floor, torch.finfo(torch.float64).tiny))
    return ((actual.double() - expected).abs().max() / scale).item()


def summarise(name: str, errors: dict[str, float], tolerance: float, *, blame: str = "first diverges in") -> Check:
    """Report the worst of `errors`, and name the first place that is over the limit."""
    worst = math.nan if any(map(math.isnan, errors.values())) else max(errors.values(), default=math.nan)
    culprit = next((place for place, error in errors.items() if not error <= tolerance), None)
    return within(name, worst, tolerance, f"{blame} {culprit}")


def compare(name: str, actual: Outputs, expected: Outputs, tolerance: float = TOLERANCE) -> Check:
    errors = {layer: relative_error(actual.layers[layer], states) for layer, states in expected.layers.items()}
    return summarise(name, {**errors, "the output": relative_error(actual.output, expected.output)}, tolerance)


def compare_gradients(actual: Outputs, expected: Outputs, tolerance: float = TOLERANCE) -> Check:
    # A gradient that is zero in theory is rounding noise in practice, so it needs a scale from the others.
    floor = min(1e5 * tolerance, 1) * max(gradient.abs().max().item() for gradient in expected.gradients.values())
    errors = {name: relative_error(actual.gradients[name], g, floor) for name, g in expected.gradients.items()}
    return summarise("gradients", errors, tolerance)


def control(stock: Outputs, expected: Outputs, margin: float = CONTROL_MARGIN * TOLERANCE) -> Check:
    # Stock softmax gives NaN in a row that is all padding, which is as far from the reference as can be.
    distance = relative_error(stock.output.nan_to_num(), expected.output)
    return Check(CONTROL, distance, margin, distance > margin)


def n_by_attention(model: nn.Module, record: Record, learned: str) -> dict[nn.Module, float | Tensor]:
    """Return the reference's n, from what was asked for and not from the hooks. `learned` names the weights of ln n."""
    counts = by_attention(layers_of(model), record.n)
    return {module: getattr(module, learned, n) if record.learn_n else n for module, n in counts.items()}


class Checker:
    """Runs the checks on a model that has the ghosts of `record` attached."""

    def __init__(self, model: nn.Module, inputs: Tensors, record: Record) -> None:
        self.model, self.plain = model, inputs
        self.n = n_by_attention(model, record, LEARNED)
        self.own_backend = attention_backend(find_backbones(model)[0].module.config)
        self.wide_backend = "sdpa" if self.own_backend == "sdpa" else "eager"  # the others lack float64
        self.cases: dict[str, Callable[[], Outputs]] = {}
        self.masks: Tensors = {}
        for ids in inputs.get("input_ids", ()):
            padded = runs.padded(ids)
            self.cases["padding"] = partial(runs.run, model, padded)
            self.masks["padding"] = padded["attention_mask"]
            if is_decoder(model):
                self.cases["packing"] = partial(runs.run, model, runs.packed(ids))
                self.cases[_DECODING] = partial(runs.run_cached, model, ids)

    def all_checks(self) -> list[Check]:
        plain = self.plain
        expected_weights: dict[str, list[Tensor]] = {}

        def keep_weights(name: str, scores: Tensor, weights: Tensor) -> None:
            expected_weights.setdefault(name, []).append(weights.detach())

        try:
            with self._explicit(keep_weights) as sketches:
                expected = runs.run(self.model, plain, sketches)
        except torch.OutOfMemoryError:
            raise
        except _BREAKAGE as error:
            raise UnsupportedModelError(f"the float64 reference cannot run this model. {_describe(error)}") from error
        self._require_swap_in_every_layer(expected_weights)
        with without_zero_tokens(self.model), self._float64():
            stock = runs.run(self.model, plain)
        return [
            *_attempt(["zero slot", "attention weights"], lambda: self._inside_attention(expected_weights)),
            *_attempt(["logits", "gradients"], lambda: self._forward_and_backward(expected)),
            *(check for name in self.cases for check in _attempt([name], partial(self._same_on, name, expected))),
            control(stock, expected),
            *_attempt([self._as_run_name()], lambda: [self.as_run()]),
        ]

    @contextmanager
    def _float64(self) -> Iterator[Tensors]:
        with where_float64_is(self.model), exactly(self.model, self.wide_backend) as sketches:
            yield sketches

    @contextmanager
    def _explicit(self, observer: Observer | None = None) -> Iterator[Tensors]:
        with (
            without_zero_tokens(self.model),
            self._float64() as sketches,
            explicit_softmax(self.model, self.n, observer),
        ):
            yield sketches

    def _require_swap_in_every_layer(self, swapped: dict[str, list[Tensor]]) -> None:
        names = {module: name for name, module in self.model.named_modules()}
        for layer in layers_of(self.model):
            if not {names[attention] for attention in layer.attentions.values()} <= swapped.keys():
                raise UnsupportedModelError(f"the reference found no softmax to replace in {layer.name}.")

    def _inside_attention(self, expected_weights: dict[str, list[Tensor]]) -> list[Check]:
        attentions = {name: module for name, module in self.model.named_modules() if module in self.n}
        slot: dict[str, float] = {}
        seen: dict[str, list[Tensor]] = {name: [] for name in expected_weights}  # looped models attend again

        def see_slot(place: str, values: Tensor) -> None:
            slot[place] = max(values.abs().max().item() if values.numel() else 0.0, slot.get(place, 0.0))

        layers = {attention: layer.name for layer in layers_of(self.model) for attention in layer.attentions.values()}

        def see_input(attention: nn.Module, states: Tensor) -> None:
            see_slot(layers[attention], states[:, : zero_tokens_in(attention)])

        def see_softmax(name: str, scores: Tensor, weights: Tensor) -> None:
            count, n = zero_tokens_in(attentions[name]), self.n[attentions[name]]
            log_n = n.view(-1, 1, 1) if isinstance(n, Tensor) else 0 if isinstance(n, int) else math.log(n)
            see_slot(f"the ghost's score in {name}", scores[..., count:, :count] - log_n)
            seen[name].append(weights[..., count:, count:])

        with watching(layers, see_input, inputs=True), self._float64(), explicit_softmax(self.model, 0, see_softmax):
            runs.run(self.model, self.plain)
        weights_errors = {
            name: relative_error(torch.stack(seen[name]), torch.stack(weights), floor=1)
            for name, weights in expected_weights.items()
        }
        zero_slot = summarise("zero slot", slot, 0.0, blame="first not zero in")
        return [zero_slot, summarise("attention weights", weights_errors, TOLERANCE)]

    def _forward_and_backward(self, expected: Outputs) -> list[Check]:
        with self._float64() as sketches:
            actual = runs.run(self.model, self.plain, sketches)
        return [compare("logits", actual, expected), compare_gradients(actual, expected)]

    def _same_on(self, name: str, prefilled: Outputs) -> list[Check]:
        with self._float64():
            actual = self.cases[name]()
        # Some stock models decode differently from how they prefill, and are then compared like with like.
        if name == _DECODING and (check := compare(name, actual, prefilled)).passed:
            return [check]
        with self._explicit():
            return [compare(name, actual, self.cases[name]())]

    def _as_run_name(self) -> str:
        dtype = str(transformers_models_in(self.model)[0].dtype).removeprefix("torch.")
        return f"as run: {dtype}, {self.own_backend}"

    def as_run(self) -> Check:
        cases: dict[str, Callable[[], Outputs]] = {"one row": partial(runs.run, self.model, self.plain), **self.cases}
        tokens = {name: self._worst_token(case, self.masks.get(name)) for name, case in cases.items()}
        compared = {name: token for name, token in tokens.items() if token}
        if not compared:
            raise UnsupportedModelError(
                f"without the ghost, this model's {self.own_backend} is not its eager attention."
            )
        name, token = max(compared.items(), key=lambda item: item[1].nearness)
        notes = [f"not on {case}, where the stock back ends disagree" for case in tokens if case not in compared]
        notes += [
            f"{case} overflows outside attention, before {t.overflow}" for case, t in compared.items() if t.overflow
        ]
        detail = notes[0] if notes else ""
        if not token.passed:
            detail = f"differs on {name} in {token.place}"
        return Check(self._as_run_name(), token.error, token.limit, token.passed, detail)

    def _worst_token(self, case: Callable[[], Outputs], mask: Tensor | None) -> Token | None:
        """Return the token that is nearest to failing in the model's own back end.

        Flash and flex kernels have no explicit form, so another back end stands in if the stock model agrees.
        """
        own = self.own_backend or "eager"
        check = partial(worst_token, self.model, case, mask, backend=own)
        if own == self.wide_backend:
            return check(self.n, reference=own)
        for reference in ("sdpa", "eager") if find_backbones(self.model)[0].module._supports_sdpa else ("eager",):
            token = check(self.n, reference=reference)
            if token.passed:
                return token
            with without_zero_tokens(self.model):
                if check(dict.fromkeys(self.n, 0), reference=reference).passed:
                    return token
        return None


def _attempt(names: list[str], checks: Callable[[], list[Check]]) -> list[Check]:
    """Run checks, and report a crash as their failure, so that the others may still say where the fault is."""
    try:
        return checks()
    except (UnsupportedModelError, torch.OutOfMemoryError):
        raise
    except _BREAKAGE as error:
        return [Check(name, math.nan, TOLERANCE, False, _describe(error)) for name in names]


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
