"""Paired differences between the ghost and stock softmax, with confidence intervals."""

import math
from collections.abc import Callable
from operator import itemgetter
from statistics import fmean, stdev
from typing import Any

import torch

CONFIDENCE = 0.95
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


def t_quantile(confidence: float, freedom: int) -> float:
    """The t for which Student's |T| < t has this probability."""
    # With t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    angles = torch.linspace(0, math.pi / 2, 1_000_001, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(angles.cos() ** (freedom - 1), angles)
    return math.sqrt(freedom) * angles[1 + torch.searchsorted(mass, confidence * mass[-1])].tan().item()


def paired(stock: list[float], ghost: list[float], confidence: float) -> dict[str, Any]:
    differences = [b - a for a, b in zip(stock, ghost, strict=True)]
    mean = fmean(differences)
    summary = {"stock": fmean(stock), "ghost": fmean(ghost), "difference": mean}
    if len(differences) < 2:
        return {**summary, "interval": None, "verdict": TOO_FEW}
    margin = t_quantile(confidence, len(differences) - 1) * stdev(differences) / math.sqrt(len(differences))
    verdict = NO_EFFECT if abs(mean) <= margin else "lower with the ghost" if mean < 0 else "higher with the ghost"
    return {**summary, "interval": [mean - margin, mean + margin], "verdict": verdict}


def compare(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """The intervals hold together (Bonferroni): at 95% each, one in seven would too often be a fluke."""
    confidence = 1 - (1 - CONFIDENCE) / len(METRICS)
    finals = [[run["measurements"][-1] for run in runs if run["arm"] == arm] for arm in ("stock", "ghost")]
    rows = {
        key: paired([value(m) for m in finals[0]], [value(m) for m in finals[1]], confidence)
        for key, (_, value) in METRICS.items()
    }
    effects = [f"{METRICS[key][0]} is {row['verdict']}" for key, row in rows.items() if "ghost" in row["verdict"]]
    return {"verdict": "; ".join(effects) or rows["perplexity"]["verdict"], "comparison": rows}
