"""Quantize a model of another layout than LLaMA's with torch's exporter and ONNX Runtime's quantizer."""

import ast
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from ..errors import UnsupportedModelError, causes_of, first_line
from ..ghost import cache_name_of, layers_of
from ..options import Json
from ..verification.reference.swap import implementation
from .engine import EXACT_SUMS, PAST, PRESENT, Feed, feed_for

_SCOPES = "pkg.torch.onnx.name_scopes"
_PIECE = 128  # tokens
_PROTOBUF_LIMIT = 2**31 - 2**26  # in bytes
_IN_INTEGERS = ("QGemm", "QLinearMatMul", "MatMulIntegerToFloat")
# It reads the size of `input_ids`, or it would all be computed once, in float, as the graph loads.
_GUARD = f"""guard () => () <
    float guard_one = {{1}}, uint8 guard_zero = {{0}}, int8 guard_signed_zero = {{0}}, float guard_least = {{LEAST}},
    float[1, 64] guard_inputs = {{{"255, " * 63}255}}, int8[64, 1] guard_weights = {{{"127, " * 63}127}},
    int64[1] guard_table = {{0}}
> {{
    guard_size = Size(input_ids)
    guard_more = Cast<to = 1>(guard_size)
    guard_large = Add(guard_inputs, guard_more)
    guard_bytes = QuantizeLinear(guard_large, guard_one, guard_zero)
    guard_left = DequantizeLinear(guard_bytes, guard_one, guard_zero)
    guard_right = DequantizeLinear(guard_weights, guard_one, guard_signed_zero)
    guard_sum = Gemm(guard_left, guard_right)
    guard_saturates = Less(guard_sum, guard_least)
    guard_index = Cast<to = 7>(guard_saturates)
    guard_nothing = Gather(guard_table, guard_index)
    guarded_mask = Add(attention_mask, guard_nothing)
}}"""


class _Step(nn.Module):
    """Runs one step of a model on plain tensors, with the cache as a flat list."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.cache_name = model, cache_name_of(model) or "past_key_values"

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]) -> tuple[Tensor, ...]:
        cache = DynamicCache()
        for index in range(len(past) // 2):
            cache.update(past[2 * index], past[2 * index + 1], index)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, self.cache_name: cache}
        logits = self.model(**inputs, use_cache=True).logits
        return logits, *(states for layer in cache.layers for states in (layer.keys, layer.values))


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's and the quantizer's warnings, which are advice to their own developers."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@_quietly()
def export_float(model: Any, path: Path) -> None:
    ids = torch.arange(6).view(2, 3)
    batch, new, old, total = "batch_size", "sequence_length", "past_length", "total_length"
    try:
        with implementation(model, attn="eager", experts="eager"):
            past = list(_Step(model)(ids.repeat(1, 2)[:, :5], None, None, [])[1:])
            inputs = ids, torch.ones(2, 8, dtype=torch.long), ids % 3 + 5, [states.clone() for states in past]
            shapes = {0: batch, 1: new}, {0: batch, 1: total}, {0: batch, 1: new}, [{0: batch, 2: old}] * len(past)
            names = [f"{index}.{kind}" for index in range(len(past) // 2) for kind in ("key", "value")]
            program = torch.onnx.export(
                _Step(model).eval(),
                inputs,
                input_names=["input_ids", "attention_mask", "position_ids", *(f"{PAST}.{name}" for name in names)],
                output_names=["logits", *(f"{PRESENT}.{name}" for name in names)],
                dynamic_shapes=shapes,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # from torch.export, onnxscript and the model, each with exception types of its own
        cause = first_line(list(causes_of(error))[-1])
        raise UnsupportedModelError(f"{model.config.model_type} cannot be exported to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph:  # the rest are stack traces, with this machine's paths
        for key in node.metadata_props.keys() - {_SCOPES}:
            del node.metadata_props[key]
    program.save(path, external_data=True)


def feeds_for(model: Any, rows: list[Tensor], shapes: Json) -> Iterator[Feed]:
    """Yield the graph's inputs for each row, a piece at a time, since longer pieces would have wider extremes."""
    names = [name for name in shapes if name.startswith(PAST)]
    for row in rows:
        cache, start = dict(zip(names, _Step(model)(row[None], None, None, [])[1:], strict=True)), 0
        for piece in row.tensor_split(max(1, round(len(row) / _PIECE))):
            past = {name: states[:, :, :start].contiguous().numpy() for name, states in cache.items()}
            yield feed_for(piece[None], shapes, past=past)
            start += len(piece)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Any:
        return next(self.feeds, None)


