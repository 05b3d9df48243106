"""BatchNorm with its own scale and bias, in five blobs, as NVIDIA's and Xilinx's forks have it."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.batch_norm import Normalization, onnx_moments
from minicaffe.layers.checks import need_axes
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks.passes import count_pass
from minicaffe.layers.registry import variant
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, FillerParameter, LayerParameter

LEAST_NVIDIA_EPS = 1e-5


def _has_fillers(spec: LayerParameter) -> bool:
    return any(map(spec.batch_norm_param.HasField, ("scale_filler", "bias_filler")))


def _learns_first_blob(spec: LayerParameter) -> bool:
    """Xilinx's first blob is the scale. NVIDIA's is the mean, which is never learned."""
    return bool(spec.param and spec.param[0].lr_mult)


def _is_nvidia(spec: LayerParameter) -> bool:
    return spec.batch_norm_param.scale_bias or (_has_fillers(spec) and not _learns_first_blob(spec))


def _is_xilinx(spec: LayerParameter) -> bool:
    """Where both forks compute the same, NVIDIA's stands for them. It takes blobs in either order."""
    settings = spec.batch_norm_param
    is_frozen = settings.use_global_stats or not settings.HasField("use_global_stats")
    is_alike = spec.phase == TEST and is_frozen and settings.eps >= np.float32(LEAST_NVIDIA_EPS)
    return _has_fillers(spec) and (_learns_first_blob(spec) or not is_alike)


class FiveBlobs(Layer):
    """y = scale (x - mean) / sqrt(variance + eps) + bias."""

    family = Family.NORMALIZATION
    keeps_positions = allows_bfloat16 = True
    order: ClassVar[tuple[str, ...]]
    copying_passes: ClassVar[int]  # in which the batch's statistics replace the stored ones
    stores_eps: ClassVar[bool]
    eps: float
    frozen: bool

    def shapes(self, x: Shape) -> Shape:
        need_axes(self, 0, x, 2)
        return x

    def params(self, x: Shape) -> list[Param]:
        settings, ones = self.spec.batch_norm_param, FillerParameter(value=1)
        blobs = {
            "scale": Param(x[1:2], settings.scale_filler if settings.HasField("scale_filler") else ones),
            "bias": Param(x[1:2], settings.bias_filler),
            "spare": Param((1,), ones, learned=False),
        }
        return [blobs.get(name, Param(x[1:2], learned=False)) for name in self.order]

    def from_stored(self, arrays: list[Any]) -> list[Any]:
        if len(arrays) == 4:
            arrays, order = [*arrays, np.ones(1, np.float32)], XilinxBatchNorm.order
        elif (
            len(arrays) == 5
            and all(array is not None for array in arrays)
            and arrays[2].size != arrays[4].size
        ):
            order = XilinxBatchNorm.order if arrays[4].size == 1 else NvidiaBatchNorm.order
        else:
            return arrays
        return [arrays[order.index(name)] for name in self.order]

    def forward(self, run: Run, x: Array, *blobs: Array) -> tuple[Array, tuple[Array, Normalization]]:
        own, xp = dict(zip(self.order, blobs)), run.xp
        mean, variance = own["mean"], own["variance"]
        if not self.frozen and x.size:
            mean, variance = run.ops.moments(x)
            earlier = count_pass(run) if self.phase == TRAIN else run.ops.zeros((1,))
            kept = (earlier >= self.copying_passes).astype(
                mean.dtype
            ) * self.spec.batch_norm_param.moving_average_fraction
            for name, new in ("mean", mean), ("variance", variance + self.eps * self.stores_eps):
                run.updates[self.order.index(name)] = kept * own[name] + (1 - kept) * new
        plain = Normalization.of(mean, 1 / xp.sqrt(variance + self.eps), not self.frozen)
        normalization = plain.scaled(own["scale"], own["bias"])
        return normalization.forward(run.ops, x), (x, normalization)

    def backward(self, run: Run, saved: tuple[Array, Normalization], dy: Array) -> list[Array | None]:
        x, normalization = saved
        dx, *diffs = normalization.backward(run.ops, x, dy, run.needs[0], any(run.needs[1:]))
        return [dx, *map(dict(zip(("scale", "bias"), diffs)).get, self.order)]

    def to_onnx(self, b: Builder, x: Value, *blobs: np.ndarray) -> Value:
        own = dict(zip(self.order, blobs))
        statistics = (own["mean"], own["variance"]) if self.frozen else onnx_moments(b, x)
        return x.op("BatchNormalization", own["scale"], own["bias"], *statistics, epsilon=self.eps)


@variant("BatchNorm", "NVIDIA/caffe", "tidsp/caffe-jacinto", possible=_is_nvidia, certain=_is_nvidia)
class NvidiaBatchNorm(FiveBlobs):
    """With `scale_bias` or a filler. The blobs are mean, variance, a spare, scale and bias.

    The phase alone decides which statistics are used, and `eps` is at least 1e-5. TRAIN stores the batch's
    mean and its variance plus `eps` in the first two passes, and moving averages of them afterwards. Weights
    in Xilinx's order are put in this one.
    """

    order = ("mean", "variance", "spare", "scale", "bias")
    copying_passes, stores_eps = 2, True

    def setup(self) -> None:
        self.eps, self.frozen = max(self.spec.batch_norm_param.eps, LEAST_NVIDIA_EPS), self.phase == TEST


@variant(
    "BatchNorm",
    "Xilinx/Vitis-AI",
    possible=lambda spec: not spec.batch_norm_param.scale_bias,
    certain=_is_xilinx,
)
class XilinxBatchNorm(FiveBlobs):
    """With a filler, and a first blob that is learned. The blobs are scale, bias, mean, variance and a spare.

    `use_global_stats` overrides the phase. The batch's statistics are stored as they are in the first pass
    and in TEST, and otherwise as moving averages. Weights in NVIDIA's order, or with no spare, are accepted.
    """

    order = ("scale", "bias", "mean", "variance", "spare")
    copying_passes, stores_eps = 1, False

    def setup(self) -> None:
        settings = self.spec.batch_norm_param
        self.eps = settings.eps
        self.frozen = (
            settings.use_global_stats if settings.HasField("use_global_stats") else self.phase == TEST
        )
