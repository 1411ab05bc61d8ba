"""Keep a graph's 8-bit products exact, and count those that are integer arithmetic."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ...models.engine import EXACT_SUMS

_IN_INTEGERS = ("QGemm", "QLinearMatMul", "MatMulIntegerToFloat")
_WIDTH = 64


def add_guard(path: Path, *, least: float = 0.99) -> None:
    """Make a graph with signed weights fail where their sums saturate, on a node whose name says what to do.

    It multiplies the largest bytes, and looks up a table with one entry at the index of "the sum fell short".
    """
    model = onnx.load(path, load_external_data=False)
    constants = {
        "one": np.float32(1),
        "unsigned_zero": np.uint8(0),
        "signed_zero": np.int8(0),
        "inputs": np.full((1, _WIDTH), 255, np.float32),
        "weights": np.full((_WIDTH, 1), 127, np.int8),
        "least": np.float32(least * _WIDTH * 255 * 127),
        "table": np.zeros(1, np.int64),
    }
    steps: list[tuple[str, str, str, dict[str, int]]] = [
        ("Size", "input_ids", "size", {}),  # or it would all be computed once, in float, as the graph loads
        ("Cast", "size", "more", {"to": TensorProto.FLOAT}),
        ("Add", "inputs more", "large", {}),
        ("QuantizeLinear", "large one unsigned_zero", "bytes", {}),
        ("DequantizeLinear", "bytes one unsigned_zero", "left", {}),
        ("DequantizeLinear", "weights one signed_zero", "right", {}),
        ("Gemm", "left right", "sum", {}),
        ("Less", "sum least", "saturates", {}),
        ("Cast", "saturates", "index", {"to": TensorProto.INT64}),
        ("Gather", "table index", "nothing", {}),
        ("Add", "attention_mask nothing", "mask", {}),
    ]
    own = {name: f"guard.{name}" for name in (*constants, *(step[2] for step in steps))}
    for node in model.graph.node:
        node.input[:] = [own["mask"] if name == "attention_mask" else name for name in node.input]
    for index, (kind, inputs, output, attributes) in enumerate(steps):
        name = f"this CPU needs the session option {EXACT_SUMS}=1" if kind == "Gather" else own[output]
        names = [own.get(each, each) for each in inputs.split()]
        model.graph.node.insert(index, helper.make_node(kind, names, [own[output]], name, **attributes))
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), own[name]) for name, x in constants.items())
    onnx.save(model, path)


def integer_share(written: Path, optimized: Path) -> float:
    """Return the share of the products with 8-bit weights that the engine computes in integers."""
    before, after = (onnx.load(path, load_external_data=False).graph.node for path in (written, optimized))
    from_bytes = {node.output[0] for node in before if node.op_type == "DequantizeLinear"}
    products = sum(node.op_type in ("Gemm", "MatMul") and node.input[1] in from_bytes for node in before)
    return sum(node.op_type in _IN_INTEGERS for node in after) / products
