"""FlowNet's cost volume."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, Window, product, product_plus
from minicaffe.errors import shape_text
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_images, positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import CorrelationParameter

Region = tuple[slice, ...]


def _distance(xp: Any, a: Array, b: Array) -> Array:
    return xp.abs(a - b)


def _distance_slope(xp: Any, a: Array, b: Array, dy: Array) -> Array:
    return xp.sign(a - b) * dy


@register("Correlation")
class Correlation(Layer):
    """Compares each patch of the first bottom with the patches round it in the second. From FlowNet.

    There is a channel for each displacement up to `max_displacement`, in steps of `stride_2`, row by row. It
    holds the mean of a b over the patch and the channels, or of |a - b| for SUBTRACT, whose gradient is the
    true one.
    """

    bottom_count = (2, 2)
    family = Family.CONVOLUTION
    exports_any_size = False

    def setup(self) -> None:
        self.settings = settings = self.spec.correlation_param
        self.kernel, self.stride, step = (
            positive(self, f"correlation_param.{name}") for name in ("kernel_size", "stride_1", "stride_2")
        )
        if self.kernel % 2 == 0:
            raise self.error("correlation_param.kernel_size", f"kernel_size must be odd, got {self.kernel}")
        reach = settings.max_displacement // step * step
        self.moves = range(-reach, reach + 1, step)
        self.multiplies = settings.correlation_type == CorrelationParameter.MULTIPLY
        self.window = Window((self.kernel,) * 2, (self.stride,) * 2, (0, 0), (1, 1))

    def shapes(self, a: Shape, b: Shape) -> Shape:
        need_images(self, 0, a)
        if b != a:
            raise wrong_shape(self, 1, b, f"be {shape_text(a)}, like the first")
        lost = 2 * (self.settings.max_displacement - self.settings.pad) + self.kernel - 1
        if min(a[2:]) <= lost or not a[1]:
            raise wrong_shape(
                self, 0, a, "be larger than the border that max_displacement takes", "raise pad"
            )
        return a[0], len(self.moves) ** 2, *(-((lost - size) // self.stride) for size in a[2:])

    def _regions(self, x: Shape) -> tuple[Region, list[Region]]:
        """What is compared in the padded first bottom, and in the second for each displacement."""
        start, step = self.settings.max_displacement, self.stride if self.kernel == 1 else 1
        spans = [(size - 1) * self.stride + self.kernel for size in self.shapes(x, x)[2:]]

        def region(*moves: int) -> Region:
            return (
                slice(None),
                slice(None),
                *(slice(start + m, start + m + n, step) for m, n in zip(moves, spans)),
            )

        return region(0, 0), [region(down, across) for down in self.moves for across in self.moves]

    def _padding(self, x: Shape) -> tuple[Shape, Region]:
        pad = self.settings.pad
        inside = (slice(None), slice(None), *(slice(pad, pad + size) for size in x[2:]))
        return (*x[:2], *(size + 2 * pad for size in x[2:])), inside

    def forward(self, run: Run, a: Array, b: Array) -> tuple[Array, Any]:
        ops, shape, (centre, moved) = run.ops, a.shape, self._regions(a.shape)
        a, b = (ops.pad_into(x, *self._padding(shape)) for x in (a, b))
        patches, formula = a[centre], product if self.multiplies else _distance
        y = ops.concatenate([ops.total(formula, (1,), patches, b[region]) for region in moved], 1)
        if self.kernel > 1:
            y = ops.sum_pool(y, self.window, np.ones(self.shapes(shape, shape)[2:]))
        return y / (self.kernel**2 * shape[1]), (patches, b, shape)

    def backward(self, run: Run, saved: Any, dy: Array) -> list[Array]:
        ops, (patches, b, shape) = run.ops, saved
        (centre, moved), (padded, inside) = self._regions(shape), self._padding(shape)
        dy = dy / (self.kernel**2 * shape[1])
        if self.kernel > 1:
            dy = ops.sum_pool_grad(dy, self.window, np.ones(dy.shape[2:]), patches.shape[2:])
        da, db = ops.zeros(patches.shape), ops.zeros(padded)
        for index, region in enumerate(moved):
            share = dy[:, index : index + 1]
            if self.multiplies:
                da, for_b = (
                    ops.elementwise(product_plus, b[region], share, da),
                    ops.elementwise(product, patches, share),
                )
            else:
                for_b = ops.elementwise(_distance_slope, b[region], patches, share)
                da = da - for_b
            db = ops.add(ops.pad_into(for_b, padded, region), db)
        return [ops.pad_into(da, padded, centre)[inside], db[inside]]

    def multiply_adds(self, a: Shape, b: Shape) -> int:
        return math.prod(self.shapes(a, b)) * a[1] * self.kernel**2

    def to_onnx(self, b: Builder, first: Value, second: Value) -> Value:
        def part(x: Value, region: Region) -> Value:
            starts, stops, steps = zip(*((span.start, span.stop, span.step) for span in region[2:]))
            return x.op("Slice", starts, stops, [2, 3], steps)

        centre, moved = self._regions(b.bottom_shapes[0])
        first, second = (
            x.op("Pad", [0, 0, self.settings.pad, self.settings.pad] * 2) for x in (first, second)
        )
        patches, others = part(first, centre), (part(second, region) for region in moved)
        costs = (patches * other if self.multiplies else (patches - other).op("Abs") for other in others)
        y = b.concat([cost.op("ReduceMean", axes=[1]) for cost in costs], 1)
        return (
            y.op("AveragePool", kernel_shape=self.window.kernel, strides=self.window.stride)
            if self.kernel > 1
            else y
        )
