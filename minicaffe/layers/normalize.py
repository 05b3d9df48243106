"""Layers that normalise each item by its own statistics."""

from __future__ import annotations

import math
from collections.abc import Callable

from minicaffe.backends.ops import Array, Shape, identity, product, square
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register


@register("MVN")
class MVN(Layer):
    """y = (x - mean) / (standard deviation + `eps`), or only x - mean without `normalize_variance`.

    The statistics cover one channel of one item, or the whole item if `across_channels`.
    The top has at least 4 axes.
    """

    family = Family.NORMALIZATION
    keeps_positions = True

    def shapes(self, x: Shape) -> Shape:
        return x + (1,) * (4 - len(x))

    def mean(self, run: Run, formula: Callable[..., Array], *arrays: Array) -> Array:
        first, shape = 1 if self.spec.mvn_param.across_channels else 2, arrays[0].shape
        return run.ops.total(formula, tuple(range(first, len(shape))), *arrays) / max(
            math.prod(shape[first:]), 1
        )

    def forward(self, run: Run, x: Array) -> tuple[Array, tuple[Shape, Array, Array]]:
        y, deviation = run.ops.reshape(x, self.shapes(x.shape)), None
        y = y - self.mean(run, identity, y)
        if self.spec.mvn_param.normalize_variance:
            deviation = run.xp.sqrt(self.mean(run, square, y))
            y = y / (deviation + self.spec.mvn_param.eps)
        return y, (x.shape, y, deviation)

    def backward(self, run: Run, saved: tuple[Shape, Array, Array], dy: Array) -> Array:
        shape, y, deviation = saved
        dx = dy - self.mean(run, identity, dy)
        if deviation is not None:
            along_y = self.mean(run, product, dy, y) / run.xp.where(deviation > 0, deviation, 1)
            dx = dx / (deviation + self.spec.mvn_param.eps) - y * along_y
        return run.ops.reshape(dx, shape)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        settings, rank = self.spec.mvn_param, b.rank
        axes = list(range(1 if settings.across_channels else 2, max(rank, 4)))
        x = x.unsqueeze(*range(rank, 4))
        y = x - x.op("ReduceMean", axes=axes)
        return (
            y / ((y * y).op("ReduceMean", axes=axes).op("Sqrt") + settings.eps)
            if settings.normalize_variance
            else y
        )
