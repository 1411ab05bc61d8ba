"""The experiment's tables and report."""

from statistics import fmean
from typing import Any

from ...options import Json
from ...output.text import markdown_table, number, printable, table
from ...saving.record import formula
from .analysis import CONFIDENCE, INHERITED_SHARE, LABELS, NO_EFFECT, TOO_FEW

_SETTINGS = {
    "task": "task",
    "model": "model",
    "parameters": "parameters",
    "seeds": "seeds",
    "steps": "steps",
    "batch_size": "batch size",
    "seq_len": "sequence length",
    "lr": "learning rate",
    "weight_decay": "weight decay",
    "tokens": "tokens of data",
    "held_out_tokens": "held-out tokens",
    "overrides": "other settings",
}


def arm_name(n: Any, learns: bool) -> str:
    shown = ",".join(map(str, n)) if isinstance(n, list) else n
    if learns:
        return "learned n" if n == 1 else f"learned n from {shown}"
    return f"n = {shown}" if n else "stock"


def arms_of(settings: Json) -> Json:
    """Return each arm's n and whether that is learned, by the name that the arm has in folders and in JSON."""
    more = {f"ghost{index}": arm for index, arm in enumerate(settings.get("also", ()), 2)}
    return {"stock": (0, False), "ghost": (settings["n"], settings.get("learn_n")), **more}


def arm_names(settings: Json) -> dict[str, str]:
    return {arm: arm_name(*setting) for arm, setting in arms_of(settings).items()}


def rows(results: Json) -> list[list[str]]:
    names, lines = arm_names(results["settings"]), []
    arms: list[Any] = [results | {"arm": "ghost"}, *results["also"]]
    for arm in arms:
        lines += [[""] * 6, ["", "stock", names[arm["arm"]], "difference", "interval", "verdict"]]
        for key, row in arm["comparison"].items():
            interval = "n/a" if row["verdict"] == TOO_FEW else " to ".join(map(number, row["interval"] or [None]))
            digits = "{:.3f}".format if key == "loss" else number
            means = (digits(row[column]) for column in ("stock", "ghost", "difference"))
            lines.append([LABELS[key], *means, interval, _verdict(row)])
    return lines[1:]


def _verdict(row: Json) -> str:
    if row["verdict"] != NO_EFFECT or not row.get("detectable"):
        return row["verdict"]
    return f"{NO_EFFECT}: {number(row['detectable'])} would have shown, or half that with {row['seeds_to_halve']} seeds"


def learned_rows(results: Json) -> list[list[str]]:
    """Return the table of learned n, which is empty if no arm learned one."""
    names, lines = arm_names(results["settings"]), []
    for arm, by_seed in results["learned_n"].items():
        for seed, layers in enumerate(by_seed, results["settings"]["seed"]):
            lines += [[names[arm], str(seed), str(i), " ".join(map(number, heads))] for i, heads in enumerate(layers)]
    return [["arm", "seed", "layer", "n, by head"], *lines] if lines else []


def story(results: Json) -> str:
    """Return the Bigram-Backcopy result in words, or "" for an experiment on text."""
    if "perfect_loss" not in results:
        return ""
    first, loss = (results["comparison"][key] for key in ("first_token_attention", "loss"))
    return (
        f"With stock softmax, {first['stock']:.0%} of attention goes to the first token, which carries no "
        "information.\n"
        f"With the ghost, {first['ghost']:.0%} does, and {fmean(results['ghost_attention']):.0%} goes to the ghost.\n"
        f"Their losses are {loss['stock']:.3f} and {loss['ghost']:.3f}, where a perfect model has "
        f"{results['perfect_loss']:.3f}.\nThis is a toy task. It says nothing of kurtosis, or of large models."
    )


def text(results: Json) -> str:
    """Return what the command prints."""
    learned = learned_rows(results)
    parts = [table(rows(results), "lrrrrl"), table(learned, "lrrl") if learned else "", story(results)]
    return "\n\n".join(filter(None, [*parts, f"Verdict: {results['verdict']}."]))


def markdown(results: Json) -> str:
    settings, learned = results["settings"], learned_rows(results)
    shown = [
        [label, _setting(settings[key])] for key, label in _SETTINGS.items() if settings.get(key) not in (None, {})
    ]
    method = f"""\
Each seed trains every arm from the same weights, in the same data order. Figures are means over the seeds, on
held-out data after the last step. A difference is ghost minus stock. The intervals are Student's t on the paired
differences, widened to hold together at {CONFIDENCE:.0%}. They cover the choice of seed, and say nothing of other
data, longer training or larger models. A difference of which {INHERITED_SHARE:.0%} or more was there at step 0 is
marked "already before training"."""
    parts = [
        f"# Stock softmax against {formula(settings['n'], settings['learn_n'])}",
        f"**Verdict: {results['verdict']}.**",
        story(results),
        markdown_table(rows(results), align="lrrrrl"),
        method,
        "![The arms through training](figure.png)",
        f"## The n that was learned\n\n{markdown_table(learned, align='lrrl')}" if learned else "",
        f"## Settings\n\n{markdown_table([['', ''], *shown], align='ll')}",
        "`results.json` has the rest.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _setting(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}"
    text = printable(str(value), keep="").replace("`", "'").replace("|", r"\|")
    return f"`{text}`"
