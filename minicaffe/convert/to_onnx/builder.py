"""Builds ONNX nodes from expressions, and holds the table of exporters."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from minicaffe import graph
from minicaffe.errors import CaffeError

OPSET = 17
END = np.iinfo(np.int64).max  # a slice's stop
LOWEST = float(np.finfo(np.float32).min)

# An exporter takes the builder, the graph's node, the bottoms as values and then the parameters as arrays.
# It gives the tops. It reads any size that may vary from `Value.shape`, never from the node.
Exporter = Callable[..., "Value | Sequence[Value]"]
EXPORTERS: dict[str, Exporter] = {}


class Node(graph.Node):
    """For annotations: an exporter knows the class of its layer, which a type checker does not."""

    layer: Any


def exports(*types: str) -> Callable[[Exporter], Exporter]:
    def add(exporter: Exporter) -> Exporter:
        EXPORTERS.update(dict.fromkeys(types, exporter))
        return exporter

    return add


def unsupported(what: str, *field: str) -> CaffeError:
    return CaffeError(f"{what} cannot be exported to ONNX", field=field)


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.builder.op(name, *((other, self) if swapped else (self, other)))


class Value:
    """A tensor of the model. In its arithmetic, a Python float is a float32 and an int is an int64."""

    __array_ufunc__ = None  # so that `array + value` comes here

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder = builder
        self.name = name

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)  # of ints, it truncates
    __matmul__ = _operator("MatMul")
    __gt__, __ge__, __lt__ = _operator("Greater"), _operator("GreaterOrEqual"), _operator("Less")
    __and__ = _operator("And")

    def op(self, op_type: str, *others: Any, **attributes: Any) -> Value:
        return self.builder.op(op_type, self, *others, **attributes)

    def shape(self, start: int = 0, end: int = END) -> Value:
        return self.op("Shape", start=start, end=None if end == END else end)

    def reshape(self, *parts: Any) -> Value:
        """Each part is a size, or a value that holds some. A 0 copies the size in that place."""
        return self.op("Reshape", self.builder.sizes(*parts))

    def slice(self, axis: int, start: int, stop: int = END, step: int = 1) -> Value:
        return self.op("Slice", [start], [stop], [axis], [step])

    def split(self, axis: int, count: int, sizes: Any = None) -> list[Value]:
        return self.builder.ops("Split", count, self, sizes, axis=axis)

    def take(self, index: Any, axis: int = 0) -> Value:
        return self.op("Gather", index, axis=axis)

    def transpose(self, *order: int) -> Value:
        return self.op("Transpose", perm=order)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op("Unsqueeze", axes) if axes else self

    def floats(self) -> Value:
        return self.op("Cast", to=TensorProto.FLOAT)

    def ints(self) -> Value:
        return self.op("Cast", to=TensorProto.INT64)


class Builder:
    """The nodes and constants so far. Their names begin with `scope`, the layer being exported."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.scope = ""
        self._serial = itertools.count()

    def fresh(self, kind: str) -> Value:
        return Value(self, f"{self.scope}/{kind}#{next(self._serial)}")

    def value(self, thing: Any) -> Value:
        if isinstance(thing, Value):
            return thing
        array, result = np.asarray(thing), self.fresh("constant")
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        self.constants.append(numpy_helper.from_array(array, result.name))
        return result

    def ops(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """A node with `count` outputs. An input or attribute of None is left out."""
        names = ["" if thing is None else self.value(thing).name for thing in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self.fresh(op_type) for _ in range(count)]
        produced = [output.name for output in outputs]
        self.nodes.append(helper.make_node(op_type, names, produced, produced[0], **attributes))
        return outputs

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def concat(self, parts: Sequence[Any], axis: int) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def sizes(self, *parts: Any) -> Value:
        """A shape, from sizes and from values that hold some."""
        if not any(isinstance(part, Value) for part in parts):
            return self.value(np.array(parts, np.int64))
        return self.concat([part if isinstance(part, Value) else [part] for part in parts], 0)

    def full(self, fill: float, *shape: Any) -> Value:
        return self.op("Expand", fill, self.sizes(*shape))

    def count_to(self, size: Value) -> Value:
        """0.0, 1.0, ... up to the one entry of `size`."""
        return self.op("Range", 0, size.take(0), 1).floats()

    def where(self, condition: Value, then: Any, otherwise: Any) -> Value:
        return self.op("Where", condition, then, otherwise)

    def body(self, step: Callable[..., Sequence[Value]], count: int) -> onnx.GraphProto:
        """`step` as a subgraph with `count` inputs, for a loop."""
        outer, self.nodes = self.nodes, []
        inputs = [self.fresh("input") for _ in range(count)]
        outputs = [result.op("Identity") for result in step(*inputs)]
        inner, self.nodes = self.nodes, outer
        given, made = ([describe(value.name, None) for value in values] for values in (inputs, outputs))
        return helper.make_graph(inner, self.fresh("body").name, given, made)


def describe(name: str, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
