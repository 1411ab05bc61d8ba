"""Paired differences between the ghost and stock softmax, with confidence intervals."""

import math
from collections.abc import Callable
from operator import itemgetter
from statistics import fmean, stdev
from typing import Any

CONFIDENCE = 0.95
INHERITED_SHARE = 0.5  # of a difference; if this much was there before training, training did not cause it
NO_EFFECT = "no detectable effect"
TOO_FEW = "one seed cannot tell"
# key -> label, and how to get it from a measurement
METRICS: dict[str, tuple[str, Callable[[dict[str, Any]], float]]] = {
    "perplexity": ("perplexity", itemgetter("perplexity")),
    "max_inf_norm": ("max infinity norm", itemgetter("max_inf_norm")),
    "mean_kurtosis": ("mean kurtosis (Pearson)", itemgetter("mean_kurtosis")),
    "weight_excess_kurtosis": ("weight kurtosis (excess)", itemgetter("weight_excess_kurtosis")),
    "first_token_attention": ("attention on the first token", itemgetter("first_token_attention")),
    "w8a8_cost": ("perplexity added by W8A8, %", lambda m: 100 * (m["perplexity_w8a8"] / m["perplexity"] - 1)),
    "w4_cost": ("perplexity added by 4-bit weights, %", lambda m: 100 * (m["perplexity_w4"] / m["perplexity"] - 1)),
}


def paired(stock: list[float], ghost: list[float], confidence: float, before_training: float = 0.0) -> dict[str, Any]:
    """`before_training` is the mean difference at step 0. What was there already is no effect of training."""
    from scipy import stats

    differences = [b - a for a, b in zip(stock, ghost, strict=True)]
    mean = fmean(differences)
    summary = {"stock": fmean(stock), "ghost": fmean(ghost), "difference": mean, "before_training": before_training}
    if len(differences) < 2:
        return {**summary, "interval": None, "verdict": TOO_FEW}
    t = float(stats.t.ppf((1 + confidence) / 2, len(differences) - 1))
    margin = t * stdev(differences) / math.sqrt(len(differences))
    if abs(mean) <= margin:
        verdict = NO_EFFECT
    else:
        cause = "already before training" if before_training / mean >= INHERITED_SHARE else "with the ghost"
        verdict = f"{'lower' if mean < 0 else 'higher'} {cause}"
    return {**summary, "interval": [mean - margin, mean + margin], "verdict": verdict}


def compare(runs: list[dict[str, Any]], ghost: str = "ghost", comparisons: int = 1) -> dict[str, Any]:
    """The intervals hold together (Bonferroni): at 95% each, one in seven would too often be a fluke."""
    confidence = 1 - (1 - CONFIDENCE) / (comparisons * len(METRICS))
    arms = [[run["measurements"] for run in runs if run["arm"] == arm] for arm in ("stock", ghost)]
    rows = {}
    for key, (_, value) in METRICS.items():
        first, last = ([[value(history[moment]) for history in arm] for arm in arms] for moment in (0, -1))
        rows[key] = paired(last[0], last[1], confidence, fmean(first[1]) - fmean(first[0]))
    gaps = {METRICS[key][0]: row["verdict"] for key, row in rows.items() if row["verdict"] not in (NO_EFFECT, TOO_FEW)}
    verdict = "; ".join(f"{label} is {finding}" for label, finding in gaps.items())
    return {"verdict": verdict or rows["perplexity"]["verdict"], "comparison": rows}
