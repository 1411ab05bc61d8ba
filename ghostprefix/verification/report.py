"""The report that `verify` returns, and the checks in it."""

import math
from dataclasses import dataclass
from typing import Any

from ..ghost import N
from ..options import Json
from ..output.files import json_ready
from ..output.text import table
from ..saving.record import formula


@dataclass(frozen=True)
class Check:
    """One comparison. It passes if `error` is within `tolerance`, except the control, which must exceed it."""

    name: str
    error: float
    tolerance: float
    passed: bool
    detail: str = ""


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

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        """One of "passed", "failed" and "inconclusive"."""
        failed = [check for check in self.checks if not check.passed]
        if not failed:
            return "passed"
        only_control = all(check.name == CONTROL and math.isfinite(check.error) for check in failed)
        return "inconclusive" if only_control else "failed"

    def to_dict(self) -> Json:
        """Return the report as plain JSON values. A number that is not finite becomes None."""
        checks = [json_ready(vars(check)) for check in self.checks]
        outcome = {"passed": self.passed, "verdict": self.verdict}
        return outcome | {"model": self.model, "n": json_ready(self.n), "learn_n": self.learn_n, "checks": checks}

    def __bool__(self) -> bool:
        return self.passed

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        rows = [["check", "error", "limit", "", ""]]
        for check in self.checks:
            error, limit = _figures(check.error, check.tolerance)
            relation = ">" if check.name == CONTROL else "<="
            rows.append([check.name, error, f"{relation} {limit}", "ok" if check.passed else "FAIL", check.detail])
        title = f"{self.model} against explicit {formula(self.n, self.learn_n)}"
        why = ": on this input, stock softmax would have passed too" if self.verdict == "inconclusive" else ""
        return f"{title}\n{table(rows, 'lrrll')}\n{self.verdict.upper()}{why}"


def within(name: str, error: float, tolerance: float = 0.0, fault: str = "") -> Check:
    """Return a check that passes if the error is within the tolerance, and otherwise names the fault."""
    return Check(name, error, tolerance, error <= tolerance, "" if error <= tolerance else fault)
