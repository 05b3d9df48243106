"""Scaling to unit length."""

from __future__ import annotations

import numpy as np

from minicaffe.backends.ops import Array, Shape, product
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import need_axes
from minicaffe.layers.exporting import Builder, Value, per_channel
from minicaffe.layers.registry import register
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
