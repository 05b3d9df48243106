"""Element-wise combinations of bottoms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from minicaffe.backends.ops import Array, Shape, product
from minicaffe.errors import quoted, shape_text
from minicaffe.layers.activations import linear
from minicaffe.layers.base import MANY, Layer, Run
from minicaffe.layers.checks import wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import EltwiseParameter, LayerParameter


def _maximum(xp: Any, a: Array, b: Array) -> Array:
    return xp.maximum(a, b)


def _fold(run: Run, formula: Callable[..., Array], *xs: Array) -> Array:
    return functools.reduce(functools.partial(run.ops.elementwise, formula), xs)


@register("Eltwise")
class Eltwise(Layer):
    """The SUM (weighted by `coeff`), PROD or MAX of bottoms of one shape.

    In a tie for MAX the gradient goes to the earliest bottom, except that the second beats the first.
    """

    bottom_count = (2, MANY)
    keeps_positions = True
    allows_bfloat16 = True

    def setup(self) -> None:
        settings, count = self.spec.eltwise_param, len(self.spec.bottom)
        self.operation, self.coefficients = settings.operation, list(settings.coeff) or [1.0] * count
        if len(self.coefficients) != count:
            message = f"there are {len(self.coefficients)} coefficients for {count} bottoms"
            raise self.error("eltwise_param.coeff", message, "give one coeff for each bottom, or none")
        if settings.coeff and self.operation == EltwiseParameter.PROD:
            raise self.error("eltwise_param.coeff", "coeff is only for SUM", "remove it")
        if settings.coeff and self.operation == EltwiseParameter.MAX:
            self.warn("eltwise_param.coeff", "coeff has no effect with MAX")
        self.is_sum = self.operation == EltwiseParameter.SUM

    def shapes(self, *bottoms: Shape) -> Shape:
        for index, shape in enumerate(bottoms):
            if shape != bottoms[0]:
                raise wrong_shape(
                    self, index, shape, f"be {shape_text(bottoms[0])}, like {quoted(self.spec.bottom[0])}"
                )
        return bottoms[0]

    def forward(self, run: Run, *xs: Array) -> tuple[Array, Any]:
        if self.is_sum:
            terms = (x if c == 1 else c * x for c, x in zip(self.coefficients, xs))
            return functools.reduce(run.ops.add, terms), None
        y = _fold(run, product if self.operation == EltwiseParameter.PROD else _maximum, *xs)
        return y, (xs, y)

    def backward(self, run: Run, saved: Any, dy: Array) -> list[Array | None]:
        if self.is_sum:
            return [dy if c == 1 else c * dy for c in self.coefficients]
        xs, y = saved
        if self.operation == EltwiseParameter.PROD:  # never y / x, which fails at 0
            return [
                _fold(run, product, dy, *xs[:i], *xs[i + 1 :]) if needed else None
                for i, needed in enumerate(run.needs)
            ]
        dxs: list[Array | None] = [None] * len(xs)
        for i in (1, 0, *range(2, len(xs))):
            dxs[i] = dy * (xs[i] == y)
            dy = dy - dxs[i]
        return dxs

    def to_onnx(self, b: Builder, *bottoms: Value) -> Value:
        settings = self.spec.eltwise_param
        op_type = {EltwiseParameter.SUM: "Add", EltwiseParameter.PROD: "Mul"}.get(settings.operation, "Max")
        if op_type == "Add" and settings.coeff:
            bottoms = tuple(linear(x, coeff, 0) for x, coeff in zip(bottoms, settings.coeff))
        return functools.reduce(functools.partial(b.op, op_type), bottoms)

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        return [EltwiseParameter.EltwiseOp.Name(spec.eltwise_param.operation)]
