"""Losses other than SoftmaxWithLoss. N is the size of the first axis."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, identity, square
from minicaffe.errors import quoted, shape_text
from minicaffe.formats.blobs import read_blob
from minicaffe.formats.paths import resolve
from minicaffe.layers.activations import sigmoid, softplus
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_axes, wrong_shape
from minicaffe.layers.registry import register
from minicaffe.layers.softmax import Judged, ignored_label, normalization, normalizer, one_hot
from minicaffe.proto.caffe_pb2 import HingeLossParameter, LossParameter

SMALLEST_PROBABILITY = 1e-20


def item_count(x: Array) -> int:
    """N, as a divisor: an empty batch has a loss of 0."""
    return max(x.shape[0], 1)


def _rows(run: Run, x: Array) -> Array:
    return run.ops.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


def _log(xp: Any, x: Array) -> Array:
    return xp.log(x)


class Loss(Layer):
    """Unless a type says otherwise, each bottom has one value for each value of the first."""

    bottom_count = (2, 2)
    is_loss = True
    family = Family.OUTPUT

    def shapes(self, *bottoms: Any, **_: Any) -> Shape | list[Shape]:
        first = bottoms[0]
        need_axes(self, 0, first, 1)
        for index, shape in enumerate(bottoms):
            if shape[:1] != first[:1] or math.prod(shape) != math.prod(first):
                wanted = (
                    f"have as many items and values as {quoted(self.spec.bottom[0])} ({shape_text(first)})"
                )
                raise wrong_shape(self, index, shape, wanted)
        return ()

    def need_one_per_item(self, index: int, shape: Shape, items: int) -> None:
        if shape[:1] != (items,) or math.prod(shape) != items:
            raise wrong_shape(self, index, shape, f"have one label for each of the {items} items")


@register("EuclideanLoss")
class EuclideanLoss(Loss):
    """sum((a - b)^2) / 2N, for the bottoms a and b."""

    def forward(self, run: Run, a: Array, b: Array) -> tuple[Array, tuple[Array, Shape]]:
        error = a - run.ops.reshape(b, a.shape)
        return run.ops.squared_norm(error) / (2 * item_count(a)), (error, b.shape)

    def backward(self, run: Run, saved: tuple[Array, Shape], dy: Array) -> list[Array]:
        error, shape = saved
        da = error * (dy / item_count(error))
        return [da, run.ops.reshape(-da, shape) if run.needs[1] else None]


@register("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(Loss):
    """-sum(t log(p) + (1 - t) log(1 - p)) / Z, where p = sigmoid(x), for the bottoms x and t.

    Targets equal to `ignore_label` do not count. `normalization` chooses Z, and defaults to BATCH_SIZE.
    """

    fixed_bottoms = (1,)

    def forward(self, run: Run, x: Array, labels: Array) -> tuple[Array, tuple[Any, ...]]:
        xp, ignored = run.xp, ignored_label(self.spec.loss_param)
        targets = run.ops.reshape(labels, x.shape)
        terms, kept, count = softplus(xp, x) - x * targets, None, x.size
        if ignored is not None:
            kept = xp.trunc(targets) != ignored
            terms, count = xp.where(kept, terms, 0), kept.sum(dtype=x.dtype)
        mode = normalization(self.spec.loss_param, LossParameter.BATCH_SIZE)
        divisor = normalizer(run, mode, x.shape[0], math.prod(x.shape[1:]), count)
        return run.ops.total(identity, tuple(range(x.ndim)), terms).reshape(()) / divisor, (
            x,
            targets,
            kept,
            divisor,
        )

    def backward(self, run: Run, saved: tuple[Any, ...], dy: Array) -> list[Array]:
        x, targets, kept, divisor = saved
        weight = dy / divisor if kept is None else kept * (dy / divisor)
        return [(sigmoid(run.xp, x) - targets) * weight]


class ItemLoss(Loss):
    """A loss with one label for each item, all of whose other axes are classes."""

    fixed_bottoms = (1,)

    def shapes(self, x: Shape, labels: Shape) -> Shape:
        need_axes(self, 0, x, 1)
        self.need_one_per_item(1, labels, x[0])
        return ()

    def truth(self, run: Run, rows: Array, labels: Array) -> Array:
        """Each item's class, as a float."""
        return self.whole_numbers(run, labels.reshape(rows.shape[0]), rows.shape[1], "label")


@register("MultinomialLogisticLoss")
class MultinomialLogisticLoss(ItemLoss):
    """-sum(log(p[label])) / N, for bottoms of probabilities and labels."""

    def forward(self, run: Run, x: Array, labels: Array) -> tuple[Array, tuple[Array, Array, Shape]]:
        rows = _rows(run, x)
        truth = self.truth(run, rows, labels)
        chosen = run.xp.maximum(run.ops.pick(rows, truth), SMALLEST_PROBABILITY)
        return -run.ops.total(_log, (0,), chosen).reshape(()) / item_count(x), (truth, chosen, x.shape)

    def backward(self, run: Run, saved: tuple[Array, Array, Shape], dy: Array) -> list[Array]:
        truth, chosen, shape = saved
        return [one_hot(run, truth, math.prod(shape[1:]), -dy / item_count(truth) / chosen).reshape(shape)]


