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
from minicaffe.layers.registry import register, variant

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
        return 1, 2, 4 * cells[2] * cells[3] * len(self.cell_boxes(np.ones(2)))

    def cell_boxes(self, step: np.ndarray) -> np.ndarray:
        """B x 4: the corners of one cell's boxes, in pixels from the cell's own corner."""
        centres, halves = np.array(self.offsets) * step, np.array(self.sizes, float)[:, None] / 2
        return np.concatenate([centres - halves, centres + halves], -1).reshape(-1, 4)

    def make_priors(self, cells: Shape, image: Shape, dtype: np.dtype[np.floating]) -> np.ndarray:
        """The top, for a feature map and an image of these heights and widths."""
        extent = np.array(self.image_size or image[::-1])
        step = np.array(self.step or extent / cells[::-1])
        grid = np.stack(np.meshgrid(np.arange(cells[1]), np.arange(cells[0])), -1).reshape(-1, 1, 2)
        boxes = (np.tile(grid * step, 2) + self.cell_boxes(step)) / np.tile(extent, 2)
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
        fixed = self.cell_boxes(np.zeros(2))
        in_cells = onnx_boxes.grid(b, cells).take([[0, 1, 0, 1]], 1) + (self.cell_boxes(np.ones(2)) - fixed)
        boxes = (in_cells * b.value(step).take([0, 1, 0, 1]) + fixed) / extent.take([0, 1, 0, 1])
        variances = b.op("Expand", list(settings.variance) or 0.1, boxes.shape())
        return b.concat([boxes.op("Clip", 0.0, 1.0) if settings.clip else boxes, variances], 0).reshape(
            1, 2, -1
        )


@register("PriorBoxClustered")
class PriorBoxClustered(PriorBox):
    """PriorBox with a box for each `width` and `height`. From OpenVINO's fork."""


@variant("PriorBox", "sfzhang15/FaceBoxes", possible=lambda spec: spec.prior_box_param.min_size)
class DensePriorBox(PriorBox):
    """A `min_size` of 32 gives 16 squares 8 pixels apart, and one of 64 gives 4 squares 16 apart. Each square
    of a `min_size` is a pixel smaller than that.
    """

    spreads = {32: (-16, -8, 0, 8), 64: (-16, 0)}

    def cell_boxes(self, step: np.ndarray) -> np.ndarray:
        rows = []
        by_size = np.split(super().cell_boxes(step), len(self.settings.min_size))
        for side, (square, *others) in zip(self.settings.min_size, by_size):
            moves = self.spreads.get(int(side), (0,))
            rows += [square + [x + 0.5, y + 0.5, x - 0.5, y - 0.5] for y in moves for x in moves] + others
        return np.array(rows)


@variant("PriorBox", "MhLiao/TextBoxes", possible=lambda spec: len(spec.prior_box_param.min_size) == 1)
class TextPriorBox(PriorBox):
    """Each box is followed by a copy half a cell lower."""

    def setup(self) -> None:
        super().setup()
        self.offsets = [(0.5, 0.5), (0.5, 1.0)]
