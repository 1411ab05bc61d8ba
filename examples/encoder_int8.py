"""Take a masked language model to static int8, stock and refitted. Usage: python encoder_int8.py MODEL TEXT_FILE

It uses ONNX Runtime's own tools. The first rows of the text calibrate the ranges, and the next ones are scored.
"""

import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from transformers import AutoModelForMaskedLM, AutoTokenizer

import ghostprefix

ROWS, LENGTH = 32, 128
name, text_file = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForMaskedLM.from_pretrained(name, dtype="float32", attn_implementation="eager")

words, length = Path(text_file).read_text("utf-8").split(), min(LENGTH, model.config.max_position_embeddings - 2)
texts = [" ".join(words[start : start + length]) for start in range(0, len(words) - length, length)][: 2 * ROWS]
labels = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt")["input_ids"]
is_masked = torch.rand(labels.shape, generator=torch.Generator().manual_seed(0)) < 0.15
is_masked[:, [0, -1]] = False
ids, half = labels.masked_fill(is_masked, tokenizer.mask_token_id), len(labels) // 2


class Rows(CalibrationDataReader):
    def __init__(self):
        self.rows = iter(ids[:half])

    def get_next(self):
        return next(({"input_ids": row[None].numpy()} for row in self.rows), None)


def perplexity(graph):
    session = onnxruntime.InferenceSession(graph)
    rows = zip(ids[half:], is_masked[half:], strict=True)
    logits = [torch.tensor(session.run(None, {"input_ids": x[None].numpy()})[0][0])[masked] for x, masked in rows]
    return F.cross_entropy(torch.cat(logits), labels[half:][is_masked[half:]]).exp()


def report(title):
    with tempfile.TemporaryDirectory() as folder:
        in_float, in_int8 = f"{folder}/float.onnx", f"{folder}/int8.onnx"
        torch.onnx.export(model, (ids[:1],), in_float, input_names=["input_ids"], dynamo=True, verbose=False)
        # Every matrix product, and what it writes. With 7-bit weights, no CPU overflows.
        quantize_static(
            in_float,
            in_int8,
            Rows(),
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
        )
        print(f"{title}: perplexity {perplexity(in_float):.2f} in float, {perplexity(in_int8):.2f} in int8")


report("stock")
ghostprefix.refit(model, tokenizer)  # the graph holds the ghost and the refit, and needs none of our code
report("refitted")
