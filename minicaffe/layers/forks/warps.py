"""Warping an image by a flow field. Three forks do it, each with its own border."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.errors import shape_text
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_images, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks import onnx_boxes
from minicaffe.layers.forks.sampling import Samples, Taps, clamped, onnx_all, onnx_samples, zero_padded
from minicaffe.layers.registry import register, variant
from minicaffe.proto.caffe_pb2 import FlowWarpParameter


def _grid(run: Run, size: Shape) -> Array:
    """2 x H x W: each pixel's column and row."""
    return run.ops.asarray(np.indices(size)[::-1].astype(run.ops.dtype))


def _onnx_grid(b: Builder, x: Value) -> Value:
    return onnx_boxes.grid(b, x).reshape(1, x.shape(2), 2)


@register("Grid")
class Grid(Layer):
    """N x 2 x H x W, for a bottom of that size: each pixel's column and row. From LiteFlowNet."""

    fixed_bottoms = (0,)

    def shapes(self, x: Shape) -> Shape:
        need_images(self, 0, x)
        return x[0], 2, *x[2:]

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        return run.ops.zeros(self.shapes(x.shape)) + _grid(run, x.shape[2:]), None

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return _onnx_grid(b, x).transpose(0, 3, 1, 2).op("Expand", b.sizes(x.shape(0, 1), 1, 1, 1))


class Warping(Layer):
    """The bottoms are images and, for each pixel, where to read them: a column and then a row."""

    bottom_count = (2, 2)
    is_relative = True
    fill = 0.0
    centres_slopes = False  # on a pixel itself, take the mean of the slopes on both sides

    def inside(self, at: Any, size: Any) -> Any:
        raise NotImplementedError

    def taps(self, xp: Any, at: Array, size: int, **options: bool) -> Taps:
        return clamped(xp, at, size, self.inside(at, size), **options)

    def shapes(self, x: Shape, flow: Shape) -> Shape:
        need_images(self, 0, x)
        if flow != (wanted := (x[0], 2, *x[2:])):
            raise wrong_shape(self, 1, flow, f"be {shape_text(wanted)}")
        return x

    def sampled(self, run: Run, x: Array, at: Array, **options: bool) -> Samples:
        axes = (self.taps(run.xp, at[:, 1 - axis], size, **options) for axis, size in enumerate(x.shape[2:]))
        return Samples.take(run, x, np.arange(len(x), dtype=np.int32).reshape(-1, 1, 1), *axes)

    def forward(self, run: Run, x: Array, flow: Array) -> tuple[Array, Any]:
        xp, (height, width) = run.xp, x.shape[2:]
        at = flow + _grid(run, (height, width)) if self.is_relative else flow
        samples = self.sampled(run, x, at)
        y = xp.moveaxis(samples.values(run), -1, 1)
        if self.fill != 0:
            y = xp.where(self.inside(at[:, 1:], height) & self.inside(at[:, :1], width), y, self.fill)
        return y, (samples, x, at)

    def backward(self, run: Run, saved: Any, dy: Array) -> list[Array | None]:
        (samples, x, at), dy, dflow = saved, run.xp.moveaxis(dy, 1, -1), None
        if run.needs[1]:
            sides = [samples, self.sampled(run, x, at, from_left=True)] if self.centres_slopes else [samples]
            dflow = sum(run.xp.stack(side.position_grads(run, dy)[::-1], 1) for side in sides) / len(sides)
        return [samples.image_grad(run, dy) if run.needs[0] else None, dflow]

    def to_onnx(self, b: Builder, x: Value, flow: Value) -> Value:
        at = flow.transpose(0, 2, 3, 1) + _onnx_grid(b, x)
        inside = onnx_all(self.inside(at, x.shape().take([3, 2]).floats()))
        return b.where(inside > 0.0, onnx_samples(x, at, "border"), self.fill)


@register("FlowWarp")
class FlowWarp(Warping):
    """y[i, j] = x[i + v, j + u], bilinearly, for the bottoms x and the flow (u, v). From FlowNet 2.

    Positions below 0, or a whole pixel past the last, give `fill_value`.
    """

    def setup(self) -> None:
        self.fill = 0.0 if self.spec.flow_warp_param.fill_value == FlowWarpParameter.ZERO else math.nan

    def inside(self, at: Any, size: Any) -> Any:
        return (at >= 0.0) & (at < size)


@variant("Warp", "NVlabs/PWC-Net")
class DisplacementWarp(Warping):
    """As FlowWarp, but any position past the last pixel gives 0."""

    centres_slopes = True

    def inside(self, at: Any, size: Any) -> Any:
        return (at >= 0.0) & (size - 1.0 >= at)


@variant("Warp", "twhui/LiteFlowNet")
class CoordinateWarp(Warping):
    """The second bottom holds coordinates, as Grid plus a flow does. Pixels beyond the edge count as 0."""

    is_relative = False

    def taps(self, xp: Any, at: Array, size: int, **_: bool) -> Taps:
        return zero_padded(xp, at, size)

    def to_onnx(self, b: Builder, x: Value, flow: Value) -> Value:
        return onnx_samples(x, flow.transpose(0, 2, 3, 1), "zeros")
