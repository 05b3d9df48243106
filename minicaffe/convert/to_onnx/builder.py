"""Collects the ONNX nodes that layers ask for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from minicaffe import int8
from minicaffe.layers.exporting import Builder, Value

OPSET = 17
_LARGEST_BIAS = 1 << 30  # in steps; it leaves room in an int32 for the products


class GraphBuilder(Builder):
    """The nodes and constants so far. Their names begin with `scope`, the layer being exported."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope = ""
        self.bottom_shapes = []
        self._serial = itertools.count()
        self._grids: dict[str, tuple[float, int]] = {}  # the scale and zero point of each rounded value

    def fresh(self, kind: str) -> Value:
        return Value(self, f"{self.scope}/{kind}#{next(self._serial)}")

    def value(self, thing: Any) -> Value:
        if isinstance(thing, Value):
            return thing
        array = np.asarray(thing)
        return self._constant(array, np.float32 if array.dtype.kind == "f" else np.int64)

    def _constant(self, values: Any, dtype: type) -> Value:
        result = self.fresh("constant")
        self.constants[result.name] = np.asarray(values, dtype)
        return result

    def rounded(self, x: Value, scale: float, zero_point: int) -> Value:
        if self._grids.get(x.name) != (scale, zero_point):
            grid = self.value(scale), self._constant(zero_point, np.uint8)
            x = x.op("QuantizeLinear", *grid).op("DequantizeLinear", *grid)
            self._grids[x.name] = scale, zero_point
        return x

    def rearranged(self, x: Value, op_type: str, **attributes: Any) -> Value:
        y = x.op(op_type, **attributes)
        return self.rounded(y, *self._grids[x.name]) if x.name in self._grids else y

    def int8_params(self, x: Value, axis: int, weights: Any, bias: Any = None) -> list[Value]:
        multiples, steps = int8.split_weights(np, weights, axis)
        if x.name not in self._grids:  # given integer weights, a runtime might round `x` unasked
            return [self.value(array) for array in (multiples * steps, bias) if array is not None]
        scale = np.float32(self._grids[x.name][0])
        # A runtime adds the bias to the integer sum. Where a channel's weights are next to nothing, the bias
        # would overflow, or its step underflow; a coarser step for those weights changes little.
        least = np.maximum(0 if bias is None else np.abs(bias) / _LARGEST_BIAS, int8.SMALLEST_STEP) / scale
        steps = np.maximum(steps.ravel(), least, dtype=np.float32).reshape(steps.shape)
        params = [self._dequantized(weights / steps, np.int8, steps, axis)]
        if bias is not None:
            steps = steps.ravel() * scale
            params.append(self._dequantized(bias / steps.astype(float), np.int32, steps, 0))
        return params

    def _dequantized(self, multiples: np.ndarray, dtype: type, steps: np.ndarray, axis: int) -> Value:
        whole, zeros = self._constant(np.rint(multiples), dtype), self._constant(np.zeros(steps.size), dtype)
        return whole.op("DequantizeLinear", steps.ravel(), zeros, axis=axis)

    def ops(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        names = ["" if thing is None else self.value(thing).name for thing in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self.fresh(op_type) for _ in range(count)]
        produced = [output.name for output in outputs]
        self.nodes.append(helper.make_node(op_type, names, produced, produced[0], **attributes))
        return outputs

    def body(self, step: Callable[..., Sequence[Value]], count: int) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        inputs = [self.fresh("input") for _ in range(count)]
        outputs = [result.op("Identity") for result in step(*inputs)]
        inner, self.nodes = self.nodes, outer
        given, made = ([describe(value.name, None) for value in values] for values in (inputs, outputs))
        return helper.make_graph(inner, self.fresh("body").name, given, made)


def describe(name: str, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
