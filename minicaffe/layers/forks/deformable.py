"""Convolution whose taps are moved by a learned field."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, Window
from minicaffe.errors import shape_text
from minicaffe.layers.base import Run
from minicaffe.layers.checks import need_images, positive, wrong_shape
from minicaffe.layers.convolution import Convolution, Sliding
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks.sampling import Samples, clamped, onnx_all, onnx_samples
from minicaffe.layers.registry import register

ONE_PIXEL = Window((1, 1), (1, 1), (0, 0), (1, 1))


@register("DeformableConvolution")
class DeformableConvolution(Convolution):
    """Convolution of the first bottom, whose taps the second moves. From Deformable ConvNets.

    The offsets are N x 2 K G x the top's size: a row and a column for each of the K taps, in each of G =
    `deformable_group` runs of channels. Taps are read as FlowWarp reads. The input's gradient is the true
    one.
    """

    bottom_count, top_count = (2, 2), (1, 1)
    param_name = "deformable_convolution_param"
    allows_bfloat16 = exports_any_size = False

    def setup(self) -> None:
        Sliding.setup(self)
        self.count, self.fields = 1, positive(self, "deformable_convolution_param.deformable_group")

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        x, offsets = bottoms
        need_images(self, 0, x)
        if x[1] % self.fields:
            raise wrong_shape(self, 0, x, f"have channels that divide into {self.fields} deformable groups")
        (top,) = super().shapes(x)
        if offsets != (wanted := (x[0], 2 * self.fields * math.prod(self.window(2).kernel), *top[2:])):
            raise wrong_shape(self, 1, offsets, f"be {shape_text(wanted)}")
        return [top]

    def _taps(self, size: Shape) -> np.ndarray:
        """K x 2 x h x w: where the taps lie before they are moved."""
        kernel, stride, pad, dilation = (np.reshape(part, (2, 1, 1)) for part in self.window(2))
        starts = np.indices(size) * stride - pad
        return np.stack(
            [starts + np.reshape(tap, (2, 1, 1)) * dilation for tap in np.ndindex(*kernel.ravel())]
        )

    def forward(self, run: Run, *inputs: Array, **_: Any) -> tuple[list[Array], Any]:
        (x, offsets, w, *bias), ops, xp = inputs, run.ops, run.xp
        (items, channels, *size), taps = x.shape, self._taps(offsets.shape[2:])
        images = ops.reshape(x, (items * self.fields, channels // self.fields, *size))
        at = ops.reshape(offsets, (len(images), *taps.shape)) + ops.asarray(taps.astype(ops.dtype))
        axes = (
            clamped(xp, at[:, :, i], n, (at[:, :, i] >= 0) & (at[:, :, i] < n)) for i, n in enumerate(size)
        )
        samples = Samples.take(
            run, images, np.arange(len(images), dtype=np.int32).reshape(-1, 1, 1, 1), *axes
        )
        columns = ops.reshape(
            xp.moveaxis(samples.values(run), -1, 1), (items, channels * len(taps), *taps.shape[2:])
        )
        flat = w.reshape(len(w), math.prod(w.shape[1:]), 1, 1)
        y = ops.convolve(columns, flat, ONE_PIXEL, self.settings.group, *bias)
        return [y], (samples, columns, flat, [each.shape for each in inputs])

    def backward(self, run: Run, saved: Any, *dys: Array) -> list[Array | None]:
        (samples, columns, flat, shapes), (dy,), ops, groups = saved, dys, run.ops, self.settings.group
        dcolumns = ops.convolve_input_grad(dy, flat, dy.shape[2:], ONE_PIXEL, groups)
        by_tap = ops.reshape(dcolumns, (*samples.shape[:2], math.prod(shapes[2][2:]), *dy.shape[2:]))
        dsamples = run.xp.moveaxis(by_tap, 1, -1)
        diffs = [
            samples.image_grad(run, dsamples),
            run.xp.stack(samples.position_grads(run, dsamples), 2),
            ops.convolve_weight_grad(columns, dy, ONE_PIXEL, groups),
            ops.channel_sum(dy),
        ]
        return [ops.reshape(diff, shape) for diff, shape in zip(diffs, shapes)]

    def to_onnx(self, b: Builder, *inputs: Any) -> list[Value]:
        (x, offsets, w, *bias), (_, channels, *size) = inputs, b.bottom_shapes[0]
        taps = self._taps(b.bottom_shapes[1][2:]).astype(float)
        moved = offsets.reshape(-1, *taps.shape) + taps
        at = moved.transpose(0, 1, 3, 4, 2).reshape(0, -1, taps.shape[3], 2).take([1, 0], 3)
        inside = onnx_all((at >= 0.0) & (at < np.array(size[::-1], float)))
        columns = onnx_samples(x.reshape(-1, channels // self.fields, *size), at, "border") * inside
        columns = columns.reshape(-1, channels * len(taps), *taps.shape[2:])
        return [columns.op("Conv", w.reshape(len(w), -1, 1, 1), *bias, group=self.settings.group)]
