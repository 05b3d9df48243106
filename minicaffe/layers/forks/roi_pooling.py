"""Pooling of regions to one size."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_images, positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks.boxes import kernels, random_regions, round_half_away
from minicaffe.layers.registry import register


class OfRegions(Layer):
    """The bottoms are features, and regions as rows of (image, x0, y0, x1, y1)."""

    bottom_count = (2, 2)
    fixed_bottoms = (1,)
    size: Shape
    family = Family.POOLING

    def shapes(self, x: Shape, regions: Shape) -> Shape:
        need_images(self, 0, x)
        if not regions or math.prod(regions[1:]) != 5:
            raise wrong_shape(self, 1, regions, "have rows of 5 values (image, x0, y0, x1, y1)")
        return regions[0], x[1], *self.size

    def sample(
        self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape
    ) -> np.ndarray | None:
        return random_regions(random, shape, image) if bottom == 1 else None


class RegionPooling(OfRegions):
    on_host = True

    def edges(self, first: np.ndarray, last: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Where `count` bins between these coordinates start and stop, with one row for each region."""
        raise NotImplementedError

    def bins(self, run: Run, x: Shape, regions: np.ndarray) -> list[np.ndarray]:
        """Each region's image, and the spans of its bins' rows and columns, all within `x`."""
        # The forks work in float32, whose rounding decides where a bin ends.
        images, x0, y0, x1, y1 = regions.reshape(-1, 5, 1).swapaxes(0, 1).astype(np.float32)
        spans = self.edges(y0, y1, self.size[0]), self.edges(x0, x1, self.size[1])
        inside = (np.nan_to_num(np.stack(span, -1)).clip(0, size) for span, size in zip(spans, x[2:]))
        images = self.indices(run, images.ravel(), x[0], "image index")
        return [np.ascontiguousarray(part, np.intp) for part in (images, *inside)]


@register("ROIPooling")
class ROIPooling(RegionPooling):
    """Cuts each region into `pooled_h` x `pooled_w` bins and gives each bin's maximum. From Fast R-CNN.

    The bottoms are features, and regions as rows of (image, x0, y0, x1, y1), whose coordinates are
    multiplied by `spatial_scale` and rounded. An empty bin gives 0.
    """

    def setup(self) -> None:
        self.size = positive(self, "roi_pooling_param.pooled_h"), positive(self, "roi_pooling_param.pooled_w")

    def edges(self, first: np.ndarray, last: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        settings = self.spec.roi_pooling_param
        margin = (last - first + 1) * settings.pad_ratio
        first, last = (
            round_half_away(end * settings.spatial_scale) for end in (first - margin, last + margin)
        )
        cuts = np.arange(count + 1, dtype=np.float32) * (np.maximum(last - first + 1, 1) / count)
        return first + np.floor(cuts[:, :-1]), first + np.ceil(cuts[:, 1:])

    def forward(self, run: Run, x: np.ndarray, regions: np.ndarray) -> tuple[np.ndarray, Any]:
        bins = self.bins(run, x.shape, regions)
        return kernels().max_pool(x, bins, self.shapes(x.shape, regions.shape)), (x, bins)

    def backward(self, run: Run, saved: Any, dy: np.ndarray) -> list[np.ndarray]:
        return [kernels().max_pool_grad(dy, *saved)]

    def to_onnx(self, b: Builder, x: Value, regions: Value) -> Value:
        scale = self.spec.roi_pooling_param.spatial_scale
        regions = regions.reshape(-1, 5)
        if ratio := self.spec.roi_pooling_param.pad_ratio:
            images, low, high = regions.split(1, 3, [1, 2, 2])
            margin = (high - low + 1.0) * ratio
            regions = b.concat([images, low - margin, high + margin], 1)
        return x.op("MaxRoiPool", regions, pooled_shape=self.size, spatial_scale=scale)


@register("PSROIPooling")
class PSROIPooling(RegionPooling):
    """Cuts each region into G x G bins, where G is `group_size`. From R-FCN.

    Output (c, i, j) is the mean of channel (c G + i) G + j over bin (i, j), so the features have
    `output_dim` G^2 channels. Regions are as in ROIPooling, but are rounded before they are scaled.
    """

    def setup(self) -> None:
        self.size = (positive(self, "psroi_pooling_param.group_size"),) * 2
        self.channels = positive(self, "psroi_pooling_param.output_dim")
        self.scale = self.spec.psroi_pooling_param.spatial_scale
        if not self.scale > 0:
            raise self.error("psroi_pooling_param.spatial_scale", "spatial_scale must be given, above 0")

    def shapes(self, x: Shape, regions: Shape) -> Shape:
        count, channels, *_ = super().shapes(x, regions)
        if channels != (wanted := self.channels * math.prod(self.size)):
            raise wrong_shape(self, 0, x, f"have output_dim x group_size^2 = {wanted} channels")
        return count, self.channels, *self.size

    def edges(self, first: np.ndarray, last: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        first, last = round_half_away(first) * self.scale, (round_half_away(last) + 1) * self.scale
        cuts = first + np.arange(count + 1, dtype=np.float32) * (np.maximum(last - first, 0.1) / count)
        return np.floor(cuts[:, :-1]), np.ceil(cuts[:, 1:])

    def forward(self, run: Run, x: np.ndarray, regions: np.ndarray) -> tuple[np.ndarray, Any]:
        bins = self.bins(run, x.shape, regions)
        return kernels().sensitive_pool(x, bins, self.shapes(x.shape, regions.shape)), (x, bins)

    def backward(self, run: Run, saved: Any, dy: np.ndarray) -> list[np.ndarray]:
        return [kernels().sensitive_pool_grad(dy, *saved)]

    def to_onnx(self, b: Builder, x: Value, regions: Value) -> Value:
        """Each bin's mean, as a product with the weights of its rows and of its columns."""
        bins = self.size[0]
        images, corners = regions.reshape(-1, 5).split(1, 2, [1, 4])
        x0, y0, x1, y1 = (corners.op("Sign") * (corners.op("Abs") + 0.5).op("Floor")).split(1, 4)

        def weights(first: Value, last: Value, axis: int) -> Value:
            first, last = first * self.scale, (last + 1.0) * self.scale
            cuts = (first + (last - first).op("Max", 0.1) / float(bins) * np.arange(bins + 1.0)).unsqueeze(2)
            pixels = b.count_to(x.shape(axis, axis + 1))
            inside = (pixels >= cuts.slice(1, 0, -1).op("Floor")) & (pixels < cuts.slice(1, 1).op("Ceil"))
            counted = inside.floats()
            return counted / counted.op("ReduceSum", [2]).op("Max", 1.0)

        planes = x.reshape(0, self.channels, bins, bins, x.shape(2))
        lines = planes.op("Einsum", weights(x0, x1, 3), equation="ncijhw,rjw->rncijh")
        means = lines.op("Einsum", weights(y0, y1, 2), equation="rncijh,rih->rncij")
        return means.op("GatherND", images.ints(), batch_dims=1)
