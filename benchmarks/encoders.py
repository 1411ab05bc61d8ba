"""Measure an encoder's refit beside the stock model and its control, on text or pictures that it was not made on.

python benchmarks/encoders.py MODEL TEXT [--lengths 128 512] [--tokens 16384]
python benchmarks/encoders.py MODEL PICTURE... --fit PICTURE...

The control has the same neurons silenced, and no ghost. The 8-bit figure is `outliers`' "outputs and sums in 8 bits".
"""

import argparse
import random
import re
import time
from contextlib import contextmanager
from pathlib import Path

import numpy
import torch
import torch.nn.functional as F
from PIL import Image

import ghostprefix
from ghostprefix.data.corpus import IGNORED, Corpus
from ghostprefix.data.masking import masked
from ghostprefix.ghost import layers_of
from ghostprefix.loading.source import Source
from ghostprefix.measuring import rounding
from ghostprefix.output.text import markdown_table
from ghostprefix.refitting.neurons import silencing
from ghostprefix.running import capturing, largest_activations
from ghostprefix.saving.state import active_refit

CROPS, SENTENCES = 3, 512
HIGH_NORM = 4  # times the median patch's


def crops(files, count):
    """Return square crops of each picture, as ViT's image processor would give them."""
    draw, found = random.Random(0), []
    for picture in (Image.open(file).convert("RGB") for file in files):
        for _ in range(count):
            size = int(min(picture.size) * draw.uniform(0.6, 1))
            left, top = draw.randint(0, picture.width - size), draw.randint(0, picture.height - size)
            found.append(numpy.array(picture.crop((left, top, left + size, top + size)).resize((224, 224))))
    return torch.tensor(numpy.stack(found)).permute(0, 3, 1, 2) / 127.5 - 1


def predict(model, batch):
    """Return log-probabilities of masked tokens or of classes, or else mean hidden states."""
    output = model(**{name: x for name, x in batch.items() if name != "labels"})
    if "logits" not in output:
        return (output[0] * batch["attention_mask"][..., None]).sum(1)
    if "labels" in batch:
        return output.logits[:, :-1][batch["labels"][:, 1:] != IGNORED].log_softmax(-1)
    return output.logits.log_softmax(-1)


def measure(model, batches):
    """Return the predictions in float and in 8 bits, the largest activation, and the most high-norm tokens."""
    layers = layers_of(model)
    matrices, modules = rounding.matrices_in(layers), [layer.module for layer in layers]
    ranges = rounding.Calibration(matrices, set(), layers)
    with largest_activations(model) as peaks, capturing(modules, lambda x: x.norm(dim=-1)) as norms, ranges:
        in_float = torch.cat([predict(model, batch) for batch in batches])
    with rounding.W8A8(matrices, ranges, layers):
        in_8_bits = torch.cat([predict(model, batch) for batch in batches])
    high = max(sum(int((x > HIGH_NORM * x.median()).sum()) for x in each) for each in norms.values())
    return in_float, in_8_bits, max(peaks), high


def figures(outputs, stock, batches, has_head):
    if not has_head:
        cosines = F.cosine_similarity(outputs, stock)
        return {"cosine": f"{cosines.mean():.4f}", "least": f"{cosines.min():.4f}"}
    found = {"KL": f"{F.kl_div(outputs, stock, reduction='batchmean', log_target=True):.4f}"}
    if "labels" not in batches[0]:
        return found | {"same label": f"{(outputs.argmax(-1) == stock.argmax(-1)).float().mean():.1%}"}
    labels = torch.cat([batch["labels"][batch["labels"] != IGNORED] for batch in batches])
    return {"perplexity": f"{F.nll_loss(outputs, labels).exp():,.2f}"} | found


def sets_of(model, tokenizer, options):
    """Return the batches to score, by name."""
    if tokenizer is None:
        return {
            f"{CROPS} crops of {len(options.data)} pictures": [
                {"pixel_values": crops([x], CROPS)} for x in options.data
            ]
        }
    if model.get_output_embeddings() is not None:
        corpora = {n: Corpus(options.data[0], tokenizer, n, max_tokens=options.tokens) for n in options.lengths}
        return {f"rows of {n}": [masked(x, tokenizer) for x in each.batches(4)] for n, each in corpora.items()}
    sentences = re.findall(r"[A-Z][^.!?<=\n]{20,200}[.!?]", options.data[0].read_text("utf-8"))[:SENTENCES]
    parts = (sentences[start : start + 32] for start in range(0, len(sentences), 32))
    return {f"{len(sentences)} sentences": [dict(tokenizer(x, padding=True, return_tensors="pt")) for x in parts]}


@contextmanager
def control(model):
    with ghostprefix.disabled(model), silencing(model, active_refit(model).changes):
        yield


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--fit", nargs="+", type=Path, help="Pictures to make the refit on.")
    parser.add_argument("--lengths", nargs="+", type=int, default=[128])
    parser.add_argument("--tokens", type=int, default=16384)
    options = parser.parse_args()
    source = Source.open(options.model)
    model, tokenizer = source.stock_model(dtype=torch.float32), None if options.fit else source.tokenizer()
    start = time.perf_counter()
    result = ghostprefix.refit(model, tokenizer, inputs=options.fit and (crops(options.fit, CROPS),))
    print(f"{options.model}: {result['silenced_neurons']} neurons, in {time.perf_counter() - start:.0f} s.\n")
    has_head = model.base_model is not model
    for name, batches in sets_of(model, tokenizer, options).items() if result["kept"] else ():
        with ghostprefix.disabled(model):
            arms = {"stock": measure(model, batches)}
        with control(model):
            arms["control"] = measure(model, batches)
        arms["refit"], rows = measure(model, batches), []
        for arm, (in_float, in_8_bits, peak, high) in arms.items():
            row = figures(in_float, arms["stock"][0], batches, has_head)
            row |= {f"{x}, 8 bits": y for x, y in figures(in_8_bits, arms["stock"][0], batches, has_head).items()}
            rows.append({name: arm, **row, "largest activation": f"{peak:,.0f}", "high-norm tokens": str(high)})
        print(markdown_table([[*rows[0]], *([*row.values()] for row in rows)]), "\n", flush=True)


if __name__ == "__main__":
    main()
