"""Online hard example mining, from R-FCN: losses that also give each region's share, and the choice of
regions.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_axes, positive, wrong_shape
from minicaffe.layers.forks import boxes
from minicaffe.layers.losses import Loss
from minicaffe.layers.registry import register, variant
from minicaffe.layers.softmax import (
    SMALLEST_FLOAT,
    Judged,
    ignored_label,
    normalization,
    normalizer,
    one_hot,
)
from minicaffe.proto.caffe_pb2 import LayerParameter, LossParameter

RFCN = "daijifeng001/caffe-rfcn"


def _divisor(layer: Layer, run: Run, outer: int, inner: int, valid: Array | int) -> Array | float:
    settings = layer.spec.loss_param
    if settings.normalization == LossParameter.PRE_FIXED:
        return max(settings.pre_fixed_normalizer, 1)
    return normalizer(run, normalization(settings, LossParameter.VALID), outer, inner, valid)


@register("SoftmaxWithLossOHEM")
class SoftmaxWithLossOHEM(Judged):
    """SoftmaxWithLoss with a third top, each position's own loss. PRE_FIXED divides by
    `pre_fixed_normalizer`.
    """

    top_count = (1, 3)
    is_loss = True
    axis_field = "softmax_param.axis"

    def setup(self) -> None:
        self.class_axis, self.ignored = self.spec.softmax_param.axis, ignored_label(self.spec.loss_param)

    def shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        self.classes(scores, labels)
        return [(), scores, labels][: max(len(self.spec.top), 1)]

    def weights(self, run: Run, scores: Shape, truth: Array, kept: Array) -> Array:
        """Each position's share of the loss."""
        axis = self.class_axis % len(scores)
        return kept / _divisor(self, run, math.prod(scores[:axis]), math.prod(scores[axis + 1 :]), kept.sum())

    def forward(self, run: Run, scores: Array, labels: Array) -> tuple[list[Array], Any]:
        xp, (rows, truth, kept) = run.xp, self.by_position(run, scores, labels)
        p, weights = run.ops.softmax(rows, 1), self.weights(run, scores.shape, truth, kept)
        costs = -xp.log(xp.maximum(run.ops.pick(p, truth), SMALLEST_FLOAT)) * kept
        tops = [(costs * weights).sum(), self.like_scores(run, p, scores.shape), costs.reshape(labels.shape)]
        return tops[: max(len(self.spec.top), 1)], (p, truth, weights, scores.shape)

    def backward(self, run: Run, saved: Any, dloss: Array, *_: Array) -> Array:
        p, truth, weights, shape = saved
        weights = (weights * dloss)[:, None]
        return self.like_scores(run, p * weights - one_hot(run, truth[:, None], p.shape[1], weights), shape)


def _mines(spec: LayerParameter) -> bool:
    return len(spec.top) == 3 or spec.loss_param.normalization == LossParameter.PRE_FIXED


@variant("SoftmaxWithLoss", RFCN, possible=_mines, certain=_mines)
class RfcnSoftmaxWithLoss(SoftmaxWithLossOHEM):
    """With three tops or PRE_FIXED, it is SoftmaxWithLossOHEM."""


@register("SmoothL1LossOHEM")
class SmoothL1LossOHEM(Loss):
    """sum(f(w (a - b))) / Z, for the bottoms a, b and, optionally, w, with f as in SmoothL1Loss for a sigma
    of 1.

    `loss_param` chooses Z, by default N H W. A second top has the sum at each position. As in the fork, there
    is no loss weight unless one is given, and the gradient lacks the outer factor w.
    """

    bottom_count, top_count = (2, 3), (1, 2)
    fixed_bottoms = (2,)
    is_loss = False

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        super().shapes(*bottoms)
        items, _, *size = bottoms[0] + (1,) * (4 - len(bottoms[0]))
        shapes: list[Shape] = [(), (items, 1, *size)]
        return shapes[: max(len(self.spec.top), 1)]

    def forward(self, run: Run, a: Array, b: Array, *weights: Array) -> tuple[list[Array], Any]:
        error = a - run.ops.reshape(b, a.shape)
        error = error * run.ops.reshape(weights[0], a.shape) if weights else error
        slope, inner = run.xp.clip(error, -1, 1), math.prod(a.shape[2:])
        costs, divisor = slope * (error - slope / 2), _divisor(self, run, len(a), inner, len(a) * inner)
        tops = [costs.sum() / divisor]
        for shape in self.shapes(a.shape)[1:]:
            tops.append(run.ops.reshape(costs.sum(axis=1) if a.ndim > 1 else costs, shape))
        return tops, (slope / divisor, b.shape)

    def backward(self, run: Run, saved: Any, dloss: Array, *_: Array) -> list[Array]:
        da = saved[0] * dloss
        return [da, run.ops.reshape(-da, saved[1])]


@variant(
    "SmoothL1Loss",
    RFCN,
    possible=lambda spec: len(spec.bottom) < 4 and not spec.HasField("smooth_l1_loss_param"),
    certain=lambda spec: len(spec.top) == 2 or spec.HasField("loss_param"),
)
class RfcnSmoothL1Loss(SmoothL1LossOHEM):
    """With two tops or `loss_param`, it is SmoothL1LossOHEM."""


@register("BoxAnnotatorOHEM")
class BoxAnnotatorOHEM(Layer):
    """Keeps the `roi_per_img` regions of each image that have the largest losses.

    The bottoms are regions, their losses, their labels and their box weights. The tops are the last two, with
    `ignore_label` and 0 for the regions that are not kept.
    """

    bottom_count, top_count = (4, 4), (2, 2)
    fixed_bottoms = (0, 1, 2, 3)
    on_host = True

    def setup(self) -> None:
        self.most = positive(self, "box_annotator_ohem_param.roi_per_img")

    def shapes(self, regions: Shape, losses: Shape, labels: Shape, weights: Shape) -> list[Shape]:
        need_axes(self, 0, regions, 2)
        if regions[1] != 5:
            raise wrong_shape(self, 0, regions, "have 5 channels (image, x0, y0, x1, y1)")
        count = math.prod(regions) // 5
        for index, shape in (1, losses), (2, labels):
            if math.prod(shape) != count:
                raise wrong_shape(self, index, shape, f"have one value for each of the {count} regions")
        if len(weights) < 2 or weights[0] != regions[0] or math.prod(weights[2:]) != math.prod(regions[2:]):
            raise wrong_shape(self, 3, weights, "have channels of weights for each region")
        return [shape + (1,) * (4 - len(shape)) for shape in (labels, weights)]

    def forward(self, run: Run, *bottoms: np.ndarray) -> tuple[list[np.ndarray], None]:
        regions, losses, labels, weights = bottoms
        images, kept = regions[:, 0].ravel().astype(int), np.zeros(losses.size, bool)
        for image in np.unique(images):
            kept[boxes.ranked(losses.ravel(), np.flatnonzero(images == image), self.most)] = True
        label_shape, weight_shape = self.shapes(*(bottom.shape for bottom in bottoms))
        labels = np.where(kept, labels.ravel(), self.spec.box_annotator_ohem_param.ignore_label)
        weights = weights.reshape(weight_shape) * kept.reshape(len(weights), 1, *weight_shape[2:])
        return [labels.reshape(label_shape), weights], None
