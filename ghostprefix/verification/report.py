"""The report that `verify` returns, and the checks in it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from ..ghost import N
from ..options import Json
from ..output.files import json_ready
from ..output.text import table
from ..saving.record import formula
from .setup import Setup

_SCOPE = "A pass proves that attention is softmax_n. It does not show that the model has kept its quality."


@dataclass(frozen=True)
class Check:
    """One comparison. It passes if `error` is within `tolerance`, except the control, which must exceed it."""

    name: str
    error: float
    tolerance: float
    passed: bool
    detail: str = ""


@dataclass(frozen=True)
class Softmax:
    """One place in a user's own modules that calls softmax, with the reason if it is not simply attention."""

    place: str
    ghost: bool
    reason: str


def place(model: nn.Module, site: tuple[str, tuple[int, ...]]) -> str:
    """Return a site as a reader would look it up: its module, that module's class, and its line."""
    path, lines = site
    kind = type(model.get_submodule(path)).__name__ + "".join(f":{line}" for line in lines[:1])
    return f"{path} ({kind})" if path else kind


CONTROL = "control: stock softmax"


def _figures(error: float, limit: float) -> tuple[str, str]:
    """Format an error and its limit with as many digits as it takes to compare them rightly."""
    for digits in range(1, 17):
        shown = f"{error:.{digits}e}", f"{limit:.{digits}e}"
        if (float(shown[0]) <= float(shown[1])) == (error <= limit):
            break
    return shown


@dataclass(frozen=True)
class Report:
    model: str
    n: N
    checks: tuple[Check, ...]
    learn_n: bool = False
    setup: Setup | None = None
    softmaxes: tuple[Softmax, ...] = ()  # of a user's own modules

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        """One of "passed", "failed" and "inconclusive"."""
        failed = [check for check in self.checks if not check.passed]
        if not failed:
            return "passed"
        only_control = all(check.name.endswith(CONTROL) and math.isfinite(check.error) for check in failed)
        return "inconclusive" if only_control else "failed"

    def to_dict(self) -> Json:
        """Return the report as plain JSON values. A number that is not finite becomes None."""
        checks = [json_ready(vars(check)) for check in self.checks]
        outcome = {"passed": self.passed, "verdict": self.verdict}
        ghost = {"model": self.model, "n": json_ready(self.n), "learn_n": self.learn_n}
        account = {"setup": self.setup and asdict(self.setup), "softmaxes": [*map(asdict, self.softmaxes)]}
        return outcome | ghost | {"checks": checks} | account

    def __bool__(self) -> bool:
        return self.passed

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        rows = [["check", "error", "limit", "", ""]]
        for check in self.checks:
            error, limit = _figures(check.error, check.tolerance)
            relation = ">" if check.name.endswith(CONTROL) else "<="
            rows.append([check.name, error, f"{relation} {limit}", "ok" if check.passed else "FAIL", check.detail])
        title = f"{self.model} against explicit {formula(self.n, self.learn_n)}"
        why = ": on this input, stock softmax would have passed too" if self.verdict == "inconclusive" else ""
        parts = [title, table(rows, "lrrll")]
        if self.softmaxes:
            listed = [[x.place, "ghost" if x.ghost else "stock", x.reason] for x in self.softmaxes]
            parts += ["", table([["softmax", "", ""], *listed], "lll")]
        if self.setup:
            parts += ["", table(self.setup.rows(), "ll"), _SCOPE]
        return "\n".join([*parts, f"{self.verdict.upper()}{why}"])


def within(name: str, error: float, tolerance: float = 0.0, fault: str = "") -> Check:
    """Return a check that passes if the error is within the tolerance, and otherwise names the fault."""
    return Check(name, error, tolerance, error <= tolerance, "" if error <= tolerance else fault)
