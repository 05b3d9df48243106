"""Softmax, and the layers that judge class scores against labels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, product
from minicaffe.errors import CaffeError, shape_text
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import LossParameter

SMALLEST_FLOAT = float(np.finfo(np.float32).tiny)


def _softmax_grad(xp: Any, y: Array, dy: Array, along_y: Array) -> Array:
    return y * (dy - along_y)


def _weighted_surprise(xp: Any, p: Array, weight: Array) -> Array:
    return -xp.log(xp.maximum(p, SMALLEST_FLOAT)) * weight


def _less_one_where_equal(xp: Any, p: Array, a: Array, b: Array) -> Array:
    return p - (a == b)


def one_hot(run: Run, truth: Array, classes: int, value: Array) -> Array:
    """Rows that hold `value` in the places that the column `truth` gives, and elsewhere 0."""
    return run.ops.pick_grad(
        value.reshape(value.size), truth.astype(value.dtype).reshape(truth.size), classes
    )


def ignored_label(settings: Any) -> int | None:
    return settings.ignore_label if settings.HasField("ignore_label") else None


def normalization(settings: LossParameter, default: int) -> int:
    if settings.normalization == LossParameter.PRE_FIXED:
        raise CaffeError("PRE_FIXED is only for R-FCN's losses", field=("loss_param", "normalization"))
    if settings.HasField("normalization"):
        return settings.normalization
    if settings.HasField("normalize"):
        return LossParameter.VALID if settings.normalize else LossParameter.BATCH_SIZE
    return default


def normalizer(run: Run, mode: int, outer: int, inner: int, valid_count: Array | int) -> Array | int:
    """What a summed loss is divided by."""
    divisor = (outer * inner, valid_count, outer, 1)[mode]
    return max(divisor, 1) if isinstance(divisor, int) else run.xp.maximum(divisor, 1)


@register("Softmax")
class Softmax(Layer):
    """y = exp(x) / sum(exp(x)), along `axis`."""

    saves_top = True
    family = Family.OUTPUT
    keeps_positions = True

    def shapes(self, x: Shape) -> Shape:
        self.axis(self.spec.softmax_param.axis, x, "softmax_param.axis")
        return x

    def forward(self, run: Run, x: Array) -> tuple[Array, Array]:
        y = run.ops.softmax(x, self.spec.softmax_param.axis % x.ndim)
        return y, y

    def backward(self, run: Run, y: Array, dy: Array) -> Array:
        along_y = run.ops.total(product, (self.spec.softmax_param.axis % y.ndim,), dy, y)
        return run.ops.elementwise(_softmax_grad, y, dy, along_y)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("Softmax", axis=self.spec.softmax_param.axis)


class Judged(Layer):
    """Bottoms: scores with the classes along one axis, and a label for each position on the other axes."""

    bottom_count = (2, 2)
    top_count = (1, 2)
    fixed_bottoms: tuple[int, ...] = (1,)
    class_axis: int
    axis_field: str
    ignored: int | None
    family = Family.OUTPUT

    def classes(self, scores: Shape, labels: Shape) -> int:
        axis = self.axis(self.class_axis, scores, self.axis_field)
        positions = math.prod(scores[:axis] + scores[axis + 1 :])
        if not scores[axis]:
            raise wrong_shape(self, 0, scores, "have at least one class")
        if math.prod(labels) != positions:
            wanted = f"hold {positions} labels, one for each prediction in the {shape_text(scores)} scores"
            raise wrong_shape(self, 1, labels, wanted, "labels are class numbers, not one-hot rows")
        return scores[axis]

    def by_position(self, run: Run, scores: Array, labels: Array) -> tuple[Array, Array, Array]:
        """The scores as a row for each position, each row's class as a float, and 1 or 0 if it counts."""
        classes, labels = scores.shape[self.class_axis], run.ops.reshape(labels, (labels.size,))
        rows = run.ops.reshape(run.xp.moveaxis(scores, self.class_axis, -1), (labels.size, classes))
        kept = run.xp.ones_like(labels) if self.ignored is None else run.xp.trunc(labels) != self.ignored
        return (
            rows,
            self.whole_numbers(run, labels, classes, "label", self.ignored),
            kept.astype(scores.dtype),
        )

    def like_scores(self, run: Run, rows: Array, shape: Shape) -> Array:
        """The reverse of `by_position`."""
        axis = self.class_axis % len(shape)
        return run.xp.moveaxis(rows.reshape(*shape[:axis], *shape[axis + 1 :], shape[axis]), -1, axis)


