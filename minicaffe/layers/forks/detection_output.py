"""SSD's last layer."""

from __future__ import annotations

import math

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_axes, need_images, positive, wrong_shape
from minicaffe.layers.exporting import LOWEST, Builder, Value, unsupported
from minicaffe.layers.forks import boxes, onnx_boxes
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import PriorBoxParameter


def prior_count(
    layer: Layer, offsets: Shape, scores: Shape, priors: Shape, locations: int, classes: int
) -> int:
    """Checks the first three bottoms of SSD's loss and of its output."""
    count, spare = divmod(math.prod(priors[2:]), 4)
    if spare or priors[1:2] != (2,) or not priors[0]:
        raise wrong_shape(layer, 2, priors, "be 1 x 2 x 4K, as PriorBox gives it")
    need_axes(layer, 0, offsets, 1)
    for index, shape, each in (0, offsets, 4 * locations), (1, scores, classes):
        if shape[:1] != offsets[:1] or math.prod(shape[1:]) != count * each:
            wanted = f"be {offsets[0]}x{count * each}: {each} values for each of the {count} priors"
            raise wrong_shape(
                layer,
                index,
                shape,
                wanted,
                "check num_classes and the PriorBox layers; FaceBoxes and TextBoxes need --fork",
            )
    return count


@register("DetectionOutput")
class DetectionOutput(Layer):
    """Moves the priors by the predicted offsets, and keeps the best boxes that do not overlap. From SSD.

    The bottoms are offsets, class probabilities, priors and, optionally, the image. For each class, the
    `top_k` scores above `confidence_threshold` go through non-maximum suppression, and each image keeps
    its best `keep_top_k`. The top is 1 x 1 x D x 7, with rows of (image, class, score, x0, y0, x1, y1)
    by image, class and falling score. If nothing is found, each image has one row: its index, then -1s.
    """

    bottom_count = (3, 4)
    on_host = True
    family = Family.OUTPUT
    sized_by_values = True

    def setup(self) -> None:
        self.settings = settings = self.spec.detection_output_param
        self.classes = positive(self, "detection_output_param.num_classes")
        self.locations = 1 if settings.share_location else self.classes
        self.nms = nms = settings.nms_param
        self.top_k = nms.top_k if nms.HasField("top_k") else -1
        self.least = settings.confidence_threshold if settings.HasField("confidence_threshold") else -math.inf
        self.inclusive = int(not settings.normalized_bbox)
        if not (nms.nms_threshold >= 0 and 0 < nms.eta <= 1):
            message = "nms_threshold cannot be negative, and eta must be above 0 and at most 1"
            raise self.error("detection_output_param.nms_param", message)
        if settings.clip and self.inclusive and len(self.spec.bottom) < 4:
            message = "clipping boxes that are not normalized needs the image as a fourth bottom"
            raise self.error("detection_output_param.clip", message)
        for field, value in settings.ListFields():
            if field.name in ("save_output_param", "visualize", "save_file") and value:
                message = f"{field.name} is ignored: the detections are only in the top"
                self.warn(
                    f"detection_output_param.{field.name}", message, "minicaffe predict saves and draws them"
                )

    def shapes(self, offsets: Shape, scores: Shape, priors: Shape, image: Shape | None = None) -> Shape:
        count = prior_count(self, offsets, scores, priors, self.locations, self.classes)
        if image is not None:
            need_images(self, 3, image)
        foreground = self.classes - (0 <= self.settings.background_label_id < self.classes)
        most = foreground * (count if self.top_k < 0 else min(count, self.top_k))
        if self.settings.keep_top_k >= 0:
            most = min(most, self.settings.keep_top_k)
        return 1, 1, offsets[0] * max(most, 1), 7

    def forward(
        self, run: Run, offsets: np.ndarray, scores: np.ndarray, priors: np.ndarray, *image: np.ndarray
    ) -> tuple[np.ndarray, None]:
        items, priors = len(offsets), priors[0].reshape(2, -1, 4)
        offsets = offsets.reshape(items, priors.shape[1], self.locations, 4)
        scores = scores.reshape(items, priors.shape[1], self.classes)
        far_corner = np.tile(image[0].shape[:1:-1], 2) - 1 if image and self.inclusive else 1
        found = [self.detect(item, offsets[item], scores[item], priors, far_corner) for item in range(items)]
        if not any(map(len, found)):
            found = [boxes.no_detections(items, scores.dtype)]
        return np.concatenate(found, dtype=scores.dtype)[None, None], None

    def detect(
        self,
        item: int,
        offsets: np.ndarray,
        scores: np.ndarray,
        priors: np.ndarray,
        far_corner: np.ndarray | int,
    ) -> np.ndarray:
        by_class = np.ascontiguousarray(scores.T)
        passing = by_class > self.least
        present = [k for k in np.flatnonzero(passing.any(axis=1)) if k != self.settings.background_label_id]
        if not present:
            return np.empty((0, 7))
        best = [boxes.ranked(by_class[k], passing[k].nonzero()[0], self.top_k) for k in present]
        chosen, labels = np.concatenate(best), np.repeat(present, list(map(len, best)))
        corners = self.decode(offsets[chosen, labels % self.locations], *priors.take(chosen, axis=1))
        if self.settings.clip:
            np.clip(corners, 0, far_corner, out=corners)
        confidence = scores[chosen, labels]
        overlap, eta = self.nms.nms_threshold, self.nms.eta
        kept = boxes.kernels().suppress(corners, labels, overlap, self.inclusive, eta, len(corners))
        kept = np.sort(boxes.ranked(confidence, kept, self.settings.keep_top_k))
        return np.column_stack([np.full(len(kept), item), labels[kept], confidence[kept], corners[kept]])

    def decode(self, offsets: np.ndarray, priors: np.ndarray, variances: np.ndarray) -> np.ndarray:
        deltas = offsets if self.settings.variance_encoded_in_target else offsets * variances
        return boxes.decoded(deltas, priors, self.settings.code_type, self.inclusive)

    def to_onnx(self, b: Builder, offsets: Value, scores: Value, priors: Value, *image: Value) -> Value:
        settings = self.spec.detection_output_param
        if self.nms.eta != 1:
            raise unsupported("suppression with an eta below 1", "detection_output_param", "nms_param", "eta")
        items, classes = scores.shape(0, 1), self.classes
        boxes = self._onnx_decode(
            b, offsets.reshape(0, -1, self.locations, 4).transpose(0, 2, 1, 3), priors, *image
        )

        # Each (image, class) is a row of its best boxes, so that the survivors can be read off in order.
        scores = scores.reshape(0, -1, classes).transpose(0, 2, 1)
        scores = scores + np.where(np.arange(classes) == settings.background_label_id, -math.inf, 0)[:, None]
        scores, places = onnx_boxes.best(b, scores, self.top_k)
        boxes = boxes.op("GatherND", places.reshape(0, self.locations, -1, 1), batch_dims=2)
        scores, boxes = scores.op("Flatten", axis=2), boxes.reshape(items * classes, -1, 4)
        limits = np.iinfo(np.int32).max, self.nms.nms_threshold, max(self.least, LOWEST)
        survivors = onnx_boxes.suppress(b, boxes, scores, self.inclusive, *limits)
        nothing = b.full(-math.inf, scores.shape())
        kept = nothing.op("ScatterND", survivors, scores.op("GatherND", survivors))
        if settings.keep_top_k >= 0:
            best, places = onnx_boxes.best(b, kept.reshape(items, -1), settings.keep_top_k)
            kept = (
                nothing.reshape(items, -1).op("ScatterElements", places, best, axis=1).reshape(scores.shape())
            )

        found = (kept > -math.inf).op("NonZero").transpose(1, 0)
        row = found.slice(1, 0, 1)
        columns = [(row / classes).floats(), row.op("Mod", classes).floats()]
        rows = b.concat([*columns, scores.op("GatherND", found).unsqueeze(1), boxes.op("GatherND", found)], 1)
        return onnx_boxes.or_no_detections(b, rows, items)

    def _onnx_decode(self, b: Builder, offsets: Value, priors: Value, *image: Value) -> Value:
        settings, inclusive = self.spec.detection_output_param, self.inclusive
        priors, variances = priors.take(0).reshape(2, -1, 4).split(0, 2)
        deltas = offsets if settings.variance_encoded_in_target else offsets * variances
        if settings.code_type == PriorBoxParameter.CENTER_SIZE:
            boxes = onnx_boxes.moved(b, priors, deltas, inclusive)
        elif settings.code_type == PriorBoxParameter.CORNER_SIZE:
            boxes = priors + deltas * (
                priors.take([2, 3, 2, 3], -1) - priors.take([0, 1, 0, 1], -1) + float(inclusive)
            )
        else:
            boxes = priors + deltas
        if not settings.clip:
            return boxes
        return boxes.op("Max", 0.0).op(
            "Min", image[0].shape().take([3, 2, 3, 2]).floats() - 1.0 if inclusive else 1.0
        )
