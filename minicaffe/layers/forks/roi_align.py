"""Regions sampled bilinearly on a grid."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, product
from minicaffe.errors import shape_text
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_images, positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks.roi_pooling import OfRegions
from minicaffe.layers.forks.sampling import Samples, clamped, onnx_all, onnx_samples
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN


class RegionSampling(OfRegions):
    bins: Shape  # how many steps of the grid span a region

    def span(self, low: Any, high: Any, rounded: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Where the grid starts in the features, and its length. It is given arrays, or ONNX values."""
        raise NotImplementedError

    def counts(self, length: Any) -> Any:
        """Whether a region of this length gives anything but 0."""
        return length >= -math.inf

    def shapes(self, x: Shape, regions: Shape) -> Shape:
        if not all(x):
            raise wrong_shape(self, 0, x, "have something to sample")
        return super().shapes(x, regions)

    def forward(self, run: Run, x: Array, regions: Array) -> tuple[Array, Samples]:
        xp, rows = run.xp, run.ops.reshape(regions, (len(regions), 5, 1, 1))
        start, length = self.span(
            rows[:, 1:3], rows[:, 3:], lambda at: xp.sign(at) * xp.floor(xp.abs(at) + 0.5)
        )
        length, counts = xp.maximum(length, 0), self.counts(length)
        axes = []
        for axis, steps in enumerate(np.indices(self.size, run.ops.dtype, sparse=True)):
            at = start[:, 1 - axis] + run.ops.asarray(steps) * (length[:, 1 - axis] / self.bins[axis])
            size = x.shape[2 + axis]
            axes.append(clamped(xp, at, size, (at >= -0.5) & (at <= size - 0.5) & counts[:, 1 - axis]))
        samples = Samples.take(run, x, self.indices(run, rows[:, 0], len(x), "image index"), *axes)
        return xp.moveaxis(samples.values(run), -1, 1), samples

    def backward(self, run: Run, samples: Samples, dy: Array) -> list[Array]:
        return [samples.image_grad(run, run.xp.moveaxis(dy, 1, -1))]

    def to_onnx(self, b: Builder, x: Value, regions: Value) -> Value:
        images, low, high = regions.reshape(-1, 1, 1, 5).split(3, 3, [1, 2, 2])
        start, length = self.span(low, high, lambda at: at.op("Sign") * (at.op("Abs") + 0.5).op("Floor"))
        steps = np.moveaxis(np.indices(self.size, float)[::-1], 0, -1)
        at = start + length.op("Max", 0.0) / np.array(self.bins[::-1], float) * steps
        inside = (at >= -0.5) & (x.shape().take([3, 2]).floats() - 0.5 >= at) & self.counts(length)
        # Every image is sampled for every region, since there is nearly always one image.
        everywhere = at.reshape(1, -1, self.size[1], 2).op("Expand", b.sizes(x.shape(0, 1), 1, 1, 1))
        by_region = (
            onnx_samples(x, everywhere, "border").reshape(0, 0, -1, *self.size).transpose(2, 0, 1, 3, 4)
        )
        return by_region.op("GatherND", images.reshape(-1, 1).ints(), batch_dims=1) * onnx_all(inside)


@register("ROIAlign")
class ROIAlign(RegionSampling):
    """Samples each region at the corners of `pooled_h` x `pooled_w` bins, so the top has one more row and one
    more column than that. From Cascade R-CNN, whose nets then pool by 2 x 2. Regions are as in ROIPooling,
    but are not rounded.
    """

    def setup(self) -> None:
        self.bins = positive(self, "roi_pooling_param.pooled_h"), positive(self, "roi_pooling_param.pooled_w")
        self.size = self.bins[0] + 1, self.bins[1] + 1

    def span(self, low: Any, high: Any, rounded: Callable[[Any], Any]) -> tuple[Any, Any]:
        settings = self.spec.roi_pooling_param
        margin = (high - low + 1.0) * settings.pad_ratio
        start, stop = ((end * settings.spatial_scale - 0.5) for end in (low - margin, high + margin))
        return start, stop - start

    def counts(self, length: Any) -> Any:
        return length > 0.0


@register("ROIWarping")
class ROIWarping(RegionSampling):
    """Samples each region at the first corner of each of `pooled_h` x `pooled_w` bins. From MNC.

    Regions are as in ROIPooling. Unlike the fork, it passes no gradient to them.
    """

    def setup(self) -> None:
        self.size = self.bins = (
            positive(self, "roi_warping_param.pooled_h"),
            positive(self, "roi_warping_param.pooled_w"),
        )
        if self.phase == TRAIN:
            self.warn("type", "the regions get no gradient here, though they do in MNC's fork")

    def span(self, low: Any, high: Any, rounded: Callable[[Any], Any]) -> tuple[Any, Any]:
        start, stop = (rounded(end * self.spec.roi_warping_param.spatial_scale) for end in (low, high))
        return start, stop - start


@register("MaskPooling")
class MaskPooling(Layer):
    """The first bottom times the second, which has one channel. From MNC."""

    bottom_count = (2, 2)
    keeps_positions = True

    def shapes(self, x: Shape, mask: Shape) -> Shape:
        need_images(self, 0, x)
        if mask != (wanted := (x[0], 1, *x[2:])):
            raise wrong_shape(self, 1, mask, f"be {shape_text(wanted)}")
        return x

    def forward(self, run: Run, x: Array, mask: Array) -> tuple[Array, tuple[Array, Array]]:
        return run.ops.elementwise(product, x, mask), (x, mask)

    def backward(self, run: Run, saved: tuple[Array, Array], dy: Array) -> list[Array]:
        x, mask = saved
        return [run.ops.elementwise(product, dy, mask), run.ops.total(product, (1,), dy, x)]

    def to_onnx(self, b: Builder, x: Value, mask: Value) -> Value:
        return x * mask
