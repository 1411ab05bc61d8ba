"""The ghost under a sliding window, beside stock softmax and StreamingLLM. docs/results.md has the method."""

import copy
import time
from pathlib import Path
from statistics import median

import click
import psutil
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, Cache
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.models.llama.modeling_llama import repeat_kv, rotate_half

import ghostprefix
from ghostprefix.ghost import set_window
from ghostprefix.output.text import markdown_table

KEPT, PIECE, NEW_TOKENS, ROUNDS, POINTS = 4, 256, 24, 5, 40
FAR_POSITIONS, FAR_TOKENS = (0, 2**20, 2**22, 2**24), 2048


class StreamingLLM:
    """LLaMA's attention over a window and the first `KEPT` tokens, which always stand just before it.

    The method rotates every key again at each step. Rotating the query for the kept ones gives the same scores.
    """

    def __init__(self, model, window):
        self.frequencies, self.window, self.kept = model.model.rotary_emb.inv_freq, window, {}
        AttentionInterface.register("streaming", self)
        model.set_attn_implementation("streaming")

    def __call__(self, module, query, key, value, attention_mask, scaling, position_ids, **_):
        key, value = (repeat_kv(x, module.num_key_value_groups) for x in (key, value))
        kept_keys, kept_values = self.kept.setdefault(module, (key[:, :, :KEPT], value[:, :, :KEPT]))
        places = position_ids[0]
        angles = ((places.clamp(max=self.window - 1) - places)[:, None] * self.frequencies).repeat(1, 2)
        to_kept = (query * angles.cos() + rotate_half(query) * angles.sin()) @ kept_keys.mT * scaling
        to_kept = to_kept.masked_fill(torch.arange(KEPT) > places[:, None], -torch.inf)
        keys = torch.arange(1 - key.shape[2], 1) + places[-1]
        distances = places[:, None] - keys
        is_recent = (keys >= KEPT) & (distances >= 0) & (distances < self.window - KEPT)
        to_recent = (query @ key.mT * scaling).masked_fill(~is_recent, -torch.inf)
        weights = torch.cat([to_kept, to_recent], -1).softmax(-1)
        return (weights @ torch.cat([kept_values, value], 2)).transpose(1, 2), None


def read(model, ids, window, first_position=0):
    """Return each token's loss, and the cache after the last."""
    cache, losses = Cache(layers=[DynamicSlidingWindowLayer(window) for _ in model.model.layers]), []
    for places in torch.arange(len(ids) - 1).split(PIECE):
        logits = model(ids[places][None], position_ids=(places + first_position)[None], cache=cache).logits
        losses.append(F.cross_entropy(logits[0], ids[places + 1], reduction="none"))
    return torch.cat(losses), cache


def decode(model, ids, cache):
    """Return the seconds of each of `generate`'s steps, and the process's megabytes at the last."""
    times, megabytes = [], []

    def note(_, scores):
        times.append(time.perf_counter())
        megabytes.append(psutil.Process().memory_info().rss / 1e6)
        return scores

    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    inputs = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None], "cache": copy.deepcopy(cache)}
    model.generate(**inputs, do_sample=False, logits_processor=[note], **lengths)
    return torch.tensor(times, dtype=torch.float64).diff().tolist(), megabytes[-1]


def draw(losses, context, path):
    axes = (figure := Figure(figsize=(7, 2.8), layout="constrained")).subplots()
    for (name, each), style in zip(losses.items(), ("C3-", "C0--", "C2-"), strict=True):
        parts = each.tensor_split(POINTS)
        axes.plot([(i + 0.5) * len(each) / POINTS for i in range(POINTS)], [x.mean() for x in parts], style, label=name)
    axes.axvline(context, color="grey", linewidth=0.8, linestyle=":", label="end of the context")
    axes.set(xlabel="tokens into the text", ylabel="loss")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


@click.command(context_settings={"show_default": True})
@click.argument("name")
@click.argument("text", type=Path)
@click.option("--window", default=256)
@click.option("--tokens", default=20_000)
@click.option("--figure", type=Path, default="window.png")
@torch.no_grad()
def main(name, text, window, tokens, figure):
    """Print the perplexity of NAME, a LLaMA, on TEXT under a window, and its speed and memory along the way."""
    tokenizer, stock = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids = torch.tensor(tokenizer(text.read_text(encoding="utf-8")[: 20 * tokens], verbose=False)["input_ids"][:tokens])
    ghostprefix.refit(ghost := copy.deepcopy(stock), tokenizer, window=window)
    StreamingLLM(streaming := copy.deepcopy(stock), window)
    set_window(stock, window)
    ways = {"stock": (stock, window), "StreamingLLM": (streaming, window - KEPT), "the ghost": (ghost, window)}
    runs, sizes = {}, {}
    for way, (model, size) in ways.items():
        runs[way, "start"] = ids[: 2 * window], read(model, ids[: 2 * window], size)[1]
        sizes[way, "start"] = decode(model, *runs[way, "start"])[1] if model is ghost else None
        losses, cache = read(model, ids, size)
        ways[way], runs[way, "end"] = losses, (ids, cache)
        sizes[way, "end"] = decode(model, ids, cache)[1] if model is ghost else None
    draw(ways, stock.config.max_position_embeddings, figure)
    click.echo(
        markdown_table([["", "perplexity"], *([way, f"{x[window:].mean().exp():.2f}"] for way, x in ways.items())])
    )
    far = [read(ghost, ids[:FAR_TOKENS], window, first)[0][window:].mean().exp() for first in FAR_POSITIONS]
    click.echo(
        markdown_table([["from position", *(f"{x:,}" for x in FAR_POSITIONS)], ["", *(f"{x:.3f}" for x in far)]])
    )
    click.echo(
        f"The process held {sizes['the ghost', 'start']:.0f} MB at the start, and {sizes['the ghost', 'end']:.0f}."
    )
    steps = {(way, place): [] for way in ("stock", "the ghost") for place in ("start", "end")}
    for way, place in [*steps] * ROUNDS:
        steps[way, place] += decode(stock if way == "stock" else ghost, *runs[way, place])[0]
    rows = [[f"{way}, at the {place}", f"{1e3 * median(x):.1f}"] for (way, place), x in steps.items()]
    click.echo(markdown_table([["", "ms a token"], *rows]))


if __name__ == "__main__":
    main()
