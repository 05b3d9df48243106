"""The layers of DeepLab, DeconvNet and HED that judge or undo things pixel by pixel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.data.lists import lines_of
from minicaffe.errors import quoted
from minicaffe.formats.matlab import write_mat
from minicaffe.formats.paths import read_text, resolve
from minicaffe.layers.activations import sigmoid, softplus
from minicaffe.layers.base import MANY, Layer, Run
from minicaffe.layers.checks import positive
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks.ohem import SoftmaxWithLossOHEM
from minicaffe.layers.forks.resize import Upsample
from minicaffe.layers.geometry import Footprint, per_axis
from minicaffe.layers.losses import Loss, item_count
from minicaffe.layers.registry import register, variant
from minicaffe.layers.softmax import SMALLEST_FLOAT, Accuracy, Judged, ignored_label
from minicaffe.proto.caffe_pb2 import LayerParameter, UnpoolingParameter

DEEPLAB = "TheLegendAli/DeepLab-Context"


def _with_one_ignored(xp: Any, labels: Array, ignored: Sequence[int]) -> Array:
    """DeepLab may ignore several labels. Here they all become the first."""
    for label in ignored[1:]:
        labels = xp.where(xp.trunc(labels) == label, ignored[0], labels)
    return labels


def _is_deeplabs(spec: LayerParameter) -> bool:
    return spec.HasField("softmaxloss_param")


@variant("SoftmaxWithLoss", DEEPLAB, possible=_is_deeplabs, certain=_is_deeplabs)
class WeightedSoftmaxWithLoss(SoftmaxWithLossOHEM):
    """With `softmaxloss_param`: the mean over the positions that are not ignored, weighted by their true
    classes.
    """

    top_count = (1, 2)

    def setup(self) -> None:
        self.settings = self.spec.softmaxloss_param
        self.class_axis, self.ignored = 1, next(iter(self.settings.ignore_label), None)

    @cached_property
    def class_weights(self) -> np.ndarray:
        path = resolve(self.settings.weight_source, self.context.folder)
        try:
            return np.array(read_text(path).split(), float)
        except ValueError:
            raise self.error(
                "softmaxloss_param.weight_source", f"{quoted(path)} must hold only numbers"
            ) from None

    def shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        classes = self.classes(scores, labels)
        if self.settings.weight_source and len(self.class_weights) != classes:
            message = f"there are {len(self.class_weights)} class weights for {classes} classes"
            raise self.error("softmaxloss_param.weight_source", message)
        return super().shapes(scores, labels)

    def weights(self, run: Run, scores: Shape, truth: Array, kept: Array) -> Array:
        if self.settings.weight_source:
            kept = kept * run.ops.take(run.ops.asarray(self.class_weights), truth.astype(run.xp.int32))
        return kept / run.xp.maximum(kept.sum(), SMALLEST_FLOAT)

    def forward(self, run: Run, scores: Array, labels: Array) -> tuple[list[Array], Any]:
        return super().forward(run, scores, _with_one_ignored(run.xp, labels, self.settings.ignore_label))


@register("SegAccuracy")
class SegAccuracy(Judged):
    """1 x 1 x 1 x 3, for one batch: the share of pixels that are right, the mean recall of the classes that
    are present, and the mean intersection over union, in which an absent class counts as 1. From DeepLab.
    """

    top_count = (1, 1)
    class_axis, axis_field = 1, "bottom.0"

    def setup(self) -> None:
        self.ignored = next(iter(self.spec.seg_accuracy_param.ignore_label), None)

    def shapes(self, scores: Shape, labels: Shape) -> Shape:
        self.classes(scores, labels)
        return 1, 1, 1, 3

    def forward(self, run: Run, scores: Array, labels: Array) -> tuple[Array, None]:
        xp, classes = run.xp, scores.shape[1]
        labels = _with_one_ignored(xp, labels, self.spec.seg_accuracy_param.ignore_label)
        rows, truth, kept = self.by_position(run, scores, labels)
        guesses, truth = run.ops.top_places(rows, 1)[:, 0].astype(xp.int32), truth.astype(xp.int32)
        right, actual = run.ops.scatter_add(xp.stack([kept * (guesses == truth), kept], 1), truth, classes).T
        union = actual + run.ops.scatter_add(kept[:, None], guesses, classes)[:, 0] - right
        recall = (right / xp.maximum(actual, 1)).sum() / xp.maximum(xp.sign(actual).sum(), 1)
        overlap = xp.where(union > 0, right / xp.maximum(union, 1), 1).sum() / classes
        return xp.stack([right.sum() / xp.maximum(kept.sum(), 1), recall, overlap]).reshape(1, 1, 1, 3), None


@register("EltwiseAccuracy")
class EltwiseAccuracy(Accuracy):
    """Accuracy over pixels. From DeconvNet."""

    top_count = (1, 1)

    def setup(self) -> None:
        self.class_axis, self.ignored = 1, ignored_label(self.spec.eltwise_accuracy_param)
        self.top_k = positive(self, "eltwise_accuracy_param.top_k")


@register("Unpooling")
class Unpooling(Upsample):
    """Undoes MAX Pooling as Upsample does, given the values and the mask. From DeconvNet.

    The top's side is `unpool_size`, or else the larger of (n - 1) `stride` + kernel - 2 `pad` and
    n `stride` - `pad` + 1.
    """

    bottom_count = (2, 2)
    exports_any_size = False

    def setup(self) -> None:
        settings = self.spec.unpooling_param
        if settings.unpool != UnpoolingParameter.MAX:
            raise self.error("unpooling_param.unpool", "only MAX is supported")
        self.on_host = self.unpools = True
        self.size = (per_axis(settings, "unpool_size") * 2)[:2]

    def top_size(self, size: Shape) -> Shape:
        window = Footprint.read(self.spec.unpooling_param)
        axes = zip(size, window.kernel * 2, window.stride * 2, window.pad * 2)
        return self.size or tuple(max((n - 1) * s + k - 2 * p, n * s - p + 1) for n, k, s, p in axes)

    def onnx_size(self, b: Builder, x: Value) -> Any:
        return self.top_size(b.bottom_shapes[0][2:])


@variant("SigmoidCrossEntropyLoss", "s9xie/hed")
class BalancedLoss(Loss):
    """In each image, edges (1) weigh the share of pixels that are not edges (0), and those weigh the share
    that are. The sum is divided by N. Other targets do not count.
    """

    fixed_bottoms = (1,)
    background_weight = 1.0

    def forward(self, run: Run, x: Array, labels: Array) -> tuple[Array, Array]:
        xp, axes, targets = run.xp, tuple(range(1, x.ndim)), run.ops.reshape(labels, x.shape)
        edges, others = ((targets == value).astype(x.dtype) for value in (1, 0))
        edge_count, other_count = (each.sum(axis=axes, keepdims=True) for each in (edges, others))
        weights = edges * other_count + others * edge_count * self.background_weight
        weights = weights / (xp.maximum(edge_count + other_count, 1) * item_count(x))
        return ((softplus(xp, x) - x * edges) * weights).sum(), (sigmoid(xp, x) - edges) * weights

    def backward(self, run: Run, slope: Array, dy: Array) -> list[Array]:
        return [slope * dy]


@variant("SigmoidCrossEntropyLoss", "yun-liu/RCF")
class RcfBalancedLoss(BalancedLoss):
    """As HED's, but pixels that are not edges weigh 1.1 times as much."""

    background_weight = 1.1


