"""What this CPU and ONNX Runtime make of 8-bit products."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...models.engine import runtime

_IN_INTEGERS = ("QGemm", "QLinearMatMul", "MatMulIntegerToFloat")


def is_exact_with_signed_weights() -> bool:
    """An x86 without VNNI adds two products of an unsigned and a signed byte in 16 bits, which can saturate."""
    weights = onnx.numpy_helper.from_array(np.full((64, 64), 127, np.int8), "weights")
    ends = [
        helper.make_tensor_value_info(*end, [4, 64]) for end in (("x", TensorProto.UINT8), ("y", TensorProto.INT32))
    ]
    graph = helper.make_graph([helper.make_node("MatMulInteger", ["x", "weights"], ["y"])], "probe", ends[:1], ends[1:])
    graph.initializer.append(weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    session = runtime().InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return bool((session.run(None, {"x": np.full((4, 64), 255, np.uint8)})[0] == 64 * 255 * 127).all())


def integer_share(written: Path, optimized: Path) -> float:
    """Of the products with 8-bit weights, those that the engine computes in integers."""
    before, after = (onnx.load(path, load_external_data=False).graph.node for path in (written, optimized))
    from_bytes = {node.output[0] for node in before if node.op_type == "DequantizeLinear"}
    products = sum(node.op_type in ("Gemm", "MatMul") and node.input[1] in from_bytes for node in before)
    return sum(node.op_type in _IN_INTEGERS for node in after) / products