@_quietly()
def quantize_graph(
    model: Any,
    source: Path,
    path: Path,
    feeds: Iterable[Feed],
    *,
    everything: bool,
    symmetric: bool,
    signed_weights: bool,
) -> None:
    """Write the float graph at `source` in 8 bits to `path`. `model` is what it was exported from."""
    graph = onnx.load(source, load_external_data=False).graph
    nodes, head = _nodes_to_quantize(model, graph, everything)
    draft = source.with_name("quantized.onnx")  # with its weights apart, which spares two copies of them
    kinds = {True: quantization.QuantType.QInt8, False: quantization.QuantType.QUInt8}
    quantization.quantize_static(
        source,
        draft,
        _Calibration(feeds),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=["MatMul", "Gemm", "Gather", "Add"],
        nodes_to_quantize=nodes,
        per_channel=True,
        activation_type=kinds[symmetric],
        weight_type=kinds[signed_weights],
        use_external_data_format=True,
        extra_options={
            "ActivationSymmetric": symmetric,
            "WeightSymmetric": signed_weights,
            "CalibMovingAverage": True,  # the mean of each feed's extremes: a finer step pays for clipping rare values
            "OpTypesToExcludeOutputQuantization": [] if everything else ["MatMul", "Gemm"],
        },
    )
    quantized = onnx.load(draft)
    _leave_in_float(quantized, head)
    is_large = sum(len(weight.raw_data) for weight in quantized.graph.initializer) > _PROTOBUF_LIMIT
    onnx.save(quantized, path, save_as_external_data=is_large, location=f"{path.name}.data")
    for file in source.parent.glob(f"{draft.name}*"):  # ONNX would append to a file of weights
        file.unlink()


def _nodes_to_quantize(model: Any, graph: Any, everything: bool) -> tuple[list[str], str]:
    """Return the names of the nodes to quantize, and that of the head's product.

    The exporter notes which module made each node.
    """
    modules, weights = dict(_Step(model).named_modules()), {weight.name for weight in graph.initializer}
    layers, linears, chosen = {layer.module for layer in layers_of(model)}, {}, []
    for node in graph.node:
        scopes = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES), "[]")
        module = modules.get(["", "", *ast.literal_eval(scopes)][-2])
        if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights and isinstance(module, nn.Linear | Conv1D):
            linears[module] = node.name
        elif not (node.op_type == "Gather" and module is model.get_input_embeddings()) and not (
            node.op_type == "Add" and module in layers and everything
        ):
            continue
        chosen.append(node.name)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and module not in linears:
            raise UnsupportedModelError(f"{name} is no plain matrix product in the graph, so it would stay in float.")
    return chosen, linears[model.get_output_embeddings()]


def _leave_in_float(model: Any, name: str) -> None:
    """Undo the rounding of the head's output, because 256 levels are too few for logits."""
    nodes = model.graph.node

    def reader(maker: Any, kind: str) -> Any:
        return next((node for node in nodes if node.op_type == kind and node.input[0] == maker.output[0]), None)

    head = next(node for node in nodes if node.name == name)
    if rounding := reader(head, "QuantizeLinear"):
        back = reader(rounding, "DequantizeLinear")
        head.output[0] = back.output[0]
        for node in (back, rounding):
            nodes.remove(node)
        for unused in [weight for weight in model.graph.initializer if weight.name in back.input]:
            model.graph.initializer.remove(unused)


def add_guard(path: Path, *, least: float = 0.99) -> None:
    """Make a graph with signed weights fail where their sums saturate, on a node whose name says what to do.

    It multiplies the largest bytes, and looks up a table with one entry at the index of "the sum fell short".
    """
    model = onnx.load(path, load_external_data=False)
    guard = onnx.parser.parse_graph(_GUARD.replace("LEAST", str(least * 64 * 255 * 127)))
    guard.node[-2].name = f"this CPU needs the session option {EXACT_SUMS}=1"
    for node in model.graph.node:
        node.input[:] = ["guarded_mask" if name == "attention_mask" else name for name in node.input]
    for index, node in enumerate(guard.node):
        model.graph.node.insert(index, node)
    model.graph.initializer.extend(guard.initializer)
    onnx.save(model, path)


def integer_share(written: Path, optimized: Path) -> float:
    """Return the share of the products with 8-bit weights that the engine computes in integers."""
    before, after = (onnx.load(path, load_external_data=False).graph.node for path in (written, optimized))
    from_bytes = {node.output[0] for node in before if node.op_type == "DequantizeLinear"}
    products = sum(node.op_type in ("Gemm", "MatMul") and node.input[1] in from_bytes for node in before)
    return sum(node.op_type in _IN_INTEGERS for node in after) / products
