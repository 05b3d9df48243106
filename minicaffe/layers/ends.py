"""Layers that only start or end a path through the net."""

from __future__ import annotations

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import MANY, Layer, Param, Run
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register


@register("Parameter")
class Parameter(Layer):
    """The top is a learned blob of the given `shape`, which starts at zero unless there is a `filler`."""

    bottom_count = (0, 0)

    def shapes(self) -> Shape:
        shape = tuple(self.spec.parameter_param.shape.dim)
        if min(shape, default=0) < 0:
            raise self.error("parameter_param.shape", f"a dim cannot be negative, got {min(shape)}")
        return shape

    def params(self) -> list[Param]:
        settings = self.spec.parameter_param
        return [Param(self.shapes(), settings.filler if settings.HasField("filler") else None)]

    def forward(self, run: Run, blob: Array) -> tuple[Array, None]:
        return blob.copy(), None  # the solver updates the blob in its own memory

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return dy

    def to_onnx(self, b: Builder, blob: np.ndarray) -> Value:
        return b.op("Identity", blob)


@register("Silence")
class Silence(Layer):
    """Consumes its bottoms, so that they are not outputs of the net."""

    bottom_count = (1, MANY)
    top_count = (0, 0)

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        return []

    def forward(self, run: Run, *bottoms: Array) -> tuple[list[Array], None]:
        return [], None

    def to_onnx(self, b: Builder, *bottoms: Value) -> list[Value]:
        return []
