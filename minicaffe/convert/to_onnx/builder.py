"""Collects the ONNX nodes that layers ask for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from minicaffe.layers.exporting import Builder, Value

OPSET = 17


class GraphBuilder(Builder):
    """The nodes and constants so far. Their names begin with `scope`, the layer being exported."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope = ""
        self.bottom_shapes = []
        self._serial = itertools.count()

    def fresh(self, kind: str) -> Value:
        return Value(self, f"{self.scope}/{kind}#{next(self._serial)}")

    def value(self, thing: Any) -> Value:
        if isinstance(thing, Value):
            return thing
        array, result = np.asarray(thing), self.fresh("constant")
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        self.constants[result.name] = array
        return result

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