@register("SoftmaxWithLoss")
class SoftmaxWithLoss(Judged):
    """The mean of -log(softmax(x)[label]). An optional second top holds the softmax.

    `loss_param` gives a label to ignore, the divisor of the mean, and weights for the classes.
    With `label_smoothing`, that share of the target is spread evenly over all classes.
    """

    is_loss = True
    axis_field = "softmax_param.axis"

    def setup(self) -> None:
        settings = self.spec.loss_param
        self.class_axis, self.ignored = self.spec.softmax_param.axis, ignored_label(settings)
        self.mode = normalization(settings, LossParameter.VALID)
        self.class_weights = np.array(settings.class_weighting) if settings.weight_by_label_freqs else None
        self.smoothing = settings.label_smoothing
        if not 0 <= self.smoothing < 1:
            raise self.error("loss_param.label_smoothing", f"it must be in [0, 1), got {self.smoothing:g}")

    def shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        classes = self.classes(scores, labels)
        if self.class_weights is not None and len(self.class_weights) != classes:
            message = f"there are {len(self.class_weights)} class weights for {classes} classes"
            raise self.error("loss_param.class_weighting", message)
        return [(), scores][: max(len(self.spec.top), 1)]

    def forward(self, run: Run, scores: Array, labels: Array) -> tuple[list[Array], Any]:
        xp, axis = run.xp, self.class_axis % scores.ndim
        rows, truth, kept = self.by_position(run, scores, labels)
        outer, inner = math.prod(scores.shape[:axis]), math.prod(scores.shape[axis + 1 :])
        weights = kept / normalizer(run, self.mode, outer, inner, kept.sum())
        if self.class_weights is not None:
            weights = weights * run.ops.take(run.ops.asarray(self.class_weights), truth.astype(xp.int32))
        p = run.ops.softmax(rows, 1)
        loss = run.ops.total(_weighted_surprise, (0,), run.ops.pick(p, truth), weights).reshape(())
        if self.smoothing:
            spread = run.ops.total(_weighted_surprise, (0, 1), p, weights[:, None]).reshape(())
            loss = loss * (1 - self.smoothing) + spread * (self.smoothing / p.shape[1])
        extra = [self.like_scores(run, p, scores.shape)] if len(self.spec.top) > 1 else []
        return [loss, *extra], (p, truth, weights, scores.shape)

    def backward(self, run: Run, saved: Any, dloss: Array, *_: Array) -> Array:
        p, truth, weights, shape = saved
        numbers = run.xp.arange(p.shape[1], dtype=p.dtype)
        errors = run.ops.elementwise(_less_one_where_equal, p, truth[:, None], numbers)
        if self.smoothing:
            errors = errors + (p - errors - 1 / p.shape[1]) * self.smoothing
        return self.like_scores(run, run.ops.elementwise(product, errors, (weights * dloss)[:, None]), shape)


@register("Accuracy")
class Accuracy(Judged):
    """The share of positions where fewer than `top_k` other classes score as high as the true one.

    A NaN score is never right. An optional second top gives that share for each true class.
    """

    axis_field = "accuracy_param.axis"

    def setup(self) -> None:
        settings = self.spec.accuracy_param
        self.class_axis, self.ignored = settings.axis, ignored_label(settings)
        self.top_k = positive(self, "accuracy_param.top_k")

    def shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        classes = self.classes(scores, labels)
        if self.top_k > classes:
            raise self.error(
                "accuracy_param.top_k", f"top_k is {self.top_k}, but there are only {classes} classes"
            )
        return [(), (classes,)][: len(self.spec.top)]

    def forward(self, run: Run, scores: Array, labels: Array) -> tuple[list[Array], None]:
        xp = run.xp
        rows, truth, kept = self.by_position(run, scores, labels)
        own = run.ops.pick(rows, truth)
        beaten = (rows < own[:, None]).sum(axis=1)
        right = kept * ((beaten >= rows.shape[1] - self.top_k) & ~xp.isnan(own))
        tops = [right.sum() / xp.maximum(kept.sum(), 1)]
        if len(self.spec.top) > 1:
            counts = run.ops.scatter_add(
                xp.stack([right, kept], axis=1), truth.astype(xp.int32), rows.shape[1]
            )
            tops.append(counts[:, 0] / xp.maximum(counts[:, 1], 1))
        return tops, None
