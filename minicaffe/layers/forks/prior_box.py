"""SSD's default boxes."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_images
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks import onnx_boxes
from minicaffe.layers.registry import register

Pair = tuple[float, float]  # x, then y


@register("PriorBox")
class PriorBox(Layer):
    """The default boxes of each cell of a feature map. From SSD.

    Only the shapes of the bottoms, the map and the image, count. For each `min_size` m, cut to a whole
    number, a cell has a square of side m, a square of side sqrt(m `max_size`), and a box of m sqrt(r) by
    m / sqrt(r) for each `aspect_ratio` r. OpenCV's `width` and `height` list the boxes outright.
    The top is 1 x 2 x 4K: the corners of the K boxes as fractions of the image, and then their variances.
    """

    bottom_count = (2, 2)

    def setup(self) -> None:
        self.settings = settings = self.spec.prior_box_param
        for name in "min_size", "max_size", "aspect_ratio", "variance", "width", "height":
            if not all(0 < value < math.inf for value in getattr(settings, name)):
                raise self.error(f"prior_box_param.{name}", f"each {name} must be positive")
        if len(settings.variance) not in (0, 1, 4):
            message = f"give one variance or four, not {len(settings.variance)}"
            raise self.error("prior_box_param.variance", message)
        if bool(settings.min_size) == bool(settings.width):
            raise self.error("prior_box_param", "give either min_size, or width and height")
        self.sizes = self.paired("width", "height") or self.sizes_by_ratio()
        self.offsets = self.paired("offset_w", "offset_h") or [(settings.offset, settings.offset)]
        self.image_size, self.step = self.either("img_size", "img"), self.either("step", "step")
        self.priors = lru_cache(maxsize=4)(self.make_priors)

    def paired(self, first: str, second: str) -> list[Pair]:
        xs, ys = getattr(self.settings, first), getattr(self.settings, second)
        if len(xs) != len(ys):
            raise self.error(f"prior_box_param.{first}", f"{first} and {second} must be given equally often")
        return list(zip(xs, ys))

    def either(self, both: str, stem: str) -> Pair | None:
        """A setting that is given for both axes at once, for each, or not at all."""
        each = f"{stem}_w", f"{stem}_h"
        given = tuple(name for name in (both, *each) if self.settings.HasField(name))
        if not given:
            return None
        if given not in ((both,), each) or not all(getattr(self.settings, name) > 0 for name in given):
            message = f"give either {both}, or {stem}_h and {stem}_w, above 0"
            raise self.error(f"prior_box_param.{given[0]}", message)
        return getattr(self.settings, given[0]), getattr(self.settings, given[-1])

    def sizes_by_ratio(self) -> list[Pair]:
        smallest, largest = self.settings.min_size, self.settings.max_size
        if largest and (len(largest) != len(smallest) or any(a >= b for a, b in zip(smallest, largest))):
            raise self.error("prior_box_param.max_size", "each min_size needs one larger max_size, or none")
        ratios = [1.0]
        for ratio in self.settings.aspect_ratio:
            if all(abs(ratio - known) >= 1e-6 for known in ratios):
                ratios += [ratio, 1 / ratio] if self.settings.flip else [ratio]
        sizes: list[Pair] = []
        for index, side in enumerate(map(int, smallest)):
            squares = [side, math.sqrt(side * int(largest[index]))] if largest else [side]
            sizes += zip(squares, squares)
            sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
        return sizes

    def shapes(self, cells: Shape, image: Shape) -> Shape:
        need_images(self, 0, cells)
        need_images(self, 1, image)
        return 1, 2, 4 * cells[2] * cells[3] * len(self.sizes) * len(self.offsets)

    def make_priors(self, cells: Shape, image: Shape, dtype: np.dtype[np.floating]) -> np.ndarray:
        """The top, for a feature map and an image of these heights and widths."""
        extent = np.array(self.image_size or image[::-1])
        grid = np.stack(np.meshgrid(np.arange(cells[1]), np.arange(cells[0])), -1).reshape(-1, 1, 1, 2)
        centres = (grid + self.offsets) * (self.step or extent / cells[::-1])
        halves = np.array(self.sizes, float)[:, None] / 2
        boxes = np.concatenate([(centres - halves) / extent, (centres + halves) / extent], -1)
        variances = np.broadcast_to(list(self.settings.variance) or 0.1, boxes.shape)
        corners = boxes.clip(0, 1) if self.settings.clip else boxes
        return np.stack([corners, variances], dtype=dtype).reshape(1, 2, boxes.size)

    def forward(self, run: Run, cells: Array, image: Array) -> tuple[Array, None]:
        return run.ops.asarray(self.priors(cells.shape[2:], image.shape[2:], run.ops.dtype)), None

    def to_onnx(self, b: Builder, cells: Value, image: Value) -> Value:
        settings = self.spec.prior_box_param
        extent = b.value(
            np.array(self.image_size, float) if self.image_size else image.shape().take([3, 2]).floats()
        )
        step = self.step or extent / cells.shape().take([3, 2]).floats()
        centres = (onnx_boxes.grid(b, cells).unsqueeze(1, 2) + self.offsets) * step
        halves = np.array(self.sizes)[:, None] / 2
        boxes = b.concat([(centres - halves) / extent, (centres + halves) / extent], -1)
        variances = b.op("Expand", list(settings.variance) or 0.1, boxes.shape())
        return b.concat([boxes.op("Clip", 0.0, 1.0) if settings.clip else boxes, variances], 0).reshape(
            1, 2, -1
        )
