"""`quantize` beside its control and its rivals, for quality and speed. docs/results.md has the method."""

import json
import shutil
from functools import partial
from pathlib import Path

import click
import engines
import torch
from transformers import AutoModelForCausalLM

from ghostprefix.data.corpus import IGNORED, Corpus
from ghostprefix.loading.loader import Loader
from ghostprefix.options import Loading, Quantize
from ghostprefix.output.text import markdown_table
from ghostprefix.quantizing import calibration, decoder, fused, simulation, sink
from ghostprefix.quantizing import quantize as api
from ghostprefix.quantizing.engine import CHUNK, Engine
from ghostprefix.running import perplexity_of

LOADING = Loader.of(Loading(device="cpu", dtype="float32"))
VARIANTS = {"--activations linear": {"activations": "linear"}, "--no-ghost": {"ghost": False}}
PREFIX, BUILDER, LLAMA_CPP = "a float prefix", "onnxruntime-genai's builder", "llama.cpp Q8_0"
LENGTH = 1024


class BehindAPrefix(simulation.Simulation):
    def __init__(self, prefix, *args):
        super().__init__(*args)
        self.prefix, self.first_position = prefix, 1

    def mixed(self, block, query, key, value):
        pairs = zip(self.prefix[block.index], (key, value), strict=True)
        key, value = (torch.cat([first.expand(len(rest), -1, -1, -1), rest], 2) for first, rest in pairs)
        return super().mixed(block, torch.nn.functional.pad(query, (0, 0, 1, 0)), key, value)[:, :, 1:]


def quantize(source, folder, *, with_a_prefix=False, **options):
    """Do what the command does, unless that has been done. The float graph gets a folder of its own, inside."""
    if (folder / "float/genai_config.json").exists():
        return folder
    (scratch := folder / "float").mkdir(parents=True, exist_ok=True)
    run = api.Quantizer(source, LOADING, Quantize(source.name, scratch, **options), scratch)
    run.write(folder)
    if with_a_prefix:  # the same sink token, weights, samples and steps, with the sink in a cache of its own
        weights, ranges = decoder.read(run.model, 0), calibration.Ranges(everything=True, symmetric=False)
        torch.save(prefix := sink.keys_and_values(weights, run.sink_token)[0], folder / "prefix.pt")
        calibration.calibrate(weights, run.rows, ranges, clips_sinks=True, make=partial(BehindAPrefix, prefix))
        fused.write(weights, folder / "prefix.onnx", ranges)
    shutil.copy(folder / "genai_config.json", scratch)
    return folder


def score(logits, batches):
    each = iter(logits)
    return perplexity_of(lambda _: next(each), batches)


class Contest:
    """One model in every form. What is built or scored is kept in `folder`, and not done again."""

    def __init__(self, name, folder, converter, *, with_variants):
        self.source, self.folder = LOADING.open(name), folder
        weights = self.source.weight_files()[0].parent
        ours = quantize(self.source, folder / "quantize", with_a_prefix=with_variants)
        self.graphs = {"float32 graph": ours / "float", "quantize": ours}
        for way, options in VARIANTS.items() if with_variants else ():
            self.graphs[way] = quantize(self.source, folder / way.split()[-1].strip("-"), **options)
        self.graphs[BUILDER] = engines.build_for_genai(weights, folder / "builder", "block_size=64")
        self.last_logits_only = engines.build_for_genai(
            weights, folder / "pruned", "block_size=64", "prune_lm_head=true"
        )
        self.gguf = engines.build_for_llama_cpp(weights, folder / "q8_0.gguf", converter)
        self.ways = [*self.graphs, LLAMA_CPP, *[PREFIX] * with_variants]

    def quality(self, file, tokens, programs):
        """Return the stock model's perplexity on a text, and each way's over that."""
        kept = self.folder / f"{file.name}-{tokens}.json"
        if kept.exists():
            return json.loads(kept.read_text())
        batches = [*Corpus(file, self.source.tokenizer(), LENGTH, max_tokens=tokens).batches(1)]
        stock = AutoModelForCausalLM.from_pretrained(self.source.name, dtype=torch.float32)
        logits = [stock(batch["input_ids"]).logits for batch in batches]
        found = {"stock": score(logits, batches)}
        for way in (way for way in self.ways if way not in (LLAMA_CPP, "float32 graph")):
            found[way] = score(map(self.runner(way), (x["input_ids"] for x in batches)), batches) / found["stock"]
        for batch in batches:
            batch["labels"][:, : LENGTH // 2 + 1] = IGNORED
        found[LLAMA_CPP] = engines.perplexity_in_llama_cpp(self.gguf, programs, file, LENGTH, len(batches))
        found[LLAMA_CPP] /= score(logits, batches)
        kept.write_text(json.dumps(found))
        return found

    def runner(self, way):
        if way != PREFIX:
            return partial(engines.logits_in_genai, engines.in_genai(self.graphs[way]))
        graph = Engine(self.folder / "quantize/prefix.onnx", may_saturate=False)
        states = (x.contiguous().numpy() for pair in torch.load(self.folder / "quantize/prefix.pt") for x in pair)
        past = dict(zip(graph.presents, states, strict=True))
        return lambda ids: graph.step(ids, past=past)[0]

    def speeds(self, programs):
        timed = {way: folder for way, folder in self.graphs.items() if way != "--no-ghost"}
        found = engines.speeds_in_genai(timed | {BUILDER: self.last_logits_only}, CHUNK)
        return found | {LLAMA_CPP: engines.speeds_in_llama_cpp(self.gguf, programs)}


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True)
@click.option("--text", "files", type=Path, multiple=True, required=True, help="A text to score. May be repeated.")
@click.option("--variants-of", multiple=True, help="A model that also gets a control, `linear` and a float prefix.")
@click.option("--llama-cpp", "programs", type=Path, required=True, help="The folder with llama-bench.")
@click.option("--converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py.")
@click.option("-o", "--output-dir", type=Path, required=True, help="For the models and scores, which are reused.")
@click.option("--tokens", default=4096, help="Of each text, in sequences of 1,024.")
@click.option("--speed/--no-speed", default=True, help="Time them too, which needs an idle machine.")
@torch.no_grad()
def main(models, files, variants_of, programs, converter, output_dir, tokens, speed):
    """Print a table for each of MODELS: perplexity over the stock model's in float32, and tokens a second."""
    for name in models:
        contest = Contest(name, output_dir / Path(name).name, converter, with_variants=name in variants_of)
        scores, speeds = (
            [contest.quality(x, tokens, programs) for x in files],
            contest.speeds(programs) if speed else {},
        )
        timed = [f"{what}, {length:,}" for what in ("prefill", "decoding") for length in engines.LENGTHS]
        rows = [[Path(name).name, *(file.name for file in files), *timed]]
        for way in contest.ways:
            quality = [f"{x[way] - 1:+,.1%}" if way in x else f"{x['stock']:.2f}" for x in scores]
            rows.append([way, *quality, *([f"{x:.0f}" for x in speeds.get(way, ())] or [""] * len(timed))])
        click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
