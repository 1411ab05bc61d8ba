"""Paired differences between the ghost and stock softmax, with confidence intervals."""

import itertools
import math
from collections.abc import Callable
from operator import itemgetter
from statistics import fmean, stdev

from ...options import Json

CONFIDENCE = 0.95
INHERITED_SHARE = 0.5  # of a difference; if this much was there before training, training did not cause it
NO_EFFECT = "no detectable effect"
TOO_FEW = "too few seeds to tell"
LEAST_SEEDS = 3  # with two, an interval is dozens of deviations wide
_SHARES = ("first_token_attention",)
# key -> label, and how to get it from a measurement
Metrics = dict[str, tuple[str, Callable[[Json], float]]]
METRICS: Metrics = {
    "perplexity": ("perplexity", itemgetter("perplexity")),
    "max_inf_norm": ("max infinity norm", itemgetter("max_inf_norm")),
    "mean_kurtosis": ("mean kurtosis (Pearson)", itemgetter("mean_kurtosis")),
    "weight_excess_kurtosis": ("weight kurtosis (excess)", itemgetter("weight_excess_kurtosis")),
    "first_token_attention": ("attention on the first token", itemgetter("first_token_attention")),
    "w8a8_cost": ("perplexity added by W8A8, %", lambda m: 100 * (m["perplexity_w8a8"] / m["perplexity"] - 1)),
    "w4_cost": ("perplexity added by 4-bit weights, %", lambda m: 100 * (m["perplexity_w4"] / m["perplexity"] - 1)),
}
BACKCOPY_METRICS: Metrics = {
    "first_token_attention": METRICS["first_token_attention"],
    "first_token_norm_ratio": ("the first token's norm over the rest", itemgetter("first_token_norm_ratio")),
    "block_inf_norm": ("the largest activation", itemgetter("block_inf_norm")),
    "loss": ("the task's loss", itemgetter("loss")),
}
LABELS = {key: label for key, (label, _) in (METRICS | BACKCOPY_METRICS).items()}


def _margin(seeds: int, confidence: float) -> float:
    """Return half an interval's width, in deviations of the differences."""
    from scipy import stats

    return float(stats.t.ppf((1 + confidence) / 2, seeds - 1)) / math.sqrt(seeds)


def paired(
    stock: list[float], ghost: list[float], confidence: float, before_training: float = 0.0, *, is_share: bool = False
) -> Json:
    """Return the mean difference between the arms, its interval and a verdict.

    `before_training` is the mean difference at step 0, which is no effect of training. A share lies between 0 and 1.
    """
    differences = [b - a for a, b in zip(stock, ghost, strict=True)]
    mean = fmean(differences)
    summary = {"stock": fmean(stock), "ghost": fmean(ghost), "difference": mean, "before_training": before_training}
    if len(differences) < 2:
        return {**summary, "interval": None, "verdict": TOO_FEW}
    width = _margin(len(differences), confidence)
    margin = width * stdev(differences)
    more = next(seeds for seeds in itertools.count(len(differences)) if _margin(seeds, confidence) <= width / 2)
    summary |= {"detectable": margin, "seeds_to_halve": more}
    could_show_nothing = is_share and margin >= max(summary["stock"], 1 - summary["stock"])
    if len(differences) < LEAST_SEEDS or could_show_nothing:
        verdict = TOO_FEW
    elif abs(mean) <= margin:
        verdict = NO_EFFECT
    else:
        cause = "already before training" if before_training / mean >= INHERITED_SHARE else "with the ghost"
        verdict = f"{'lower' if mean < 0 else 'higher'} {cause}"
    limit = 1 if is_share else math.inf
    return {**summary, "interval": [max(mean - margin, -limit), min(mean + margin, limit)], "verdict": verdict}


def compare(runs: list[Json], ghost: str = "ghost", comparisons: int = 1, metrics: Metrics = METRICS) -> Json:
    """Compare one arm with stock on each metric, and give an overall verdict.

    The intervals hold together (Bonferroni): at 95% each, one in seven would too often be a fluke.
    """
    confidence = 1 - (1 - CONFIDENCE) / (comparisons * len(metrics))
    arms = [[run["measurements"] for run in runs if run["arm"] == arm] for arm in ("stock", ghost)]
    rows = {}
    for key, (_, value) in metrics.items():
        first, last = ([[value(history[moment]) for history in arm] for arm in arms] for moment in (0, -1))
        rows[key] = paired(last[0], last[1], confidence, fmean(first[1]) - fmean(first[0]), is_share=key in _SHARES)
    gaps = {LABELS[key]: row["verdict"] for key, row in rows.items() if row["verdict"] not in (NO_EFFECT, TOO_FEW)}
    verdict = "; ".join(f"{label} is {finding}" for label, finding in gaps.items())
    is_undecided = any(row["verdict"] == TOO_FEW for row in rows.values())
    return {"verdict": verdict or (TOO_FEW if is_undecided else NO_EFFECT), "comparison": rows}
