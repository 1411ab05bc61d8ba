"""Run a folder that `quantize` wrote, in ONNX Runtime."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, first_line, require_extra

MODEL_FILE = "model.onnx"
RECORD_FILE = "ghostprefix_int8.json"
FORMAT = 3
PAST, PRESENT = "past_key_values", "present"
EXACT_SUMS = "session.x64quantprecision"  # makes signed weights unsigned, which is slower, and never saturates
CHUNK = 256  # tokens of a prompt at a time, or attention's scores would grow with the square of its length
Feed = dict[str, Any]


def runtime() -> Any:
    require_extra("onnxruntime", "int8", "an int8 model")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # which it reads as it is imported
    import onnxruntime

    return onnxruntime


@cache
def is_exact_with_signed_weights() -> bool:
    """Return whether this CPU multiplies signed 8-bit weights exactly.

    An x86 without VNNI adds two products in 16 bits, which can saturate.
    """
    require_extra("onnx", "int8", "an int8 model")
    from onnx import parser

    probe = parser.parse_model("""<ir_version: 8, opset_import: ["" : 13]>
        probe (uint8[4, 64] x, int8[64, 64] w) => (int32[4, 64] y) { y = MatMulInteger(x, w) }""")
    session = runtime().InferenceSession(probe.SerializeToString(), providers=["CPUExecutionProvider"])
    largest = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 64), 127, np.int8)}
    return bool((session.run(None, largest)[0] == 64 * 255 * 127).all())


def exact_sums_setting(may_saturate: bool) -> str:
    return "1" if may_saturate and not is_exact_with_signed_weights() else "0"


def read_record(file: Path) -> dict[str, Any]:
    try:
        record = json.loads(file.read_text(encoding="utf-8"))
        is_newer = record["format"] > FORMAT
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}") from error
    if is_newer:
        raise InputError(f"{file} is of a format that this release cannot read. Upgrade ghostprefix.")
    return record


def feed_for(ids: Tensor, shapes: dict[str, list[Any]], mask: Tensor | None = None, past: Feed | None = None) -> Feed:
    """Return the graph's inputs for one step. `shapes` are those of the graph's inputs. `mask` covers the past too."""
    caches = (name for name in shapes if name.startswith(PAST))
    past = past or {name: np.zeros((len(ids), shapes[name][1], 0, shapes[name][3]), np.float32) for name in caches}
    if mask is None:
        mask = ids.new_ones(len(ids), next(iter(past.values())).shape[2] + ids.shape[1])
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()} | past


class Engine:
    def __init__(self, path: Path, *, may_saturate: bool = True, optimized: Path | None = None) -> None:
        """Open a graph. With `optimized`, also write it to that file as the engine runs it."""
        onnxruntime = runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.enable_mem_pattern = False  # which is planned anew at each length
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores between steps
        options.add_session_config_entry(EXACT_SUMS, exact_sums_setting(may_saturate))
        if optimized:
            options.optimized_model_filepath = str(optimized)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "optimized.data"
            )
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exception types share no base
            raise InputError(f"cannot load {path}: {first_line(error)}") from error
        self.shapes = {entry.name: entry.shape for entry in self.session.get_inputs()}
        self.presents = [entry.name.replace(PRESENT, PAST) for entry in self.session.get_outputs()[1:]]

    def logits(self, batch: dict[str, Tensor]) -> Tensor:
        return self.step(batch["input_ids"])[0]

    def step(self, ids: Tensor, mask: Tensor | None = None, past: Feed | None = None) -> tuple[Tensor, Feed]:
        """Run new tokens, and return their logits and the `past` for the next step."""
        logits, *present = self.session.run(None, feed_for(ids, self.shapes, mask, past))
        return torch.from_numpy(logits), dict(zip(self.presents, present, strict=True))
