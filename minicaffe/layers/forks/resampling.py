"""Resizing with a filter along each axis, as FlowNet and MNC do."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_images, positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks import boxes
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import ResampleParameter

Filters = tuple[np.ndarray, np.ndarray]  # new rows x old rows, and new columns x old columns


def _filtered(run: Run, x: Array, filters: Filters) -> Array:
    for matrix in filters[::-1]:  # the columns; then the rows, which have become the last axis
        rows = run.ops.reshape(x, (math.prod(x.shape[:3]), x.shape[3]))
        y = run.ops.matmul(rows, run.ops.asarray(matrix.T.astype(run.ops.dtype)))
        x = run.xp.swapaxes(y.reshape(*x.shape[:3], len(matrix)), 2, 3)
    return x


def _normalized(weights: np.ndarray) -> np.ndarray:
    sums = weights.sum(axis=1, keepdims=True)
    return weights / np.where(sums, sums, 1)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(distance), 0)


def _cubic(distance: np.ndarray) -> np.ndarray:
    d = np.abs(distance)
    return np.where(d <= 1, d * d * (1.5 * d - 2.5) + 1, (d < 2) * (d * (d * (2.5 - 0.5 * d) - 4) + 2))


class Filtering(Layer):
    """The top has the size of a second bottom, or else the one that `size_fields` give."""

    bottom_count = (1, 2)
    fixed_bottoms: tuple[int, ...] = (1,)
    family = Family.POOLING
    exports_any_size = False
    size_fields: ClassVar[tuple[str, str]]

    def filters(self, old: Shape, new: Shape) -> Filters:
        raise NotImplementedError

    def shapes(self, x: Shape, like: Shape | None = None) -> Shape:
        need_images(self, 0, x)
        if like is not None:
            need_images(self, 1, like)
        size = tuple(positive(self, field) for field in self.size_fields) if like is None else like[2:]
        if not all(x[2:] + size):
            raise wrong_shape(self, 0, x, "have pixels, and so must the top")
        return x[:2] + size

    def filters_for(self, *bottoms: Shape) -> Filters:
        return self.filters(bottoms[0][2:], self.shapes(*bottoms)[2:])

    def forward(self, run: Run, *bottoms: Array) -> tuple[Array, Any]:
        shapes = [bottom.shape for bottom in bottoms]
        return _filtered(run, bottoms[0], self.filters_for(*shapes)), shapes

    def backward(self, run: Run, shapes: Any, dy: Array) -> list[Array]:
        down, across = self.filters_for(*shapes)
        return [_filtered(run, dy, (down.T, across.T))]

    def to_onnx(self, b: Builder, x: Value, *_: Value) -> Value:
        down, across = self.filters_for(*b.bottom_shapes)
        return b.value(down) @ (x @ across.T)


@register("Resample")
class Resample(Filtering):
    """Resizes to `height` x `width`, or to the size of a second bottom. From FlowNet.

    With `antialias`, shrinking either axis widens the filter of both. As in the fork, each axis takes its
    half-pixel shift from the other's factor. The fork has no gradient; this is the true one.
    """

    size_fields = ("resample_param.height", "resample_param.width")

    def filters(self, old: Shape, new: Shape) -> Filters:
        settings, factors = self.spec.resample_param, np.array(old, np.float32) / np.array(new, np.float32)
        shape, reach = (_cubic, 4) if settings.type == ResampleParameter.CUBIC else (_triangle, 2)
        smooths = settings.antialias and factors.max() > 1

        def along(size: int, count: int, factor: Any, other: Any) -> np.ndarray:
            centres, pixels = (
                (np.arange(count, dtype=np.float32) * factor + other / 2 - 0.5)[:, None],
                np.arange(size),
            )
            nearest, width = boxes.round_half_away(centres), factor if smooths else 1
            if settings.type == ResampleParameter.NEAREST:
                return (pixels == nearest.clip(0, size - 1)).astype(float)
            radius = 2 if factor < 1 else math.ceil(reach * width)
            return _normalized(shape((centres - pixels) / width) * (np.abs(pixels - nearest) <= radius))

        return along(old[0], new[0], *factors), along(old[1], new[1], *factors[::-1])


@register("Downsample")
class Downsample(Filtering):
    """Shrinks to `top_height` x `top_width`, or to the size of a second bottom, with the corners aligned and
    a triangular filter. From FlowNet, where it prepares the true flow; it passes no gradient.

    Values that are NaN are left out. The result is NaN where they weigh over half as much as the rest.
    """

    fixed_bottoms = (0, 1)
    size_fields = ("downsample_param.top_height", "downsample_param.top_width")

    def filters(self, old: Shape, new: Shape) -> Filters:
        def along(size: int, count: int) -> np.ndarray:
            step, pixels = (size - 1) / max(count - 1, 1) or 1, np.arange(size)
            centres = np.linspace(0, size - 1, count)[:, None]
            is_near = np.abs(pixels - boxes.round_half_away(centres)) <= math.ceil(step)
            return _normalized(_triangle((pixels - centres) / step) * is_near)

        return along(old[0], new[0]), along(old[1], new[1])

    def forward(self, run: Run, *bottoms: Array) -> tuple[Array, Any]:
        xp, x, filters = run.xp, bottoms[0], self.filters_for(*(bottom.shape for bottom in bottoms))
        known = ~xp.isnan(x)
        weight = _filtered(run, known.astype(x.dtype), filters)
        y = _filtered(run, xp.where(known, x, 0), filters) / xp.maximum(weight, 0.5)
        return xp.where(1 - weight > weight / 2, math.nan, y), None

    def backward(self, run: Run, shapes: Any, dy: Array) -> list[Array]:
        return []

    def to_onnx(self, b: Builder, x: Value, *_: Value) -> Value:
        unknown = x.op("IsNaN")
        weight = super().to_onnx(b, unknown.op("Not").floats())
        y = super().to_onnx(b, b.where(unknown, 0.0, x)) / weight
        return b.where(1.0 - weight > weight / 2.0, math.nan, y)


@register("MaskResize")
class MaskResize(Filtering):
    """Bilinear resizing to `output_height` x `output_width`, with the first pixels aligned. From MNC."""

    bottom_count = (1, 1)
    size_fields = ("mask_resize_param.output_height", "mask_resize_param.output_width")

    def filters(self, old: Shape, new: Shape) -> Filters:
        def along(size: int, count: int) -> np.ndarray:
            centres = (np.arange(count, dtype=np.float32) * (np.float32(size) / count))[:, None]
            return _triangle(np.minimum(centres, size - 1) - np.arange(size)) * (centres <= size - 0.5)

        return along(old[0], new[0]), along(old[1], new[1])
