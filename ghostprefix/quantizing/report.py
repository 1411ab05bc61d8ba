"""Measure the graphs in their engine, and say what was found."""

import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from ..data.corpus import Corpus
from ..options import Json
from ..output.text import number, printable, table
from ..running import perplexity_of
from ..saving.record import formula
from .engine import Engine

QUALITY_LIMIT = 0.05  # of perplexity
_PROMPT_TOKENS = 128
_ROUNDS, _STEPS = 7, 6
_ROWS = {
    "perplexity": "perplexity",
    "megabytes": "size, MB",
    "prefill_tokens_per_second": "prefill, tokens a second",
    "decoding_tokens_per_second": "decoding, tokens a second",
}


def speeds(graphs: dict[str, Engine], prompt: Tensor) -> dict[str, dict[str, float]]:
    """Time each graph's prefill and decoding.

    The graphs take turns, so that a change in the machine's load meets them all.
    """
    pasts = {name: graph.step(prompt)[1] for name, graph in graphs.items()}  # also the warm-up

    prefills: Json = defaultdict(list)
    steps: Json = defaultdict(list)
    for name, graph in [*graphs.items()] * _ROUNDS:
        steps[name] += timeit.repeat(partial(graph.step, prompt[:, -1:], None, pasts[name]), number=1, repeat=_STEPS)
        prefills[name].append(timeit.timeit(partial(graph.step, prompt), number=1))
    return {
        name: {
            "prefill_tokens_per_second": prompt.shape[1] / median(prefills[name]),
            "decoding_tokens_per_second": 1 / median(steps[name]),
        }
        for name in graphs
    }


def measured(graphs: dict[str, Engine], paths: dict[str, Path], held_out: Corpus) -> dict[str, dict[str, float]]:
    prompt = torch.cat([batch["input_ids"] for batch in held_out.part(None, _PROMPT_TOKENS).batches(1)], 1)
    found = speeds(graphs, prompt[:, : min(_PROMPT_TOKENS, held_out.seq_len - 1)])
    for name, path in paths.items():
        size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
        perplexity = perplexity_of(graphs[name].logits, held_out.batches(1))
        found[name] = {"perplexity": perplexity, "megabytes": size / 1e6, **found[name]}
    return found


def rise_of(result: Json) -> float:
    return result["int8"]["perplexity"] / result["source_perplexity"] - 1


def refusal(rises: dict[str, float], remedies: list[str]) -> str:
    tried = ", and by ".join(f"{rise:,.1%} with --activations {name}" for name, rise in rises.items())
    advice = f" Try {', or '.join(remedies)}." if remedies else ""
    return f"nothing was written, because perplexity rises by {tried}.{advice} To have it anyway, name a setting."


def warnings_for(result: Json, remedies: list[str]) -> list[str]:
    warnings = []
    if not rise_of(result) <= QUALITY_LIMIT:
        advice = f" Try {', or '.join(remedies)}." if remedies else ""
        warnings.append(f"Quality fell: perplexity rose by {rise_of(result):,.1%}.{advice}")
    if result["integer_share"] < 1:
        warnings.append(
            f"On this CPU, ONNX Runtime computes {1 - result['integer_share']:.0%} of the products in float."
        )
    return warnings


def _softmax(result: Json) -> str:
    if token := result["sink_token"]:
        text = printable(repr(token["text"]))
        return f"The sink was shifted to the ghost: in float, this is the stock model behind the token {text}."
    if result["refit"]:
        return "The model was refitted, so its sink is the ghost inside the graph: softmax_1."
    if result["n"]:
        return f"The model's own ghost is inside the graph: {formula(result['n'], result['learn_n'])}."
    return "There is no ghost: attention is stock softmax."


def summary(result: Json) -> str:
    rows = [["in ONNX Runtime", "float32", "int8", "ratio"]]
    for key, label in _ROWS.items():
        wide, narrow = result["float"][key], result["int8"][key]
        rows.append([label, number(wide), number(narrow), f"{narrow / wide:.3f}"])
    against = (
        f"Against its source's perplexity of {number(result['source_perplexity'])}, int8 is at {rise_of(result):+,.1%}"
    )
    tokens = f"{result['held_out_tokens']:,} tokens that it was not calibrated on"
    return f"{_softmax(result)}\nIt has --activations {result['activations']}.\n{table(rows)}\n{against}, on {tokens}."
