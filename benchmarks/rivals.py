"""`handover` against the ways to int8 that need no training, all in ONNX Runtime. docs/quantize.md has the method."""

import copy
import json
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import ghostprefix  # noqa: F401  (so that a handed-over model loads)
from ghostprefix import defaults
from ghostprefix.data.corpus import Corpus
from ghostprefix.ghost import cache_name_of
from ghostprefix.models import structure
from ghostprefix.models.engine import Engine, feed_for
from ghostprefix.models.evaluation import perplexity_of
from ghostprefix.recipes.quantize import graph, rotation, smoothing

# name -> whether it is handed over, rotated, and given a float prefix. All are smoothed.
WAYS = {
    "handover": (True, True, False),
    "prefix": (False, True, True),
    "rotated": (False, True, False),
    "smoothed": (False, False, False),
}


def without_other_sinks(batch, tokenizer, prefix):
    """In a stock model, an end of text gets massive activations, and so does a repeat of the first token. Either would
    spoil the ranges that a prefix wins.
    """
    ids = batch["input_ids"][0]
    is_repeat = (ids == prefix.item()).cumprod(0) == 1
    return {"input_ids": ids[None, ~is_repeat & ((ids == tokenizer.eos_token_id).cumsum(0) == 0)]}


@contextmanager
def behind(prefix, model):
    """Every forward starts from the prefix's keys and values."""
    with ExitStack() as hooks:
        if prefix is not None:
            name, cache = cache_name_of(model), DynamicCache(config=model.config)
            model(prefix, use_cache=True, **{name: cache})
            hook = lambda _, args, kwargs: (args, kwargs | {name: copy.deepcopy(cache)})  # noqa: E731
            hooks.enter_context(model.base_model.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def conditioned(name, batches, *, rotates, prefix):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    structure.untie(model)
    parts = structure.Structure.of(model)
    if rotates:
        with behind(prefix, model):
            rotation.rotate(model, parts, batches[:2])
    with behind(prefix, model):
        smoothing.smooth(model, parts, batches)
    return model


def scores(run, texts):
    return {name: perplexity_of(lambda batch: run(batch["input_ids"]), text.batches(1)) for name, text in texts.items()}


def measure(model, batches, texts_by_scheme, prefix, folder):
    graph.export_float(model, wide := folder / "float.onnx")
    engine = Engine(wide)
    past = None if prefix is None else engine.step(prefix)[1]
    for scheme, texts in texts_by_scheme.items():
        feeds = (feed_for(batch["input_ids"], engine.shapes, past=past) for batch in batches)
        graph.quantize_graph(model, wide, folder / "int8.onnx", feeds, everything=scheme == "all", symmetric=False)
        narrow = Engine(folder / "int8.onnx")
        yield scheme, scores(lambda ids, narrow=narrow: narrow.step(ids, past=past)[0], texts)


@click.command(context_settings={"show_default": True})
@click.argument("stock")
@click.argument("handed_over", type=Path)
@click.option("--text", "files", type=(Path, int), multiple=True, required=True, help="A file, and a sequence length.")
@click.option("--tokens", default=16_384, help="Of each text.")
@click.option("--way", "ways", type=click.Choice(["float", "handover-float", *WAYS]), multiple=True)
@torch.no_grad()
def main(stock, handed_over, files, tokens, ways):
    """Prints a line of JSON with the perplexities of each way. All calibrate on HANDED_OVER's samples of STOCK.

    The two that come near float with every activation in 8 bits are scored on all texts, and the rest on the first.
    """
    tokenizer = AutoTokenizer.from_pretrained(stock)
    texts = {
        f"{file.name}, {length}": Corpus.read(file, tokenizer, length, max_tokens=tokens) for file, length in files
    }
    samples = Corpus.read(
        handed_over / "samples.json", tokenizer, defaults.OUTLIERS_SEQ_LEN, max_tokens=defaults.QUANTIZE_TOKENS
    )
    newline = torch.tensor([tokenizer("\n")["input_ids"]])
    for way in ways or ("float", "handover-float", *WAYS):
        if way not in WAYS:
            model = AutoModelForCausalLM.from_pretrained(stock if way == "float" else handed_over, dtype=torch.float32)
            click.echo(json.dumps({"way": way, **scores(lambda ids, model=model: model(ids).logits, texts)}))
            continue
        is_ours, rotates, has_prefix = WAYS[way]
        prefix = newline if has_prefix else None
        batches = [batch if is_ours else without_other_sinks(batch, tokenizer, newline) for batch in samples.batches(1)]
        model = conditioned(handed_over if is_ours else stock, batches, rotates=rotates, prefix=prefix)
        first = dict([next(iter(texts.items()))])
        by_scheme = {"all": texts if is_ours or has_prefix else first, "linear": first}
        with tempfile.TemporaryDirectory() as folder:
            for scheme, found in measure(model, batches, by_scheme, prefix, Path(folder)):
                click.echo(json.dumps({"way": way, "activations": scheme, **found}))


if __name__ == "__main__":
    main()
