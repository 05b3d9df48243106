"""Scaling to unit length."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, identity, product, square
from minicaffe.errors import quoted
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import need_axes, wrong_shape
from minicaffe.layers.exporting import Builder, Value, per_channel
from minicaffe.layers.registry import register, variant
from minicaffe.proto.caffe_pb2 import FillerParameter


@register("Normalize")
class Normalize(Layer):
    """y = s x / sqrt(sum(x^2) + `eps`). From SSD.

    The sum covers a whole item if `across_spatial`, and otherwise the channels at one position.
    The blob s has one value for each channel, or one in all if `channel_shared`. It starts at 1.
    """

    family = Family.NORMALIZATION
    keeps_positions = True

    def shapes(self, x: Shape) -> Shape:
        need_axes(self, 0, x, 2)
        return x

    def params(self, x: Shape) -> list[Param]:
        settings = self.spec.norm_param
        filler = settings.scale_filler if settings.HasField("scale_filler") else FillerParameter(value=1)
        return [Param(() if settings.channel_shared else x[1:2], filler)]

    def dot(self, run: Run, a: Array, b: Array) -> Array:
        return run.ops.total(
            product, tuple(range(1, a.ndim if self.spec.norm_param.across_spatial else 2)), a, b
        )

    def forward(self, run: Run, x: Array, scale: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        inverse = 1 / run.xp.sqrt(self.dot(run, x, x) + self.spec.norm_param.eps)
        unit, zeros = x * inverse, run.ops.zeros(x.shape[1:2])
        return run.ops.affine(unit, zeros + scale, zeros), (unit, inverse, scale)

    def backward(self, run: Run, saved: tuple[Array, Array, Array], dy: Array) -> list[Array]:
        unit, inverse, scale = saved
        zeros = run.ops.zeros(unit.shape[1:2])
        sums = run.ops.affine_grad_sums(dy, unit, zeros, None)[1]
        scaled = run.ops.affine(dy, zeros + scale, zeros)
        return [(scaled - unit * self.dot(run, scaled, unit)) * inverse, sums if scale.ndim else sums.sum()]

    def to_onnx(self, b: Builder, x: Value, scale: np.ndarray) -> Value:
        settings = self.spec.norm_param
        axes = range(1, b.rank) if settings.across_spatial else [1]
        return (
            x
            / (x.op("ReduceSumSquare", axes=list(axes)) + settings.eps).op("Sqrt")
            * per_channel(scale, b.rank)
        )

    def from_stored(self, arrays: list[Any]) -> list[Any]:
        if not arrays and not self.spec.HasField("norm_param"):
            message = "the weights have no scale for it, so it is not SSD's Normalize"
            raise self.error("type", message, "for the one with no blob, use --fork happynear/caffe-windows")
        return arrays


@variant(
    "Normalize",
    "happynear/caffe-windows",
    possible=lambda spec: not spec.HasField("norm_param"),
    certain=lambda spec: spec.HasField("normalize_param") or len(spec.top) == 2,
)
class UnitLength(Layer):
    """With `normalize_param` or a second top. It has no blob: y = x / n across the channels, where n is
    sqrt(sum(x^2) + 1e-6), or sum(|x|) + 1e-6 for "L1". The second top is n. Both have 4 axes.
    """

    top_count = (1, 2)
    family = Family.NORMALIZATION
    keeps_positions = True
    eps = 1e-6

    def setup(self) -> None:
        kind = self.spec.normalize_param.normalize_type
        if kind not in ("L1", "L2"):
            message = f'normalize_type must be "L1" or "L2", got {quoted(kind)}'
            raise self.error("normalize_param.normalize_type", message)
        self.is_l2 = kind == "L2"

    def shapes(self, x: Shape) -> list[Shape]:
        if not 2 <= len(x) <= 4:
            raise wrong_shape(self, 0, x, "have 2 to 4 axes")
        top = x + (1,) * (4 - len(x))
        return [top, (top[0], 1, *top[2:])][: len(self.spec.top)]

    def forward(self, run: Run, x: Array) -> tuple[list[Array], tuple[Array, Array, Shape]]:
        xp, images = run.xp, run.ops.reshape(x, self.shapes(x.shape)[0])
        sums = (
            run.ops.total(square, (1,), images)
            if self.is_l2
            else run.ops.total(identity, (1,), xp.abs(images))
        )
        norm = xp.sqrt(sums + self.eps) if self.is_l2 else sums + self.eps
        y = images / norm
        return [y, norm][: len(self.spec.top)], (y, norm, x.shape)

    def backward(self, run: Run, saved: tuple[Array, Array, Shape], dy: Array, *dnorm: Array) -> Array:
        y, norm, shape = saved
        along = -run.ops.total(product, (1,), dy, y) / norm
        if dnorm and self.spec.normalize_param.bp_norm:
            along = along + dnorm[0]
        return run.ops.reshape(dy / norm + (y if self.is_l2 else run.xp.sign(y)) * along, shape)

    def to_onnx(self, b: Builder, x: Value) -> list[Value]:
        x = x.unsqueeze(*range(b.rank, 4))
        sums = x.op("ReduceSumSquare" if self.is_l2 else "ReduceL1", axes=[1]) + self.eps
        norm = sums.op("Sqrt") if self.is_l2 else sums
        return [x / norm, norm][: len(self.spec.top)]
