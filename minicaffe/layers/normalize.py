"""Layers that normalise each item by its own statistics."""

from __future__ import annotations

import math
from collections.abc import Callable

from minicaffe.backends.ops import Array, Shape, identity, product, square
from minicaffe.layers.base import Layer, Param, Run
from minicaffe.layers.checks import need_axes
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import FillerParameter


@register("MVN")
class MVN(Layer):
    """y = (x - mean) / (standard deviation + `eps`), or only x - mean without `normalize_variance`.

    The statistics cover one channel of one item, or the whole item if `across_channels`.
    The top has at least 4 axes.
    """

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


@register("Normalize")
class Normalize(Layer):
    """y = s x / sqrt(sum(x^2) + `eps`). From SSD.

    The sum covers a whole item if `across_spatial`, and otherwise the channels at one position.
    The blob s has one value for each channel, or one in all if `channel_shared`. It starts at 1.
    """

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
