"""The rectifier with a learned slope."""

from __future__ import annotations

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import need_axes
from minicaffe.layers.exporting import Builder, Value, per_channel
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import FillerParameter


@register("PReLU")
class PReLU(Layer):
    """y = max(x, 0) + a min(x, 0).

    The blob a has one slope for each channel, or one in all if `channel_shared`. It starts at 0.25.
    """

    family = Family.ACTIVATION
    keeps_positions = True

    def setup(self) -> None:
        settings = self.spec.prelu_param
        self.filler = settings.filler if settings.HasField("filler") else FillerParameter(value=0.25)
        self.is_shared = settings.channel_shared

    def shapes(self, x: Shape) -> Shape:
        need_axes(self, 0, x, 2)
        return x

    def params(self, x: Shape) -> list[Param]:
        return [Param(() if self.is_shared else x[1:2], self.filler)]

    def forward(self, run: Run, x: Array, slopes: Array) -> tuple[Array, tuple[Array, Array]]:
        return run.ops.rectify(x, slopes if slopes.ndim else slopes + run.xp.zeros(x.shape[1], x.dtype)), (
            x,
            slopes,
        )

    def backward(self, run: Run, saved: tuple[Array, Array], dy: Array) -> list[Array]:
        ops, (x, slopes) = run.ops, saved
        leaking, zeros = dy * (x <= 0), ops.zeros(x.shape[1:2])
        dx = (
            ops.affine_grad(leaking, dy, zeros + slopes - 1, zeros + 1, zeros, None) if run.needs[0] else None
        )
        if not run.needs[1]:
            return [dx]
        sums = ops.affine_grad_sums(leaking, x, zeros, None)[1]
        return [dx, sums if slopes.ndim else sums.sum()]

    def to_onnx(self, b: Builder, x: Value, slopes: np.ndarray) -> Value:
        return x.op("PRelu", per_channel(slopes, b.rank))
