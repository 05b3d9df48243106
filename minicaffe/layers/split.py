"""Fan-out."""

from __future__ import annotations

import functools

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import MANY, Layer, Run
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register


@register("Split")
class Split(Layer):
    """Every top is the bottom, whose diff is the sum of theirs. One is added where a blob is read twice."""

    top_count = (1, MANY)
    keeps_positions = shows_bottom = True
    allows_bfloat16 = True

    def shapes(self, x: Shape) -> list[Shape]:
        return [x] * len(self.spec.top)

    def forward(self, run: Run, x: Array) -> tuple[list[Array], None]:
        return [x] * len(self.spec.top), None

    def backward(self, run: Run, saved: None, *dys: Array) -> Array:
        return functools.reduce(run.ops.add, dys)

    def to_onnx(self, b: Builder, x: Value) -> list[Value]:
        return [x] * len(self.spec.top)
