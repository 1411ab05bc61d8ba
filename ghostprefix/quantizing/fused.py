"""Write a decoder as an ONNX graph around ONNX Runtime's fused attention, whose sink logit is the ghost."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from .calibration import Ranges
from .decoder import Block, Decoder, Linear
from .engine import PAST, PRESENT
from .simulation import Simulation, Value

_OWN = "com.microsoft"
_OPSETS = {"": 20, _OWN: 1}  # from 21 on, ONNX Runtime fails to turn signed activations into the unsigned ones it needs
_ONE_FILE = 2**31 - 2**26  # protobuf's limit, in bytes
_HIDDEN = -1e30  # added to a score
_MARK = 2.0**40  # the first layer's value for a token that is the ghost itself, which is how the cache remembers it
FLOAT, LONG = ir.DataType.FLOAT, ir.DataType.INT64


def write(decoder: Decoder, path: Path, ranges: Ranges | None = None) -> None:
    """Write the decoder's graph: in 8 bits with `ranges`, and else in float32."""
    graph = _Graph(decoder, ranges)
    whole = ir.Graph(
        graph.inputs,
        [graph.output(), *graph.presents],
        nodes=graph.tape.nodes,
        initializers=graph.tape.initializers,
        opset_imports=_OPSETS,
        name="decoder",
    )
    is_large = sum(value.const_value.nbytes for value in whole.initializers.values() if value.const_value) > _ONE_FILE
    is_apart = is_large or ranges is None  # one file is made in memory, from two more copies of the weights
    ir.save(ir.Model(whole, ir_version=9), path, external_data=f"{path.name}.data" if is_apart else None)


