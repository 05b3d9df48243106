"""Judging detections against the truth, and the average precision that follows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data.listing import Listing
from minicaffe.errors import CaffeError
from minicaffe.formats.paths import resolve
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import positive
from minicaffe.layers.forks import boxes
from minicaffe.layers.forks.box_augmentation import unpadded
from minicaffe.layers.forks.ground_truth import CLASS, CORNERS, DIFFICULT, IMAGE, need_rows, true_boxes
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import ResizeParameter

AP_VERSIONS = ("Integral", "MaxIntegral", "11point")


@register("DetectionEvaluate")
class DetectionEvaluate(Layer):
    """Marks each detection as true or false, for a solver whose `eval_type` is "detection". From SSD.

    The bottoms are DetectionOutput's top and AnnotatedData's labels. The top has a row (-1, class, count of
    true boxes, -1, -1) for each class, and then (image, class, score, true, false) for each detection. With a
    `name_size_file`, overlaps are counted in the pixels of the original images.
    """

    bottom_count = (2, 2)
    fixed_bottoms = (0, 1)
    on_host = sized_by_values = True
    family = Family.OUTPUT

    def setup(self) -> None:
        self.settings = self.spec.detection_evaluate_param
        self.classes = positive(self, "detection_evaluate_param.num_classes")
        self.foreground = [
            label for label in range(self.classes) if label != self.settings.background_label_id
        ]
        if not self.settings.overlap_threshold > 0:
            raise self.error(
                "detection_evaluate_param.overlap_threshold", "overlap_threshold must be above 0"
            )

    @cached_property
    def sizes(self) -> list[Shape]:
        """Each test image's height and width."""
        if not self.settings.name_size_file:
            return []
        try:
            path = resolve(self.settings.name_size_file, self.context.folder)
            listing = Listing(path, "", Path(), "a name, a height and a width", 3)
            return [(listing.number(index, 1), listing.number(index, 2)) for index in range(len(listing))]
        except CaffeError as error:
            error.field = ("detection_evaluate_param", "name_size_file")
            raise

    def shapes(self, detections: Shape, labels: Shape) -> Shape:
        need_rows(self, 0, detections, 7, "DetectionOutput")
        need_rows(self, 1, labels, 8, "AnnotatedData")
        return 1, 1, len(self.foreground) + detections[2], 5

    def in_pixels(self, corners: np.ndarray, size: Shape) -> np.ndarray:
        resize, extent = self.settings.resize_param, np.array(size[::-1] * 2, corners.dtype)
        if resize.resize_mode == ResizeParameter.FIT_LARGE_SIZE_AND_PAD:
            corners = boxes.projected(corners, unpadded(size, resize))
        elif (
            resize.resize_mode == ResizeParameter.FIT_SMALL_SIZE
            and resize.height_scale
            and resize.width_scale
        ):
            return np.clip(corners * ((resize.width_scale, resize.height_scale) * 2), 0, extent)
        return corners.clip(0, 1) * extent

    def judged(self, found: np.ndarray, truth: np.ndarray, size: Shape | None) -> np.ndarray:
        """The rows of one image's detections of one class."""
        if not len(truth):
            return np.column_stack([found[:, :3], np.zeros(len(found)), np.ones(len(found))])
        found = found[np.argsort(-found[:, 2], stable=True)]
        ours, theirs = (
            self.in_pixels(each, size) if size else each for each in (found[:, 3:], truth[:, CORNERS])
        )
        overlaps = boxes.overlaps(ours, theirs, int(bool(size)))
        nearest = overlaps.argmax(axis=1)
        is_close = overlaps.max(axis=1) >= np.float32(self.settings.overlap_threshold)
        counts = ~is_close | (truth[nearest, DIFFICULT] == 0) | self.settings.evaluate_difficult_gt
        is_first = np.zeros(len(found), bool)
        is_first[np.flatnonzero(is_close)[np.unique(nearest[is_close], return_index=True)[1]]] = True
        return np.column_stack([found[:, :3], counts & is_first, counts & ~is_first])

    def forward(self, run: Run, detections: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, None]:
        truth, found = (
            true_boxes(self, labels, self.settings.background_label_id, math.inf),
            detections.reshape(-1, 7),
        )
        counted = truth[(truth[:, DIFFICULT] == 0) | self.settings.evaluate_difficult_gt, CLASS]
        rows = [
            np.array([(-1, label, (counted == label).sum(), -1, -1) for label in self.foreground]).reshape(
                -1, 5
            )
        ]
        seen = int(run.state[0][0]) if run.state else 0
        for image in np.unique(found[found[:, IMAGE] != -1, IMAGE]):
            own, wanted = (each[each[:, IMAGE] == image] for each in (found, truth))
            size = self.sizes[seen % len(self.sizes)] if self.sizes else None
            for label in np.unique(own[own[:, CLASS] != -1, CLASS]):
                rows.append(self.judged(own[own[:, CLASS] == label], wanted[wanted[:, CLASS] == label], size))
            seen += 1
        if self.sizes:
            run.state = [np.array([seen % len(self.sizes)], detections.dtype)]
        return np.concatenate(rows).astype(detections.dtype)[None, None], None


def average_precisions(tops: Sequence[np.ndarray], version: str) -> dict[int, float]:
    """Each class's, from DetectionEvaluate's tops for a whole test set. A class with no true box gets 0."""
    rows = np.concatenate([top.reshape(-1, 5) for top in tops])
    totals, found = rows[rows[:, 0] == -1], rows[(rows[:, 0] != -1) & rows[:, 3:].any(axis=1)]
    found = found[np.argsort(-found[:, 2], stable=True)]
    return {
        int(label): _average_precision(
            found[found[:, 1] == label, 3], totals[totals[:, 1] == label, 2].sum(), version
        )
        for label in np.unique(totals[:, 1])
    }


def _average_precision(is_true: np.ndarray, count: float, version: str) -> float:
    if not (count and len(is_true)):
        return 0.0
    hits = is_true.cumsum(dtype=float)
    precision = hits / np.arange(1, len(hits) + 1)
    if version == "11point":
        # SSD's published scores compare a recall in float32 with a tenth in float64, so 0.7 falls just short.
        recall = (hits / count).astype(np.float32).astype(float)
        return float(np.mean([precision[recall >= tenth / 10].max(initial=0) for tenth in range(11)]))
    if version == "MaxIntegral":
        precision = np.maximum.accumulate(precision[::-1])[::-1]
    return float((precision * is_true).sum() / count)
