"""What a run reports: its table, its model card and its loss by step."""

import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..ghost import is_encoder
from ..options import Json
from ..output import cards, figures
from ..output.files import write_json
from ..output.text import number, table
from ..saving.record import formula

_SETTINGS = """n learn_n refit lora load_in_4bit assistant_only penalty lr batch_size seq_len seed dtype processes
overrides""".split()


_HISTORY_FORMAT = 1
SINK_STAYED = "The sink did not move"
CURVE_FILE = "loss.png"
MONITORED = ("block_inf_norm", "block_kurtosis", "first_token_norm_ratio", "learned_n")
_LOGGED = ("step", "loss", "eval_loss", "learning_rate", "grad_norm", *MONITORED)


def write_run_card(job: Any, results: str, folder: Path) -> None:
    source = job.source
    settings = [f"{key}: {json.dumps(x, ensure_ascii=False)}" for key, x in job.identity.items() if key in _SETTINGS]
    sections = {
        "Base model": source.name + (f" at {job.options.revision}" if job.options.revision else ""),
        "Data": job.description,
        "Settings": "\n".join(settings),
        "Results": results,
    }
    title = formula(job.identity["n"], job.identity["learn_n"]) if job.identity["n"] else "stock softmax"
    sections = {heading: cards.verbatim(text) for heading, text in sections.items()}
    if (folder / CURVE_FILE).exists():
        sections["Results"] += f"\n\n![The loss by step]({CURVE_FILE})"
    cards.write_card(
        folder,
        f"A model with {title}, from `ghostprefix {job.command}`",
        sections,
        library_name="peft" if (folder / "adapter_config.json").exists() else "transformers",
        base_model=None if Path(source.name).exists() else source.name,  # the hub takes no path
        pipeline_tag=None if is_encoder(source.config) else "text-generation",
    )
    cards.set_note(folder, needs_ghost=bool(job.identity["n"]) and not source.is_export)


def write_history(log: list[Json], folder: Path) -> None:
    """Write the loss by step and its curve, from the Trainer's log."""
    steps = [{key: e[key] for key in _LOGGED if key in e} for e in log if "loss" in e or "eval_loss" in e]
    write_json(folder / "history.json", {"format": _HISTORY_FORMAT, "history": steps})
    if not find_spec("matplotlib"):
        return
    figure = figures.new_figure(6.5, 3.5)
    axes = figure.subplots()
    for key, label in (("loss", "training"), ("eval_loss", "held out")):
        if points := [(entry["step"], entry[key]) for entry in steps if key in entry]:
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
            axes.legend(frameon=False)
    figures.tidy(axes, "Loss", "step")
    figures.save(figure, folder / CURVE_FILE)


def scores_table(result: Json) -> str:
    """Return `finetune`'s closing table."""
    kind, refitted = "wrapped" if result["n"] else "no ghost", result["refitted"]
    columns = [result[key] for key in ("perplexity", "other_domain_perplexity", "largest_activation")]
    rows = {}
    if not math.isnan(columns[0]["stock"] or math.nan):
        rows["ghost off, before" if result["source_has_ghost"] else "stock"] = [each["stock"] for each in columns]
    rows[f"{kind}, before"] = [columns[0]["before"]]
    if refitted:
        rows[f"{kind}, refitted"] = [refitted["perplexity"], None, refitted["largest_activation"]]
    rows[f"{kind}, after {result['steps']} steps"] = [each["after"] for each in columns]
    head = [
        ["", f"perplexity on {result['scored_tokens']:,}", "on Python's", "largest"],
        ["", "held-out tokens", "reference text", "activation"],
    ]
    return table([*head, *([label, *("" if x is None else number(x) for x in row)] for label, row in rows.items())])


def preview(result: Json) -> str:
    """Return what a dry run prints."""
    lines = [result["description"]]
    for span in result["first_example"]:
        lines += [f"--- first example, {'learned' if span['learned'] else 'read but not learned'} ---", span["text"]]
    return "\n".join(lines)
