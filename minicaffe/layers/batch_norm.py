"""BatchNorm, and the arithmetic that it shares with the forks' versions of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape
from minicaffe.errors import CaffeError
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import need_axes
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TEST


class Normalization(NamedTuple):
    """y = gamma (x - mean) gain + beta for each channel, held as scale x + shift."""

    mean: Array
    gain: Array
    from_batch: bool  # the mean and gain depend on x
    scale: Array
    shift: Array

    @staticmethod
    def of(mean: Array, gain: Array, from_batch: bool) -> Normalization:
        return Normalization(mean, gain, from_batch, gain, -mean * gain)

    def scaled(self, gamma: Array, beta: Array | None = None) -> Normalization:
        shift = self.shift * gamma
        return self._replace(scale=self.scale * gamma, shift=shift if beta is None else shift + beta)

    def forward(self, ops: Ops, x: Array) -> Array:
        return ops.affine(x, self.scale, self.shift, self.mean if self.scale is self.gain else None)

    def backward(
        self, ops: Ops, x: Array, dy: Array, for_x: bool, for_params: bool, gamma: Array | None = None
    ) -> list[Array | None]:
        """The diffs of x, gamma and beta. `gamma` is its blob now, which a script may have changed."""
        scale = self.scale if gamma is None else self.gain * gamma
        dx = dgamma = dbeta = None
        tilt = offset = ops.xp.zeros_like(self.scale)
        if for_params or self.from_batch:
            dbeta, spread = ops.affine_grad_sums(dy, x, self.mean, None)
            dgamma = spread * self.gain
            if self.from_batch:
                share = scale / -max(x.size // max(x.shape[1], 1), 1)
                tilt = share * dgamma * self.gain
                offset = share * dbeta - tilt * self.mean
        if for_x:
            dx = ops.affine_grad(dy, x, scale, tilt, offset, None)
        return [dx, dgamma, dbeta]


@register("BatchNorm")
class BatchNorm(Layer):
    """y = (x - mean) / sqrt(variance + `eps`), for each channel. A Scale layer usually follows.

    TRAIN uses the batch's statistics and adds them to three blobs: decaying sums of means, of variances
    and of ones. TEST uses those. `use_global_stats` overrides the phase.
    """

    family = Family.NORMALIZATION
    keeps_positions = True
    allows_bfloat16 = True

    def setup(self) -> None:
        settings = self.spec.batch_norm_param
        if settings.update_global_stats:
            message = "update_global_stats is from a fork, and is not supported"
            raise self.error("batch_norm_param.update_global_stats", message, "remove it")
        self.eps, self.fraction = settings.eps, settings.moving_average_fraction
        self.frozen = (
            settings.use_global_stats if settings.HasField("use_global_stats") else self.phase == TEST
        )
        if self.phase == TEST and not self.frozen:
            message = (
                "in TEST this uses the batch's own statistics, so results depend on the rest of the batch"
            )
            self.warn("batch_norm_param.use_global_stats", message, "remove use_global_stats")
        for index, blob in enumerate(self.spec.param):
            if blob.lr_mult:
                message = "BatchNorm's blobs are statistics, which cannot be learned"
                raise self.error(f"param.{index}", message, "remove the param entries, or set lr_mult: 0")

    def shapes(self, x: Shape) -> Shape:
        need_axes(self, 0, x, 1)
        return x

    def params(self, x: Shape) -> list[Param]:
        return [Param(shape, learned=False) for shape in (x[1:2] or (1,), x[1:2] or (1,), (1,))]

    def review(self, means: object, variances: object, count: Callable[[], np.ndarray]) -> None:
        if self.frozen and not count().any():
            self.warnings.append(self.never_gathered())

    def never_gathered(self) -> CaffeError:
        message = f"its statistics were never gathered, so it multiplies by {(self.eps or 1e-38) ** -0.5:.0f}"
        cure = "load trained weights, or train without use_global_stats: true"
        return self.error("batch_norm_param", message, cure)

    def normalization(
        self, run: Run, x: Array, means: Array, variances: Array, count: Array
    ) -> Normalization:
        xp = run.xp
        if self.frozen or not x.size:  # an empty batch, as Filter can give, has no statistics to add
            share = xp.where(count == 0, 0, 1 / xp.where(count == 0, 1, count))
            mean, variance = means * share, variances * share
        else:
            mean, variance = run.ops.moments(x)
            values = x.size // x.shape[1]
            unbiased = variance * (values / (values - 1) if values > 1 else 1)
            for index, (old, new) in enumerate(((means, mean), (variances, unbiased), (count, 1))):
                run.updates[index] = self.fraction * old + new
        return Normalization.of(mean, 1 / xp.sqrt(variance + self.eps), not self.frozen)

    def forward(self, run: Run, x: Array, *statistics: Array) -> tuple[Array, tuple[Array, Normalization]]:
        columns = x if x.ndim > 1 else x[:, None]
        normalization = self.normalization(run, columns, *statistics)
        return run.ops.reshape(normalization.forward(run.ops, columns), x.shape), (columns, normalization)

    def backward(self, run: Run, saved: tuple[Array, Normalization], dy: Array) -> Array:
        x, normalization = saved
        dx = normalization.backward(run.ops, x, run.ops.reshape(dy, x.shape), True, False)[0]
        return run.ops.reshape(dx, dy.shape)

    def to_onnx(
        self, b: Builder, x: Value, means: np.ndarray, variances: np.ndarray, count: np.ndarray
    ) -> Value:
        factor = 1 / count if count.item() else 0
        statistics = (means * factor, variances * factor) if self.frozen else onnx_moments(b, x)
        identity = np.ones_like(means), np.zeros_like(means)
        return x.op("BatchNormalization", *identity, *statistics, epsilon=self.eps)

    def from_stored(self, arrays: list[Any]) -> list[Any]:
        if len(arrays) > 3:
            message = f"the weights have {len(arrays)} blobs for it, as in NVIDIA's and Xilinx's forks, not 3"
            cure = (
                "for NVIDIA's set scale_bias: true in batch_norm_param; for Xilinx's, --fork Xilinx/Vitis-AI"
            )
            raise self.error("type", message, cure)
        return arrays


def onnx_moments(b: Builder, x: Value) -> tuple[Value, Value]:
    axes = [axis for axis in range(b.rank) if axis != 1]
    mean = x.op("ReduceMean", axes=axes)
    centred = x - mean
    return mean.reshape(-1), (centred * centred).op("ReduceMean", axes=axes).reshape(-1)
