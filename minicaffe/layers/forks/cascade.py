"""The layers with which Cascade R-CNN and MS-CNN propose regions, and refine them stage by stage."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import shape_text
from minicaffe.layers.base import MANY, Family, Layer, Run
from minicaffe.layers.checks import need_images, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks import boxes, onnx_boxes
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN

PLACEHOLDER = (0, 1, 1, 10, 10)  # the one region that is given when none is found


def _delta_scaling(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """A predicted delta is multiplied by the first, and the second is added."""
    settings = layer.spec.bbox_reg_param
    if not (settings.bbox_mean and settings.bbox_std):
        return np.ones(4, np.float32), np.zeros(4, np.float32)
    if not len(settings.bbox_mean) == len(settings.bbox_std) == 4:
        raise layer.error("bbox_reg_param", "give four of bbox_mean and four of bbox_std")
    return np.array(settings.bbox_std, np.float32), np.array(settings.bbox_mean, np.float32)


def _need_regions(layer: Layer, index: int, shape: Shape) -> None:
    if not shape or math.prod(shape[1:]) != 5:
        raise wrong_shape(layer, index, shape, "have rows of 5 values (image, x0, y0, x1, y1)")


@register("DecodeBBox")
class DecodeBBox(Layer):
    """Moves each region, the second bottom, by the last four of its eight deltas, the first bottom.

    TRAIN drops regions that come out inverted, and those whose overlap with the truth, the last value in a
    row of a third bottom, reaches `gt_iou_thr`.
    """

    bottom_count = (2, 3)
    fixed_bottoms = (0, 1, 2)
    on_host = sized_by_values = True

    def setup(self) -> None:
        self.gains, self.shifts = _delta_scaling(self)

    def shapes(self, deltas: Shape, regions: Shape, *truth: Shape) -> Shape:
        _need_regions(self, 1, regions)
        if deltas[:1] != regions[:1] or math.prod(deltas[1:]) != 8:
            raise wrong_shape(self, 0, deltas, f"have 8 deltas for each of the {regions[0]} regions")
        if truth and (truth[0][:1] != regions[:1] or not math.prod(truth[0][1:])):
            raise wrong_shape(self, 2, truth[0], f"have a row for each of the {regions[0]} regions")
        return regions[0], 5, 1, 1

    def forward(
        self, run: Run, deltas: np.ndarray, regions: np.ndarray, *truth: np.ndarray
    ) -> tuple[np.ndarray, None]:
        regions, deltas = regions.reshape(-1, 5), deltas.reshape(-1, 8)[:, 4:] * self.gains + self.shifts
        corners = boxes.moved(regions[:, 1:], deltas, 1)
        corners[:, 2:] -= 1
        kept = np.ones(len(corners), bool)
        if self.phase == TRAIN and len(corners):
            kept &= (boxes.sides(corners, 0) >= 0).all(axis=1)
            if truth:
                kept &= truth[0].reshape(len(corners), -1)[:, -1] < np.float32(
                    self.spec.decode_bbox_param.gt_iou_thr
                )
        return np.column_stack([regions[:, 0], corners])[kept, :, None, None], None

    def sample(
        self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape
    ) -> np.ndarray | None:
        return boxes.random_regions(random, shape, image) if bottom == 1 else None

    def to_onnx(self, b: Builder, deltas: Value, regions: Value, *_: Value) -> Value:
        images, corners = regions.reshape(-1, 5).split(1, 2, [1, 4])
        moved = onnx_boxes.moved(b, corners, deltas.reshape(-1, 8).slice(1, 4) * self.gains + self.shifts, 1)
        return b.concat([images, moved - [0.0, 0.0, 1.0, 1.0]], 1).unsqueeze(2, 3)


class Proposing(Layer):
    """The tops are regions, R x 5 x 1 x 1, and optionally the same with their scores as a sixth channel."""

    bottom_count, top_count = (1, MANY), (1, 2)
    on_host = sized_by_values = True
    family = Family.OUTPUT
    param_name: ClassVar[str]
    inclusive: ClassVar[int]

    def setup(self) -> None:
        self.settings: Any = getattr(self.spec, self.param_name)
        self.gains, self.shifts = _delta_scaling(self)
        self.fixed_bottoms = tuple(range(len(self.spec.bottom)))
        if self.settings.nms_type != "IOU":
            raise self.error(f"{self.param_name}.nms_type", 'only an nms_type of "IOU" is supported')
        if not (self.settings.field_whr > 0 and self.settings.field_xyr > 0):
            raise self.error(self.param_name, "field_whr and field_xyr must be above 0")
        self.bounds = np.repeat([1 / self.settings.field_xyr, math.log(self.settings.field_whr)], 2).astype(
            np.float32
        )

    def top_shapes(self, images: int, candidates: int) -> list[Shape]:
        limits = filter(None, (candidates, self.settings.max_nms_num, self.settings.max_post_nms_num))
        return [
            (max(images * min(limits, default=0), 1), 5 + index, 1, 1) for index in range(len(self.spec.top))
        ]

    def placed(self, deltas: np.ndarray, field: Sequence[int], stride: int) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's first corner and size, for deltas of 4 x H x W and a field of (width, height)."""
        cells = np.indices(deltas.shape[1:], deltas.dtype)[::-1].reshape(2, -1).T
        moves = np.clip(deltas.reshape(4, -1).T * self.gains + self.shifts, -self.bounds, self.bounds)
        sides = np.array(field, deltas.dtype)
        size = sides * np.exp(moves[:, 2:])
        return moves[:, :2] * sides + (cells + 0.5) * stride - size / 2, size

    def candidates(self, image: int, *bottoms: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Corners and their scores, for each set of fields."""
        raise NotImplementedError

    def image_count(self, first: Shape) -> int:
        return first[0]

    def forward(self, run: Run, *bottoms: np.ndarray) -> tuple[list[np.ndarray], None]:
        settings, found = self.settings, [np.empty((0, 6))]
        for image in range(self.image_count(bottoms[0].shape)):
            corners, scores = map(np.concatenate, zip(*self.candidates(image, *bottoms)))
            large = (boxes.sides(corners, self.inclusive) >= settings.min_size).all(axis=1)
            best = boxes.ranked(
                scores, np.flatnonzero(large & (scores >= settings.fg_thr)), settings.max_nms_num or -1
            )
            limits = settings.iou_thr, self.inclusive, 1, settings.max_post_nms_num or len(best)
            best = best[boxes.kernels().suppress(corners[best], np.zeros_like(best), *limits)]
            found.append(np.column_stack([np.full(len(best), image), corners[best], scores[best]]))
        rows = np.concatenate(found, dtype=bottoms[0].dtype)
        tops = (
            [rows[:, :5], rows]
            if len(rows)
            else [np.array([PLACEHOLDER], rows.dtype), np.zeros((1, 6), rows.dtype)]
        )
        return [top[..., None, None] for top in tops[: len(self.spec.top)]], None


@register("BoxOutput")
class BoxOutput(Proposing):
    """MS-CNN's proposals. Each bottom has class scores and then four deltas for one size of field, in each
    cell.

    A box scores its best class less the background. The best are kept that do not overlap. The tops are
    regions, R x 5 x 1 x 1, and optionally the same with their scores.
    """

    param_name = "box_output_param"
    inclusive = 0

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        if min(map(len, (self.settings.field_w, self.settings.field_h, self.settings.downsample_rate))) < len(
            bottoms
        ):
            raise self.error(self.param_name, "each bottom needs a field_w, a field_h and a downsample_rate")
        for index, shape in enumerate(bottoms):
            need_images(self, index, shape)
            if shape[:2] != bottoms[0][:2] or shape[1] < 6:
                raise wrong_shape(
                    self, index, shape, "have the first's items and channels: 2 or more classes, and 4 deltas"
                )
        return self.top_shapes(bottoms[0][0], sum(math.prod(shape[2:]) for shape in bottoms))

    def candidates(self, image: int, *bottoms: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        settings = self.settings
        for x, stride, *field in zip(bottoms, settings.downsample_rate, settings.field_w, settings.field_h):
            low, size = self.placed(x[image, -4:], field, stride)
            low = np.maximum(low, 0)
            high = np.minimum(low + size, np.array(x.shape[:1:-1], x.dtype) * stride)
            yield np.hstack([low, high]), (x[image, 1:-4].max(axis=0) - x[image, 0]).ravel()


@register("BoxGroupOutput")
class BoxGroupOutput(Proposing):
    """Cascade R-CNN's proposals. The bottoms are pairs of class probabilities and deltas, with one item for
    each image and size of field. A box scores 1 less the background. The tops are as in BoxOutput.
    """

    param_name = "box_group_output_param"
    inclusive = 1

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        groups = self.settings.box_group_param
        if len(bottoms) != 2 * len(groups) or not all(
            0 < len(each.field_h) == len(each.field_w) for each in groups
        ):
            message = "each pair of bottoms needs a box_group_param, with as many of field_h as of field_w"
            raise self.error(self.param_name, message)
        for index, shape in enumerate(bottoms):
            need_images(self, index, shape)
            items = self.image_count(bottoms[0]) * len(groups[index // 2].field_h)
            wanted = (
                (items, 4, *bottoms[index - 1][2:]) if index % 2 else (items, max(shape[1], 1), *shape[2:])
            )
            if shape != wanted:
                raise wrong_shape(self, index, shape, f"be {shape_text(wanted)}")
        each_image = sum(
            len(group.field_h) * math.prod(shape[2:]) for group, shape in zip(groups, bottoms[::2])
        )
        return self.top_shapes(self.image_count(bottoms[0]), each_image)

    def image_count(self, first: Shape) -> int:
        return first[0] // len(self.settings.box_group_param[0].field_h)

    def candidates(self, image: int, *bottoms: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for group, scores, deltas in zip(self.settings.box_group_param, bottoms[::2], bottoms[1::2]):
            extent = np.array(scores.shape[:1:-1], scores.dtype) * group.stride
            for item, field in enumerate(zip(group.field_w, group.field_h), image * len(group.field_h)):
                low, size = self.placed(deltas[item], field, group.stride)
                yield (
                    np.hstack([np.maximum(low, 0), np.minimum(low + size - 1, extent)]),
                    1 - scores[item, 0].ravel(),
                )


@register("ScaleRoute")
class ScaleRoute(Layer):
    """Each top has those rows of its bottom for which the region in the first bottom has sqrt(area) from
    `low_scale` up to `high_scale`. If there is none, it has the nearest in scale.
    """

    bottom_count = top_count = (1, MANY)
    on_host = sized_by_values = True

    def setup(self) -> None:
        settings = self.spec.scale_route_param
        self.fixed_bottoms = tuple(range(len(self.spec.bottom)))
        self.low, self.high = (
            settings.low_scale,
            settings.high_scale if settings.HasField("high_scale") else math.inf,
        )
        given = [value for _, value in settings.ListFields()] or [256]
        self.middle = math.prod(given) ** (1 / len(given))

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        _need_regions(self, 0, bottoms[0])
        for index, shape in enumerate(bottoms):
            if shape[:1] != bottoms[0][:1]:
                raise wrong_shape(self, index, shape, f"have a row for each of the {bottoms[0][0]} regions")
        return [shape + (1,) * (4 - len(shape)) for shape in bottoms]

    def forward(self, run: Run, *bottoms: np.ndarray) -> tuple[list[np.ndarray], None]:
        sides = boxes.sides(bottoms[0].reshape(-1, 5)[:, 1:], 1)
        scales = np.sqrt(sides.prod(axis=1) * (sides >= 1).all(axis=1))
        chosen = np.flatnonzero((scales >= self.low) & (scales < self.high))
        if len(scales) and not len(chosen):
            with np.errstate(all="ignore"):
                chosen = np.abs(np.log2(scales / self.middle)).argmin(keepdims=True)
        return [
            x.reshape(shape)[chosen] for x, shape in zip(bottoms, self.shapes(*(x.shape for x in bottoms)))
        ], None
