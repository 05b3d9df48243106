"""Turning the products of a quantized net, which are traced in floats, into products of integers.

Like the rewrites, this changes rounding, and so follows data flow alone. The floats are still there for
whoever wants them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from minicaffe import int8
from minicaffe.backends.epilogue import BYTES, Epilogue, Grid
from minicaffe.program.ir import Op, Origin, Value

MOST_TERMS = 2**31 // (int8.LARGEST_BYTE * int8.LARGEST_WEIGHT) // 2  # with room for the zero point's share
_OUTPUT_AXIS = {"convolve": 0, "matmul": 1}  # of the weights


class _Rewriter:
    def __init__(self, producers: Mapping[Value, Op]) -> None:
        self.producers, self.ops = producers, list[Op]()
        self.quantized: dict[tuple[Value, Grid], Value] = {}
        self.twins: dict[Value, Value] = {}  # for the results of `quantize`: the same bytes, got more cheaply

    def made_by(self, x: Any) -> Op | None:
        return self.producers.get(x) if type(x) is Value else None

    def add(self, kind: str, args: tuple[Any, ...], like: Value, origin: Origin) -> Value:
        result = Value(like.shape, BYTES, None, like.params)
        self.ops.append(Op(kind, args, (result,), origin))
        return result

    def quantize(self, x: Value, grid: Grid, origin: Origin) -> Value:
        """As early as can be: rounding gives the same before max pooling and Concat as after them."""
        if (x, grid) not in self.quantized:
            op = self.made_by(x)
            if op and op.kind == "dequantize" and op.args[1:] == grid:
                q = self.twins.get(op.args[0], op.args[0])
            elif op and op.kind == "max_pool" and x is op.outputs[0] and type(op.args[0]) is Value:
                q = self.add(
                    "max_pool_values", (self.quantize(op.args[0], grid, origin), *op.args[1:]), x, op.origin
                )
            elif op and op.kind == "concatenate" and all(type(part) is Value for part in op.args[0]):
                parts = [self.quantize(part, grid, origin) for part in op.args[0]]
                q = self.add("concatenate", (parts, op.args[1]), x, op.origin)
            else:
                q = self.add("quantize", (x, *grid), x, origin)
            self.quantized[x, grid] = q
        return self.quantized[x, grid]

    def bytes_of(self, x: Any) -> tuple[Value, Grid] | None:
        op = self.made_by(x)
        if op and op.kind == "dequantize":
            return self.twins.get(op.args[0], op.args[0]), Grid(*op.args[1:])
        if op and op.kind == "reshape" and (found := self.bytes_of(op.args[0])):
            return self.add("reshape", (found[0], x.shape), x, op.origin), found[1]
        return None

    def product(self, op: Op) -> Op:
        rounding, axis = self.made_by(op.args[1]), _OUTPUT_AXIS[op.kind]
        if rounding and rounding.kind == "round_weights" and rounding.args[1] == axis:
            weights = rounding.args[0]
            if 0 < weights.size <= MOST_TERMS * weights.shape[axis] and (found := self.bytes_of(op.args[0])):
                args = found[0], weights, *op.args[2:]
                return Op(op.kind, args, op.outputs, op.origin, Epilogue(input_grid=found[1]))
        return op


def use_integers(ops: Sequence[Op], producers: Mapping[Value, Op]) -> list[Op]:
    rewriter = _Rewriter(producers)
    for op in ops:
        if op.kind == "quantize":
            rewriter.twins[op.outputs[0]] = rewriter.quantize(op.args[0], Grid(*op.args[1:]), op.origin)
        elif op.kind in ("dequantize", "subsample") and op.args[0] in rewriter.twins:
            op = Op(op.kind, (rewriter.twins[op.args[0]], *op.args[1:]), op.outputs, op.origin)
        elif op.kind in _OUTPUT_AXIS:
            op = rewriter.product(op)
        rewriter.ops.append(op)
    return rewriter.ops
