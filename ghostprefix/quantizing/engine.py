"""Run a folder that `quantize` wrote in ONNX Runtime, directly or through transformers' `generate`."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from ..errors import InputError, blaming, imported
from ..internals import Tensors
from ..loading.source import INT8_RECORD_FILE, Source
from ..options import Json
from ..output.files import read_json
from ..saving.migrations import migrated_int8_record

MODEL_FILE = "model.onnx"
INT8_FORMAT = 3
PAST, PRESENT = "past_key_values", "present"
EXACT_SUMS = "session.x64quantprecision"  # makes signed weights unsigned, which is slower, and never saturates
CHUNK = 256  # tokens of a prompt at a time, or attention's scores would grow with the square of its length
Feed = Json


def runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # which it reads as it is imported
    return imported("onnxruntime", "int8", "an int8 model")


@cache
def is_exact_with_signed_weights() -> bool:
    """Return whether this CPU multiplies signed 8-bit weights exactly.

    An x86 without VNNI adds two products in 16 bits, which can saturate.
    """
    parser = imported("onnx.parser", "int8", "an int8 model")

    probe = parser.parse_model("""<ir_version: 8, opset_import: ["" : 13]>
        probe (uint8[4, 64] x, int8[64, 64] w) => (int32[4, 64] y) { y = MatMulInteger(x, w) }""")
    session = runtime().InferenceSession(probe.SerializeToString(), providers=["CPUExecutionProvider"])
    largest = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 64), 127, np.int8)}
    return bool((session.run(None, largest)[0] == 64 * 255 * 127).all())


def exact_sums_setting(may_saturate: bool) -> str:
    return "1" if may_saturate and not is_exact_with_signed_weights() else "0"


def read_record(source: Source) -> Json:
    """Return the record of an int8 folder."""
    file = Path(str(source.file(INT8_RECORD_FILE)))
    with blaming(f"{file} is damaged"):
        record = read_json(file)
        if record["format"] > INT8_FORMAT:
            raise InputError(f"{file} is of a format that this release cannot read. Upgrade ghostprefix.")
        return migrated_int8_record(record)


def engine_of(source: Source) -> "Engine":
    """Open an int8 folder's graph."""
    source.file(f"{MODEL_FILE}.data")  # which a large graph needs beside it, so it has to be downloaded too
    graph = source.file(MODEL_FILE)
    if graph is None:
        raise InputError(f"{source.name} has lost its {MODEL_FILE}.")
    return Engine(graph, may_saturate=read_record(source)["may_saturate"])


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
        with blaming(f"cannot load {path}"):
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.shapes = {entry.name: entry.shape for entry in self.session.get_inputs()}
        self.presents = [entry.name.replace(PRESENT, PAST) for entry in self.session.get_outputs()[1:]]

    def logits(self, batch: Tensors) -> Tensor:
        return self.step(batch["input_ids"])[0]

    def step(self, ids: Tensor, mask: Tensor | None = None, past: Feed | None = None) -> tuple[Tensor, Feed]:
        """Run new tokens, and return their logits and the `past` for the next step."""
        logits, *present = self.session.run(None, feed_for(ids, self.shapes, mask, past))
        return torch.from_numpy(logits), dict(zip(self.presents, present, strict=True))


def rotary_switch(config: Any) -> int | None:
    """Return the length past which LongRoPE changes every position's rotation, so that a cache goes stale, or None."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings


class EngineModel(PreTrainedModel, GenerationMixin):
    """Runs an int8 graph for `generate`, on one row.

    It is given the whole text at each step, and keeps the cache itself.
    """

    def __init__(self, config: Any, engine: Engine, generation_config: Any) -> None:
        super().__init__(PretrainedConfig(vocab_size=config.vocab_size))
        self.engine, self.generation_config, self.switch = engine, generation_config, rotary_switch(config)
        self.generation_config.use_cache, self.generation_config.cache_implementation = False, None
        self.anchor = nn.Parameter(torch.empty(0))  # which gives it a device and a dtype
        self.seen, self.past = torch.empty(1, 0, dtype=torch.long), Feed()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> CausalLMOutput:
        done, length = self.seen.shape[1], input_ids.shape[1]
        is_long = self.switch is not None and length > self.switch
        if done >= length or not input_ids[:, :done].equal(self.seen) or (is_long and done <= (self.switch or 0)):
            done, self.past = 0, {}
        for chunk in input_ids[:, done:].split(CHUNK, 1):
            done += chunk.shape[1]
            if is_long and done < length:
                self._step_as_part_of(chunk, length)
            else:
                logits, self.past = self.engine.step(chunk, past=self.past)
        self.seen = input_ids
        return CausalLMOutput(logits=logits[:, -1:])

    def _step_as_part_of(self, chunk: Tensor, length: int) -> None:
        """Run a chunk with the rotations of a text that is `length` long.

        The graph chooses its rotations by the largest position, so a spare token stands in for the text's end.
        """
        feed = feed_for(torch.cat([chunk, chunk[:, :1]], 1), self.engine.shapes, past=self.past)
        feed["position_ids"][:, -1] = length - 1
        present = self.engine.session.run(None, feed)[1:]
        self.past = {name: states[:, :, :-1].copy() for name, states in zip(self.engine.presents, present, strict=True)}
