"""Pin an int8 folder, and the state_dict of a model of one's own. Usage: python -m tests.released.write_int8 FOLDER"""

import os
import sys
from pathlib import Path

import torch
from ghostprefix.models.engine import Engine
from safetensors.torch import save_file

import ghostprefix
from tests import own
from tests.oracle import tokens

out, base = Path(sys.argv[1]).resolve(), Path(__file__).parent.resolve() / "format-3"
os.chdir(base)
ghostprefix.quantize("base", out / "int8", tokens=256, eval_tokens=64, seq_len=32)
record = out / "int8/ghostprefix_int8.json"
record.write_text(record.read_text(encoding="utf-8").replace(base.as_posix(), "<ROOT>"), encoding="utf-8")
model = ghostprefix.wrap(own.net(own.Mixer()).float(), n=0.5, learn_n=True, inputs=tokens(1, 7))
save_file(model.state_dict(), out / "own.safetensors")
with torch.no_grad():
    logits = {"int8": Engine(out / "int8/model.onnx").step(tokens(1, 7))[0], "own": model(tokens(1, 7))}
save_file(logits, out / "logits.safetensors")
