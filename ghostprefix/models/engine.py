"""Run a folder that `quantize` wrote, in ONNX Runtime."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import logits_process as processors

from ..errors import InputError, first_line, require_extra

MODEL_FILE = "model.onnx"
RECORD_FILE = "ghostprefix_int8.json"
FORMAT = 1
PAST, PRESENT = "past_key_values", "present"
_TOP_K = 50  # transformers' default
Feed = dict[str, Any]


def feed_for(ids: Tensor, shapes: dict[str, list[Any]], mask: Tensor | None = None, past: Feed | None = None) -> Feed:
    """`shapes` are those of the graph's inputs. `mask` covers the past too."""
    caches = (name for name in shapes if name.startswith(PAST))
    past = past or {name: np.zeros((len(ids), shapes[name][1], 0, shapes[name][3]), np.float32) for name in caches}
    if mask is None:
        mask = ids.new_ones(len(ids), next(iter(past.values())).shape[2] + ids.shape[1])
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()} | past


class Engine:
    def __init__(self, path: Path, *, is_signed: bool = False) -> None:
        require_extra("onnxruntime", "int8", "an int8 model")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        if is_signed:  # slower on an x86 without VNNI, whose sums would otherwise saturate
            options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exception types share no base
            raise InputError(f"cannot load {path}: {first_line(error)}") from error
        self.shapes = {entry.name: entry.shape for entry in self.session.get_inputs()}
        self.presents = [entry.name.replace(PRESENT, PAST) for entry in self.session.get_outputs()[1:]]

    @classmethod
    def of_folder(cls, record_file: Path, model_file: Path) -> "Engine":
        try:
            record = json.loads(record_file.read_text(encoding="utf-8"))
            is_newer, is_signed = record["format"] > FORMAT, record["symmetric"]
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{record_file} is damaged: {first_line(error)}") from error
        if is_newer:
            raise InputError(f"{record_file} is of a format that this release cannot read. Upgrade ghostprefix.")
        return cls(model_file, is_signed=is_signed)

    def step(self, ids: Tensor, mask: Tensor | None = None, past: Feed | None = None) -> tuple[Tensor, Feed]:
        """Returns the logits, and the `past` for the next step."""
        logits, *present = self.session.run(None, feed_for(ids, self.shapes, mask, past))
        return torch.from_numpy(logits), dict(zip(self.presents, present, strict=True))

    def continuation(self, ids: Tensor, temperature: float, settings: Any) -> Iterator[Tensor]:
        """Of one row, without end. `settings` is a generation config, read as transformers reads it."""
        steps = [processors.SuppressTokensLogitsProcessor(settings.suppress_tokens or [])]
        steps += [processors.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty or 1))]
        if temperature:
            top_k = _TOP_K if settings.top_k is None else settings.top_k
            steps += [
                processors.TemperatureLogitsWarper(float(temperature)),
                *([processors.TopKLogitsWarper(top_k)] if top_k else []),
            ]
            steps += [processors.TopPLogitsWarper(settings.top_p or 1.0)]
        new, past, process = ids, None, processors.LogitsProcessorList(steps)
        while True:
            logits, past = self.step(new, past=past)
            scores = process(ids, logits[:, -1])
            new = scores.softmax(-1).multinomial(1) if temperature else scores.argmax(-1, keepdim=True)
            ids = torch.cat([ids, new], 1)
            yield new[0]