@register("MatWrite")
class MatWrite(Layer):
    """Writes each bottom to a MATLAB file, as the variable `data` with its axes reversed. From DeepLab.

    The file is `prefix`, then the pass's name in `source` or else "iter_N", then "_blob_I.mat".
    """

    bottom_count, top_count = (1, MANY), (0, 0)
    on_host = True

    def setup(self) -> None:
        self.settings, self.period = self.spec.mat_write_param, positive(self, "mat_write_param.period")

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        return []

    @cached_property
    def names(self) -> list[str]:
        words = (line.split()[0] for _, line in lines_of(resolve(self.settings.source, self.context.folder)))
        return [word[: len(word) - self.settings.strip] for word in words]

    def forward(self, run: Run, *bottoms: np.ndarray) -> tuple[list[np.ndarray], None]:
        if self.settings.source and run.count >= len(self.names):
            message = f"this is pass {run.count + 1}, but the list has only {len(self.names)} names"
            raise self.error("mat_write_param.source", message)
        name = self.names[run.count] if self.settings.source else f"iter_{run.count}"
        for index, x in enumerate(bottoms if run.count % self.period == 0 else ()):
            write_mat(
                f"{self.settings.prefix}{name}_blob_{index}.mat",
                "data",
                x.reshape(x.shape + (1,) * (4 - x.ndim)).T,
            )
        return [], None
