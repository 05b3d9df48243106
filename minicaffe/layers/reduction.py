"""Layers that boil axes down: to a sum, or to their largest entries."""

from __future__ import annotations

import math
from typing import Any

from minicaffe.backends.ops import Array, Shape, identity, square
from minicaffe.layers.activations import linear
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_axes, positive
from minicaffe.layers.exporting import END, Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import ReductionParameter


def _magnitude(xp: Any, x: Array) -> Array:
    return xp.abs(x)


@register("Reduction")
class Reduction(Layer):
    """y = `coeff` times the SUM, ASUM (of |x|), SUMSQ (of x^2) or MEAN over all the axes from `axis` on."""

    def setup(self) -> None:
        self.operation = self.spec.reduction_param.operation

    def shapes(self, x: Shape) -> Shape:
        return x[: self.axis(self.spec.reduction_param.axis, x, "reduction_param.axis")]

    def factor(self, reduced: Shape) -> float:
        count = math.prod(reduced) if self.operation == ReductionParameter.MEAN else 1
        return self.spec.reduction_param.coeff / max(count, 1)

    def forward(self, run: Run, x: Array) -> tuple[Array, Array]:
        kept, operation = self.shapes(x.shape), self.operation
        term = {ReductionParameter.ASUM: _magnitude, ReductionParameter.SUMSQ: square}.get(
            operation, identity
        )
        sums = run.ops.total(term, tuple(range(len(kept), x.ndim)), x)
        return run.ops.reshape(sums, kept) * self.factor(x.shape[len(kept) :]), x

    def backward(self, run: Run, x: Array, dy: Array) -> Array:
        reduced = x.shape[dy.ndim :]
        spread = (dy * self.factor(reduced)).reshape(dy.shape + (1,) * len(reduced))
        if self.operation == ReductionParameter.ASUM:
            return run.xp.sign(x) * spread
        if self.operation == ReductionParameter.SUMSQ:
            return x * (2 * spread)
        return run.xp.broadcast_to(spread, x.shape)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        settings = self.spec.reduction_param
        axes = list(range(settings.axis % b.rank, b.rank))
        if settings.operation == ReductionParameter.SUM:
            y = x.op("ReduceSum", axes, keepdims=0)
        else:
            others = {ReductionParameter.ASUM: "ReduceL1", ReductionParameter.SUMSQ: "ReduceSumSquare"}
            y = x.op(others.get(settings.operation, "ReduceMean"), axes=axes, keepdims=0)
        return linear(y, settings.coeff, 0)


@register("ArgMax")
class ArgMax(Layer):
    """The places of the `top_k` largest values, largest first. Of equal values, the later one wins.

    With `axis`, that axis shrinks to `top_k` and holds the places, or the values if `out_max_val`.
    Without, each item is flattened, and the top is N x 1 x `top_k`, or N x 2 x `top_k` with the values
    after the places. It has no gradient.
    """

    family = Family.OUTPUT
    is_discontinuous = True

    def setup(self) -> None:
        self.settings = self.spec.argmax_param
        self.top_k = positive(self, "argmax_param.top_k")

    def shapes(self, x: Shape) -> Shape:
        if self.settings.HasField("axis"):
            axis = self.axis(self.settings.axis, x, "argmax_param.axis")
            choices, top = x[axis], (*x[:axis], self.top_k, *x[axis + 1 :])
        else:
            need_axes(self, 0, x, 1)
            choices = math.prod(x[1:])
            top = (x[0], 1 + self.settings.out_max_val, self.top_k) + (1,) * (len(x) - 3)
        if self.top_k > choices:
            message = f"top_k is {self.top_k}, but there are only {choices} values to choose from"
            raise self.error("argmax_param.top_k", message)
        return top

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        xp, along_axis = run.xp, self.settings.HasField("axis")
        if along_axis:
            rows = xp.moveaxis(x, self.settings.axis, -1)
        else:
            rows = run.ops.reshape(x, (x.shape[0], math.prod(x.shape[1:])))
        flat = run.ops.reshape(rows, (math.prod(rows.shape[:-1]), rows.shape[-1]))
        parts = [run.ops.top_places(flat, self.top_k).reshape(*rows.shape[:-1], self.top_k)]
        if self.settings.out_max_val:
            parts.append(xp.take_along_axis(rows, parts[0].astype(xp.int32), -1))
        if along_axis:
            return xp.moveaxis(parts[-1], -1, self.settings.axis), None
        return xp.stack(parts, 1).reshape(self.shapes(x.shape)), None

    def to_onnx(self, b: Builder, x: Value) -> Value:
        settings, rank = self.spec.argmax_param, b.rank
        rows, axis = (x, settings.axis % rank) if settings.HasField("axis") else (x.reshape(0, 1, -1), 2)
        # Reversed, because of equal values ONNX takes the first and Caffe the last.
        values, places = b.ops("TopK", 2, rows.slice(axis, -1, -END, -1), [settings.top_k], axis=axis)
        if settings.HasField("axis") and settings.out_max_val:
            return values
        y = (rows.shape(axis, axis + 1) - 1 - places).floats()
        if settings.HasField("axis"):
            return y
        return (b.concat([y, values], 1) if settings.out_max_val else y).unsqueeze(*range(3, rank))
