"""The last layers of YOLOv2 and YOLOv3, as MobileNet-YOLO has them."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import shape_text
from minicaffe.layers.base import MANY, Family, Layer, Run
from minicaffe.layers.checks import need_images, positive, wrong_shape
from minicaffe.layers.exporting import LOWEST, Builder, Value
from minicaffe.layers.forks import boxes, onnx_boxes
from minicaffe.layers.registry import register


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


class YoloOutput(Layer):
    """For each of `num_box` anchors, a bottom has a position, a size, an object score and class scores."""

    bottom_count = (1, MANY)
    on_host = sized_by_values = True
    family = Family.OUTPUT
    param_name: ClassVar[str]
    anchors: list[np.ndarray]  # for each bottom: widths and heights, in its cells

    def setup(self) -> None:
        self.settings: Any = getattr(self.spec, self.param_name)
        self.classes, self.per_cell = (
            positive(self, f"{self.param_name}.{name}") for name in ("num_classes", "num_box")
        )
        self.fixed_bottoms = tuple(range(len(self.spec.bottom)))
        self.biases = np.array(
            self.settings.biases[: len(self.settings.biases) // 2 * 2], np.float32
        ).reshape(-1, 2)
        self.least = np.float32(self.settings.confidence_threshold)

    def confidences(self, objects: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Each box's score for each class, or -1 where that is no candidate."""
        raise NotImplementedError

    def onnx_confidences(self, b: Builder, objects: Value, classes: Value) -> Value:
        raise NotImplementedError

    def shapes(self, *bottoms: Shape) -> Shape:
        for index, shape in enumerate(bottoms):
            need_images(self, index, shape)
            if shape[:2] != (wanted := (bottoms[0][0], self.per_cell * (5 + self.classes))):
                raise wrong_shape(
                    self, index, shape, f"begin {shape_text(wanted)}", "check num_box and num_classes"
                )
        cells = sum(math.prod(shape[2:]) for shape in bottoms)
        return 1, 1, bottoms[0][0] * max(cells * self.per_cell, 1), 7

    def candidates(self, x: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Rows of (0, class, score, x0, y0, x1, y1)."""
        fields = x.reshape(len(x), self.per_cell, 5 + self.classes, *x.shape[2:])
        objects = _sigmoid(fields[:, :, 4])
        item, anchor, row, column = np.nonzero(objects >= self.least)  # no class can score above its object
        picked, size = fields[item, anchor, :, row, column], np.array(x.shape[:1:-1], x.dtype)
        scores = self.confidences(objects[item, anchor, row, column, None], picked[:, 5:])
        centres = (np.column_stack([column, row]) + _sigmoid(picked[:, :2])) / size
        halves = np.exp(picked[:, 2:4]) * anchors[anchor] / size / 2
        box, label = np.nonzero(scores >= 0)
        corners = np.hstack([centres - halves, centres + halves])[box]
        return np.column_stack([np.zeros(len(box)), label + 1, scores[box, label], corners]).astype(x.dtype)

    def forward(self, run: Run, *bottoms: np.ndarray) -> tuple[np.ndarray, None]:
        rows = np.concatenate(list(map(self.candidates, bottoms, self.anchors)))
        rows = rows[boxes.ranked(rows[:, 2], np.arange(len(rows)), -1)]
        overlap = np.nextafter(rows.dtype.type(self.settings.nms_threshold), -1)  # to reach it is enough
        rows = rows[
            boxes.kernels().suppress(rows[:, 3:], np.zeros(len(rows), np.intp), overlap, 0, 1, len(rows))
        ]
        return (rows if len(rows) else boxes.no_detections(len(bottoms[0]), rows.dtype))[None, None], None

    def to_onnx(self, b: Builder, *bottoms: Value) -> Value:
        corners, scores = [], []
        for x, anchors in zip(bottoms, self.anchors):
            fields = x.transpose(0, 2, 3, 1).reshape(0, -1, self.per_cell, 5 + self.classes)
            (place, growth, objects, classes), size = (
                fields.split(3, 4, [2, 2, 1, self.classes]),
                x.shape().take([3, 2]).floats(),
            )
            centres = (onnx_boxes.grid(b, x).unsqueeze(1) + place.op("Sigmoid")) / size
            halves = growth.op("Exp") * anchors / size / 2.0
            corners.append(b.concat([centres - halves, centres + halves], 3).reshape(-1, 4))
            scores.append(self.onnx_confidences(b, objects.op("Sigmoid"), classes).reshape(-1, self.classes))
        table = b.concat(scores, 0)
        found = (table >= 0.0).op("NonZero").transpose(1, 0)
        labels = found.slice(1, 1).floats()
        columns = [labels * 0.0, labels + 1.0, table.op("GatherND", found).unsqueeze(1)]
        rows = b.concat([*columns, b.concat(corners, 0).take(found.take(0, 1))], 1)
        limits = np.iinfo(np.int32).max, self.settings.nms_threshold, LOWEST
        kept = onnx_boxes.suppress(b, rows.slice(1, 3).unsqueeze(0), rows.take(2, 1).unsqueeze(0), 0, *limits)
        return onnx_boxes.or_no_detections(b, rows.take(kept.take(1, 1)), bottoms[0].shape(0, 1))


@register("YoloDetectionOutput")
class YoloDetectionOutput(YoloOutput):
    """YOLOv2's boxes, each with its best class by softmax. `biases` are the anchors' sizes in cells.

    The top is as DetectionOutput's, by falling score, with classes from 1. As in the fork, suppression runs
    across all classes and all images, and every row says image 0: give it one image at a time.
    """

    param_name = "yolo_detection_output_param"

    def setup(self) -> None:
        super().setup()
        if len(self.biases) < self.per_cell:
            raise self.error(
                f"{self.param_name}.biases", f"each of the {self.per_cell} boxes needs two biases"
            )
        self.anchors = [self.biases[: self.per_cell]] * len(self.spec.bottom)

    def confidences(self, objects: np.ndarray, classes: np.ndarray) -> np.ndarray:
        scores = objects / np.exp(classes - classes.max(axis=1, keepdims=True)).sum(axis=1, keepdims=True)
        is_best = np.arange(self.classes) == classes.argmax(axis=1, keepdims=True)
        return np.where(is_best & (scores >= self.least), scores, -1)

    def onnx_confidences(self, b: Builder, objects: Value, classes: Value) -> Value:
        scores = objects * classes.op("Softmax", axis=3)
        return b.where((classes.op("Hardmax", axis=3) > 0.0) & (scores >= self.least), scores, -1.0)


@register("Yolov3DetectionOutput")
class Yolov3DetectionOutput(YoloOutput):
    """YOLOv3's boxes, each with every class that passes. `biases` are the anchors' sizes in pixels, `mask`
    names those of each bottom in turn, and `anchors_scale` is each bottom's stride. The top is as
    YoloDetectionOutput's.
    """

    param_name = "yolov3_detection_output_param"

    def setup(self) -> None:
        super().setup()
        settings, count = self.settings, len(self.spec.bottom)
        if settings.gaussian_box:
            raise self.error(f"{self.param_name}.gaussian_box", "gaussian_box is not supported")
        step = len(settings.mask) // positive(self, f"{self.param_name}.mask_group_num")
        masks = [settings.mask[index * step :][: self.per_cell] for index in range(count)]
        if len(masks[-1]) < self.per_cell or max(settings.mask) >= len(self.biases):
            message = f"each bottom needs {self.per_cell} entries of mask, and each entry a pair of biases"
            raise self.error(f"{self.param_name}.mask", message, "check mask_group_num")
        if len(settings.anchors_scale) < count or not all(settings.anchors_scale):
            raise self.error(f"{self.param_name}.anchors_scale", "each bottom needs an anchors_scale above 0")
        self.anchors = [self.biases[mask] / stride for mask, stride in zip(masks, settings.anchors_scale)]

    def confidences(self, objects: np.ndarray, classes: np.ndarray) -> np.ndarray:
        scores = objects * _sigmoid(classes)
        return np.where(scores > self.least, scores, -1)

    def onnx_confidences(self, b: Builder, objects: Value, classes: Value) -> Value:
        scores = objects * classes.op("Sigmoid")
        return b.where(scores > self.least, scores, -1.0)
