"""Local response normalisation."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, Window
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_images
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import LRNParameter


@register("LRN")
class LRN(Layer):
    """y = x (`k` + `alpha` m)^-`beta`, where m is the mean of x^2 over `local_size` channels round x.

    WITHIN_CHANNEL takes the mean over a square of that side instead, and has 1 in place of `k`.
    """

    family = Family.NORMALIZATION
    keeps_positions = True
    allows_bfloat16 = True

    def setup(self) -> None:
        settings = self.spec.lrn_param
        self.size, self.alpha, self.beta = settings.local_size, settings.alpha, settings.beta
        if self.size % 2 == 0:
            raise self.error("lrn_param.local_size", f"local_size must be odd, got {self.size}")
        self.across = settings.norm_region == LRNParameter.ACROSS_CHANNELS
        self.terms = (self.size, self.alpha / self.size, self.beta, settings.k)
        if not self.across and settings.k != 1:
            self.warn("lrn_param.k", "k has no effect with WITHIN_CHANNEL, where it is always 1")

    def shapes(self, x: Shape) -> Shape:
        need_images(self, 0, x)
        return x

    def _square_sum(self, run: Run, x: Array) -> Array:
        """alpha times the mean over each square. It is its own gradient."""
        window = Window((self.size,) * 2, (1, 1), (self.size // 2,) * 2, (1, 1))
        return run.ops.sum_pool(x, window, np.full(x.shape[2:], self.alpha / self.size**2))

    def forward(self, run: Run, x: Array) -> tuple[Array, Any]:
        if self.across:
            return run.ops.lrn(x, *self.terms), x
        base = 1 + self._square_sum(run, x * x)
        factor = base**-self.beta
        return x * factor, (x, base, factor)

    def backward(self, run: Run, saved: Any, dy: Array) -> Array:
        if self.across:
            return run.ops.lrn_grad(dy, saved, *self.terms)
        x, base, factor = saved
        passed = dy * factor
        return passed - 2 * self.beta * x * self._square_sum(run, passed * x / base)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        settings, size = self.spec.lrn_param, self.spec.lrn_param.local_size
        if settings.norm_region == LRNParameter.ACROSS_CHANNELS:
            return x.op("LRN", size=size, alpha=settings.alpha, beta=settings.beta, bias=settings.k)
        power = (x * x).op("AveragePool", kernel_shape=[size] * 2, pads=[size // 2] * 4, count_include_pad=1)
        return x * (power * settings.alpha + 1.0).op("Pow", -settings.beta)