@register("HingeLoss")
class HingeLoss(ItemLoss):
    """sum(m) / N, or sum(m^2) / N if `norm` is L2, for bottoms of scores and labels.

    m = max(0, 1 - t x), where t is 1 for the label's class and -1 for the others.
    """

    def setup(self) -> None:
        self.squared = self.spec.hinge_loss_param.norm == HingeLossParameter.L2

    def forward(self, run: Run, x: Array, labels: Array) -> tuple[Array, tuple[Array, Array, Shape]]:
        rows = _rows(run, x)
        signs = 1 - one_hot(run, self.truth(run, rows, labels), rows.shape[1], run.xp.full((), 2, x.dtype))
        margins = run.ops.elementwise(self.margin, signs, rows)
        loss = run.ops.total(square if self.squared else identity, (0, 1), margins).reshape(())
        return loss / item_count(x), (signs, margins, x.shape)

    def margin(self, xp: Any, sign: Array, x: Array) -> Array:
        return xp.maximum(1 + sign * x, 0)

    def slope(self, xp: Any, sign: Array, margin: Array, weight: Array) -> Array:
        return sign * (2 * margin if self.squared else margin > 0) * weight

    def backward(self, run: Run, saved: tuple[Array, Array, Shape], dy: Array) -> list[Array]:
        signs, margins, shape = saved
        return [run.ops.elementwise(self.slope, signs, margins, dy / item_count(signs)).reshape(shape)]


@register("ContrastiveLoss")
class ContrastiveLoss(Loss):
    """sum(d^2 for similar pairs, max(`margin` - d, 0)^2 for the others) / 2N.

    The bottoms are a, b and a flag that is not 0 for a similar pair; d is the distance from a to b.
    With `legacy_version`, the other pairs cost max(`margin` - d^2, 0).
    """

    bottom_count = (3, 3)
    fixed_bottoms = (2,)

    def shapes(self, a: Shape, b: Shape, flags: Shape) -> Shape:
        super().shapes(a, b)
        self.need_one_per_item(2, flags, a[0])
        return ()

    def forward(self, run: Run, a: Array, b: Array, flags: Array) -> tuple[Array, tuple[Any, ...]]:
        xp, settings = run.xp, self.spec.contrastive_loss_param
        gap = _rows(run, a) - _rows(run, b)
        squared = run.ops.total(square, (1,), gap)
        if settings.legacy_version:
            cost = xp.maximum(settings.margin - squared, 0)
            push = xp.sign(cost)
        else:
            distance = xp.sqrt(squared)
            short = xp.maximum(settings.margin - distance, 0)
            cost, push = short * short, short / (distance + 1e-4)  # Caffe's guard against equal items
        similar = xp.trunc(flags.reshape(squared.shape)) != 0
        loss = xp.where(similar, squared, cost).sum() / (2 * item_count(a))
        return loss, (gap, xp.where(similar, 1, -push), a.shape, b.shape)

    def backward(self, run: Run, saved: tuple[Any, ...], dy: Array) -> list[Array]:
        gap, pull, a_shape, b_shape = saved
        da = gap * (pull * dy / item_count(gap))
        return [da.reshape(a_shape), -da.reshape(b_shape)]


@register("InfogainLoss")
class InfogainLoss(Judged):
    """-sum(H[label, k] log(p[k])) / Z, where p is the softmax of the scores along `axis`.

    The bottoms are scores, labels and the square matrix H, unless the file `source` holds H.
    Labels equal to `ignore_label` do not count, and `normalization` chooses Z. A second top gives p.
    """

    bottom_count = (2, 3)
    fixed_bottoms = (1, 2)
    is_loss = True
    axis_field = "infogain_loss_param.axis"

    def setup(self) -> None:
        self.class_axis, self.source = (
            self.spec.infogain_loss_param.axis,
            self.spec.infogain_loss_param.source,
        )
        self.ignored = ignored_label(self.spec.loss_param)
        self.mode = normalization(self.spec.loss_param, LossParameter.VALID)
        if len(self.spec.bottom) == 2 and not self.source:
            cure = "give it as a third bottom, or as a file in infogain_loss_param { source }"
            raise self.error("infogain_loss_param", "the infogain matrix is missing", cure)

    @cached_property
    def stored(self) -> np.ndarray:
        return read_blob(resolve(self.source, self.context.folder))

    def shapes(self, x: Shape, labels: Shape, matrix: Shape | None = None) -> list[Shape]:
        classes, given = self.classes(x, labels), self.stored.shape if matrix is None else matrix
        if math.prod(given) != classes**2:
            message = f"the infogain matrix is {shape_text(given)}, but there are {classes} classes"
            raise self.error("infogain_loss_param.source" if matrix is None else "bottom.2", message)
        return [(), x][: max(len(self.spec.top), 1)]

    def forward(
        self, run: Run, x: Array, labels: Array, matrix: Array | None = None
    ) -> tuple[list[Array], Any]:
        xp, axis = run.xp, self.class_axis % x.ndim
        rows, truth, kept = self.by_position(run, x, labels)
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        matrix = run.ops.asarray(self.stored) if matrix is None else matrix
        weights = kept / normalizer(run, self.mode, outer, inner, kept.sum())
        gains, p = (
            run.ops.take(matrix.reshape(x.shape[axis], -1), truth.astype(xp.int32)) * weights[:, None],
            run.ops.softmax(rows, 1),
        )
        loss = -(gains * xp.log(xp.maximum(p, SMALLEST_PROBABILITY))).sum()
        return [loss, self.like_scores(run, p, x.shape)][: max(len(self.spec.top), 1)], (p, gains, x.shape)

    def backward(self, run: Run, saved: tuple[Array, Array, Shape], dy: Array, *_: Array) -> list[Array]:
        p, gains, shape = saved
        return [self.like_scores(run, (p * gains.sum(axis=1, keepdims=True) - gains) * dy, shape)]
