"""Measure a graph in its engine, and say what was found."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ...data.corpus import Corpus
from ...models.engine import PAST, PRESENT, Engine
from ...models.evaluation import perplexity_of
from ...output import cards
from ...output.tables import table
from ...output.text import number
from ...saved.record import formula

QUALITY_LIMIT = 0.05  # of perplexity
_PROMPT_TOKENS = 128
_ROUNDS, _STEPS_A_ROUND = 5, 8
_ROWS = {
    "perplexity": "perplexity",
    "megabytes": "size, MB",
    "prefill_tokens_per_second": "prefill, tokens a second",
    "decoding_tokens_per_second": "decoding, tokens a second",
}


def measured(engine: Engine, path: Path, held_out: Corpus) -> dict[str, float]:
    prompt = torch.cat([batch["input_ids"] for batch in held_out.part(None, _PROMPT_TOKENS).batches(1)], 1)
    prompt = prompt[:, : min(_PROMPT_TOKENS, held_out.seq_len - 1)]
    past = engine.step(prompt)[1]  # also the warm-up

    def seconds(*inputs: Any) -> float:
        start = time.perf_counter()
        engine.step(*inputs)
        return time.perf_counter() - start

    return {
        "perplexity": perplexity_of(lambda batch: engine.step(batch["input_ids"])[0], held_out.batches(1)),
        "megabytes": sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6,
        "prefill_tokens_per_second": prompt.shape[1] / median(seconds(prompt) for _ in range(_ROUNDS)),
        "decoding_tokens_per_second": 1
        / median(seconds(prompt[:, -1:], None, past) for _ in range(_ROUNDS * _STEPS_A_ROUND)),
    }


def warnings_for(result: dict[str, Any]) -> list[str]:
    if (rise := result["int8"]["perplexity"] / result["float"]["perplexity"] - 1) <= QUALITY_LIMIT:
        return []
    remedies = ["`ghostprefix handover` first"] if not result["n"] else []
    remedies += ["--activations linear"] * (result["activations"] == "all") + ["--data like your own text"]
    return [f"Quality fell: perplexity rose by {rise:.1%}. Try {', or '.join(remedies)}."]


def summary(result: dict[str, Any]) -> str:
    rows = [["in ONNX Runtime", "float32", "int8", "ratio"]]
    for key, label in _ROWS.items():
        wide, narrow = result["float"][key], result["int8"][key]
        rows.append([label, number(wide), number(narrow), f"{narrow / wide:.3f}"])
    return f"{table(rows)}\nScored on {result['held_out_tokens']:,} tokens that it was not calibrated on."


def write_card(folder: Path, result: dict[str, Any]) -> None:
    with_ghost = f"{formula(result['n'], result['learn_n'])}, from a ghost inside the graph"
    softmax = with_ghost if result["n"] else "stock softmax"
    what = {"linear": "inputs of the linear maps", "all": "linear maps' inputs and outputs, and the residual sums"}
    kind = "signed and symmetric" if result["symmetric"] else "unsigned, with zero points"
    signed = "On an x86 without VNNI, set the session option `session.x64quantprecision` to 1, or sums saturate.\n"
    usage = f"""\
Its attention is {softmax}. It needs no ghostprefix, and the source's licence applies.

The weights are 8 bits, and so are the {what[result["activations"]]}. Ranges are
static, and bytes are {kind}. Norms, attention's scores, the cache and the logits are float32.
{signed * result["symmetric"]}
`model.onnx` takes `input_ids`, `attention_mask` (over the past too), `position_ids`, and `{PAST}.N.key` and
`.value`, of length 0 at first. It returns `logits`, and `{PRESENT}.N.key` and `.value`.
`ghostprefix generate` runs this folder."""
    results = cards.verbatim("\n".join([summary(result), *result["warnings"]]))
    sections = {"Source": cards.verbatim(result["model"]), "Use": usage, "Results": results}
    cards.write_card(folder, "An int8 model for ONNX Runtime", sections, library_name="onnx")
