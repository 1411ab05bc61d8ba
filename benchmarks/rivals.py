"""`quantize` beside its control and a float prefix, all in ONNX Runtime. docs/quantize.md has the method."""

import inspect
import time
from functools import partial
from pathlib import Path

import click
import torch
from transformers import AutoModelForCausalLM

import ghostprefix
from ghostprefix.data.corpus import Corpus
from ghostprefix.models.engine import MODEL_FILE, Engine, is_exact_with_signed_weights
from ghostprefix.models.evaluation import perplexity_of
from ghostprefix.models.loading import LoadOptions
from ghostprefix.output.tables import markdown_table
from ghostprefix.recipes.quantize import api, calibration, decoder, fused, report, simulation, sink, texts

DEFAULTS = {name: x.default for name, x in inspect.signature(ghostprefix.quantize).parameters.items()}
WAYS = ("ghost", "prefix", "control")


class BehindAPrefix(simulation.Simulation):
    def __init__(self, prefix, *args):
        super().__init__(*args)
        self.prefix, self.first_position = prefix, 1

    def mixed(self, block, query, key, value):
        pairs = zip(self.prefix[block.index], (key, value), strict=True)
        key, value = (torch.cat([first.expand(len(rest), -1, -1, -1), rest], 2) for first, rest in pairs)
        return super().mixed(block, torch.nn.functional.pad(query, (0, 0, 1, 0)), key, value)[:, :, 1:]


def quantized(name, folder, **options):
    """What the command does. Its float graph stays in `folder/scratch`."""
    (folder / "scratch").mkdir(parents=True)
    start, loading = time.perf_counter(), LoadOptions(device="cpu", dtype="float32")
    given = texts.Texts(source := loading.open(name), texts.TextOptions.among(DEFAULTS))
    run = api.Run(source, loading, api.Scheme.among(DEFAULTS | options), given, folder / "scratch")
    click.echo(f"{report.summary(run.write(folder))}\nThat took {time.perf_counter() - start:.0f} s.")
    return run


def with_a_float_prefix(run, path):
    """The same sink token, weights, samples and steps. The sink's keys and values stay in a cache of their own."""
    weights, ranges = decoder.read(run.model, 0), calibration.Ranges(everything=True, symmetric=False)
    prefix = sink.keys_and_values(weights, run.sink_token)[0]
    calibration.calibrate(weights, run.rows, ranges, clips_sinks=True, make=partial(BehindAPrefix, prefix))
    fused.write(weights, path, ranges, signed_weights=is_exact_with_signed_weights())
    graph = Engine(path)
    return graph, dict(zip(graph.presents, (x.contiguous().numpy() for pair in prefix for x in pair), strict=True))


def batches_of(files, tokenizer, tokens, sink_token):
    found = {file.name: [*Corpus.read(file, tokenizer, 1024, max_tokens=tokens).batches(1)] for file in files}
    for label, place, token in (
        ("starting with the sink", 0, sink_token),
        ("an end of text", 256, tokenizer.eos_token_id),
    ):
        rows = [batch["input_ids"].clone() for batch in found[files[0].name][:2]]
        for ids in rows:
            ids[:, min(place, ids.shape[1] - 1)] = token
        found[label] = [{"input_ids": ids, "labels": ids} for ids in rows]
    return found


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.argument("files", nargs=-1, required=True, type=Path)
@click.option("-o", "--output-dir", type=Path, required=True, help="A new folder for the graphs.")
@click.option("--tokens", default=8192, help="Of each file, in sequences of 1,024.")
@click.option("--way", "ways", type=click.Choice(WAYS[1:]), multiple=True, help="A rival to run. May be repeated.")
@torch.no_grad()
def main(model, files, output_dir, tokens, ways):
    """Print each way's perplexity on FILES over that of MODEL in float32, and its speed over the float graph's."""
    run = quantized(model, output_dir / "ghost")
    batches = batches_of(files, run.texts.tokenizer, tokens, run.sink_token)

    def scores(logits):
        return [perplexity_of(lambda batch: logits(batch["input_ids"]), each) for each in batches.values()]

    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    base = scores(lambda ids: stock(ids).logits)
    rows = [["", *batches], ["stock, float32", *(f"{score:.2f}" for score in base)]]
    graphs = {"float": Engine(output_dir / "ghost/scratch" / MODEL_FILE)}
    for way in ("ghost", *ways):
        if way == "control":
            quantized(model, output_dir / way, ghost=False)
        if way == "prefix":
            graphs[way], past = with_a_float_prefix(run, output_dir / "prefix.onnx")
        else:
            graphs[way], past = Engine(output_dir / way / MODEL_FILE), None
        found = scores(lambda ids, way=way, past=past: graphs[way].step(ids, past=past)[0])
        rows.append([way, *(f"{score / first - 1:+,.1%}" for score, first in zip(found, base, strict=True))])
        click.echo(markdown_table(rows))
    for length in (128, 1024):
        speeds = report.speeds(graphs, torch.arange(1000, 1000 + length)[None])
        cells = [[way, *(f"{x:.0f}" for x in each.values())] for way, each in speeds.items()]
        click.echo(markdown_table([[f"tokens a second, at {length:,}", "prefill", "decoding"], *cells]))


if __name__ == "__main__":
    main()
