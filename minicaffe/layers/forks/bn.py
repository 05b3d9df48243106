"""The forks' batch normalisation, which has its own scale and shift."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.batch_norm import onnx_moments
from minicaffe.layers.checks import need_axes
from minicaffe.layers.exporting import Builder, Value, per_channel
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN, BNParameter, FillerParameter

SEGNET_FIELDS = {"scale_filler", "shift_filler", "bn_mode"}
SEGNET_EPS = 1e-9


@register("BN")
class BN(Layer):
    """y = scale (x - mean) / sqrt(variance + eps) + shift, for each channel. Two forks define it.

    SegNet's has the blobs scale and shift. With `bn_mode` LEARN it uses the batch's statistics in both
    phases, which a second and third top give; with INFERENCE it only scales and shifts.

    PSPNet's is chosen by any of its own fields, or by a third `param`, and also stores the mean and variance.
    It uses them in TEST or if `frozen`. Otherwise it uses the batch's, and each stored value becomes
    `momentum` stored + (1 - `momentum`) batch. If `frozen`, nothing is learned.
    """

    top_count = (1, 3)
    family = Family.NORMALIZATION
    keeps_positions = True

    def setup(self) -> None:
        self.settings = self.spec.bn_param
        given = {field.name for field, _ in self.settings.ListFields()}
        self.stores = bool(given - SEGNET_FIELDS) or max(len(self.spec.param), len(self.spec.blobs)) > 2
        if self.stores and given & SEGNET_FIELDS:
            name = min(given & SEGNET_FIELDS)
            message = f"{name} belongs to SegNet's BN, but the rest of the layer is PSPNet's"
            raise self.error(f"bn_param.{name}", message)
        if self.stores:
            self.uses_batch = self.phase == TRAIN and not self.settings.frozen
        else:
            self.uses_batch = self.settings.bn_mode == BNParameter.LEARN
        self.eps = self.settings.eps if self.stores else SEGNET_EPS
        if len(self.spec.top) > 1 and (self.stores or not self.uses_batch):
            raise self.error("top.1", "only bn_mode LEARN gives the mean and variance as tops")

    def shapes(self, x: Shape) -> list[Shape]:
        need_axes(self, 0, x, 2)
        return [x] + [(1, x[1], 1, 1)] * (len(self.spec.top) - 1)

    def params(self, x: Shape) -> list[Param]:
        shape, settings, ones = (1, x[1], 1, 1), self.settings, FillerParameter(value=1)
        scale, shift = ("slope_filler", "bias_filler") if self.stores else ("scale_filler", "shift_filler")
        fillers = getattr(settings, scale) if settings.HasField(scale) else ones, getattr(settings, shift)
        blobs = [Param(shape, filler, learned=not settings.frozen) for filler in fillers]
        return blobs + [Param(shape, learned=False), Param(shape, ones, learned=False)] * self.stores

    def forward(self, run: Run, x: Array, *blobs: Array) -> tuple[list[Array], tuple[Any, ...]]:
        scale, shift, *stored = (blob.ravel() for blob in blobs)
        if self.uses_batch:
            mean, variance = batch = run.ops.moments(x)
            momentum = self.settings.momentum
            for index, (old, new) in enumerate(zip(stored, batch) if x.size else (), 2):
                run.updates[index] = _as_blob(momentum * old + (1 - momentum) * new)
        else:
            mean, variance = stored or (run.ops.zeros(scale.shape), None)
        inverse = 1 if variance is None else 1 / run.xp.sqrt(variance + self.eps)
        gain = scale * inverse
        statistics = map(_as_blob, [mean, variance][: len(self.spec.top) - 1])
        return [run.ops.affine(x, gain, shift - mean * gain), *statistics], (x, mean, inverse, gain)

    def backward(self, run: Run, saved: tuple[Any, ...], dy: Array, *others: Array) -> list[Array]:
        x, mean, inverse, gain = saved
        dshift, centred = run.ops.affine_grad_sums(dy, x, mean, None)
        if self.uses_batch:
            count = max(x.size // max(gain.size, 1), 1)
            dmean, dvariance, *_ = *(diff.ravel() for diff in others), 0, 0
            along_x = (2 * dvariance - gain * centred * inverse * inverse) / count
            constant = (dmean - gain * dshift) / count - along_x * mean
            dx = run.ops.affine_grad(dy, x, gain, along_x, constant, None)
        else:
            dx = run.ops.affine(dy, gain, run.ops.zeros(gain.shape))
        return [dx, _as_blob(centred * inverse), _as_blob(dshift)]

    def to_onnx(self, b: Builder, x: Value, *params: np.ndarray) -> list[Value]:
        scale, shift, *stored = (param.ravel() for param in params)
        if self.uses_batch:
            batch = onnx_moments(b, x)
            y = x.op("BatchNormalization", scale, shift, *batch, epsilon=self.eps)
            return [y, *(part.reshape(1, -1, 1, 1) for part in batch[: len(self.spec.top) - 1])]
        if stored:
            return [x.op("BatchNormalization", scale, shift, *stored, epsilon=self.eps)]
        return [x * per_channel(scale, b.rank) + per_channel(shift, b.rank)]


def _as_blob(values: Array) -> Array:
    return values.reshape(1, -1, 1, 1)