def _named(value: ir.Value, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
    value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
    return value


class _Graph(Simulation):
    """Builds the ONNX graph of a decoder.

    Hidden states are [batch * tokens, width], because only `Gemm` has a bias in integer arithmetic.
    """

    def __init__(self, decoder: Decoder, ranges: Ranges | None) -> None:
        self.decoder, self.ranges, self.tape = decoder, ranges, ir.tape.Tape()
        self.constants: dict[Any, ir.Value] = {}
        self.steps: dict[ir.Value, Tensor] = {}  # of the values that are rounded
        lengths = {"input_ids": "sequence_length", "attention_mask": "total_length", "position_ids": "sequence_length"}
        self.inputs = [_named(ir.Value(), name, LONG, "batch_size", length) for name, length in lengths.items()]
        self.inputs += [self._cache(ir.Value(), PAST, index) for index in range(2 * len(decoder.blocks))]
        self.presents: list[ir.Value] = []
        self._lay_out(*self.inputs[:3])

    def op(self, kind: str, *inputs: Any, domain: str = "", **attributes: Any) -> Value:
        return self.tape.op(kind, [*map(self._value, inputs)], attributes, domain=domain)

    def output(self) -> Value:
        decoder, ids = self.decoder, self.op("Reshape", self.inputs[0], [-1])
        if decoder.table_step is None:
            x = self.op("Gather", decoder.table, ids)
        else:
            levels = self.op("Gather", (decoder.table / decoder.table_step[:, None]).round().to(torch.int8), ids)
            x = self.op("Mul", self.op("Cast", levels, to=FLOAT), self.op("Gather", decoder.table_step[:, None], ids))
        x = self.rounded(x, "embeddings")
        for block in decoder.blocks:
            x = self.run_block(block, x)
        x = self.norm(self.stretched(x), decoder.gain)
        if decoder.sink_state is not None:  # 8 bits cannot hold a sink's own activations
            x = self.op("Where", self.is_ghost, decoder.sink_state, x)
        logits = self.by_row(self.linear(self.rounded(x, "head.in"), decoder.head))
        return _named(logits, "logits", FLOAT, "batch_size", "sequence_length", len(decoder.head.weight))

    def rounded(self, x: Value, name: str) -> Value:
        if self.ranges is None or not self.ranges.covers(name):
            return x
        step, zero = self.ranges.grid(name)
        grid = self._value(step), self._value((zero - 128).char() if self.ranges.symmetric else zero.byte())
        rounded = self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)
        self.steps[rounded] = step
        return rounded

    def stretched(self, x: Value) -> Value:
        if self.decoder.stretching is None:
            return x
        return self.op("Gemm", self.op("MatMul", x, self.decoder.stretching[0]), self.decoder.stretching[1], x)

    def norm(self, x: Value, gain: Tensor) -> Value:
        is_by_head = len(gain) != len(self.decoder.gain)
        x = self.op("Reshape", x, [0, 0, -1, len(gain)]) if is_by_head else x
        x = self.op("SimplifiedLayerNormalization", x, gain, epsilon=self.decoder.eps, axis=-1, stash_type=1)
        return self.op("Reshape", x, [0, 0, -1]) if is_by_head else x

    def linear(self, x: Value, linear: Linear) -> Value:
        if linear.step is None or self.ranges is None:
            return self.op("Gemm", x, linear.weight, *[] if linear.bias is None else [linear.bias], transB=1)
        levels = (linear.weight / linear.step[:, None]).round().char()
        inputs = [self.op("DequantizeLinear", levels, linear.step, torch.zeros_like(linear.step).char(), axis=0)]
        if linear.bias is not None:
            step = linear.step * self.steps[x]
            levels = (linear.bias / step).round().clamp(-(2**30), 2**30).int()
            inputs.append(self.op("DequantizeLinear", levels, step, axis=0))
        return self.op("Gemm", x, *inputs, transB=1)

    def add(self, x: Value, y: Value) -> Value:
        return self.op("Add", x, y)

    def multiply(self, x: Value, y: Value) -> Value:
        return self.op("Mul", x, y)

    def by_row(self, x: Value) -> Value:
        return self.op("Reshape", x, self.rows_shape)

    def split(self, x: Value, widths: list[int]) -> Any:
        return self.tape.op_multi_out("Split", [x, self._value(widths)], {"axis": -1}, num_outputs=len(widths))

    def gated(self, gate: Value, up: Value) -> Value:
        if self.decoder.activation == "silu":
            gate = self.op("QuickGelu", gate, alpha=1.0, domain=_OWN)
        else:
            gate = self.op("Gelu", gate, approximate="tanh")
        x, spreading = self.op("Mul", gate, up), self.decoder.spreading
        if spreading is None:
            return x
        x = self.op("MatMul", self.op("Reshape", x, [-1, len(spreading)]), spreading)
        return self.op("Reshape", x, [-1, self.decoder.blocks[0].linears["down"].weight.shape[1]])

    def attend(self, block: Block, query: Value, key: Value, value: Value) -> Value:
        (heads, key_heads), first = self.decoder.heads, 2 * block.index
        if block.index == 0 and self.decoder.sink_token is not None:
            value = self.op("Where", self.by_row(self.is_ghost), _MARK, value)
        if block.has_rotary:
            query = self.op("RotaryEmbedding", query, *self.rotation, num_heads=heads, domain=_OWN)
            key = self.op("RotaryEmbedding", key, *self.rotation, num_heads=key_heads, domain=_OWN)
        if block.key_shift is not None:
            key = self.op("Sub", key, block.key_shift)
        past = self.inputs[3 + first : 5 + first]
        inputs = query, key, value, *past, *self.lengths, None, None, None, self.biases[block.window], block.log_n
        attributes = {"num_heads": heads, "kv_num_heads": key_heads, "scale": self.decoder.scaling}
        output, *present = self.tape.op_multi_out(
            "GroupQueryAttention", [*map(self._value, inputs)], attributes, num_outputs=3, domain=_OWN
        )
        self.presents += [self._cache(x, PRESENT, index) for index, x in enumerate(present, first)]
        return self.op("Reshape", output, [-1, heads * self.decoder.head_dim])

    def _lay_out(self, ids: Value, mask: Value, positions: Value) -> None:
        """Add the nodes that all layers share: shapes, what each token may see, and its rotation."""
        op = self.op
        batch, new, total = op("Shape", ids, end=1), op("Shape", ids, start=1), op("Shape", mask, start=1)
        self.rows_shape, old = op("Concat", batch, new, [-1], axis=0), op("Sub", total, new)
        last = op("Expand", op("Sub", total, [1]), batch)
        self.lengths = [op("Cast", x, to=ir.DataType.INT32) for x in (last, op("Squeeze", total))]
        is_seen = op("Cast", mask, to=ir.DataType.BOOL)
        if self.decoder.sink_token is not None:
            is_seen, positions = self._behind_the_ghost(ids, is_seen, positions, old, total)
        # Attention is causal by itself. Its own window is a token longer in some releases, so that is in the mask.
        padding, shape = op("Unsqueeze", op("Where", is_seen, 0.0, _HIDDEN), [1, 2]), op("Concat", new, total, axis=0)
        self.biases: dict[int | None, ir.Value] = {}
        for window in dict.fromkeys(block.window for block in self.decoder.blocks):
            if window is None:
                self.biases[window] = op("Expand", padding, shape)
            else:
                too_old = op("Trilu", op("Expand", _HIDDEN, shape), op("Squeeze", op("Sub", old, [window])), upper=0)
                self.biases[window] = op("Add", padding, too_old)
        # Each call computes the rotations of its own tokens, and so needs no table as long as the context.
        angles = op("Mul", op("Reshape", op("Cast", positions, to=FLOAT), [-1, 1]), self.decoder.frequencies)
        rows = op("Reshape", op("Range", 0, op("Size", ids), 1), op("Shape", ids))
        self.rotation = [rows, *(op("Mul", op(f, angles), float(self.decoder.rotary_gain)) for f in ("Cos", "Sin"))]

    def _behind_the_ghost(
        self, ids: Value, is_seen: Value, positions: Value, old: Value, total: Value
    ) -> Sequence[Value]:
        """Return the mask and positions of tokens behind a ghost at position 0.

        Sink tokens that start a text are the ghost itself, and are hidden.
        """
        op = self.op
        marks = op("Slice", self.inputs[4], [0, 0, 0], op("Concat", [1], old, [1], axis=0), [1, 2, 3])
        was_ghost = op("Equal", op("Squeeze", marks, [1, 3]), _MARK)
        is_sink = op("Concat", was_ghost, op("Equal", ids, self.decoder.sink_token), axis=1)
        texts_so_far = op("CumSum", op("Cast", op("And", is_seen, op("Not", is_sink)), to=LONG), 1)
        is_ghost = op("And", is_seen, op("Equal", texts_so_far, 0))
        self.is_ghost = op("Reshape", op("Slice", is_ghost, old, total, [1]), [-1, 1])
        shift = op("Sub", 1, op("ReduceSum", op("Cast", is_ghost, to=LONG), [1]))
        return op("Xor", is_seen, is_ghost), op("Add", positions, shift)

    def _cache(self, value: Value, prefix: str, index: int) -> Value:
        name, length = f"{prefix}.{index // 2}.{('key', 'value')[index % 2]}", "past" if prefix == PAST else "present"
        return _named(
            value, name, FLOAT, "batch_size", self.decoder.heads[1], f"{length}_length", self.decoder.head_dim
        )

    def _value(self, x: Any) -> Any:
        if x is None or isinstance(x, ir.Value):
            return x
        key = x if isinstance(x, Tensor) else repr(x)
        if key not in self.constants:
            array = torch.as_tensor(x).detach().contiguous().numpy()
            self.constants[key] = self.tape.initializer(ir.tensor(array), name=f"constant_{len(self.constants)}")
        return self.constants[key]
