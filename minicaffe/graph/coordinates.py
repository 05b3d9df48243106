"""Where a layer's outputs lie on its inputs, worked out from its message alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.proto.caffe_pb2 import LayerParameter

CONVOLUTIONS = ("Convolution", "DepthwiseConvolution", "ConvolutionDepthwise", "Im2col")
# Each output stays where its input is.
PASS_THROUGH = (
    *("AbsVal", "BatchNorm", "Bias", "BN", "BNLL", "Clip", "Dropout", "Eltwise", "ELU", "Exp", "Log", "LRN"),
    *("MVN", "Normalize", "Power", "PReLU", "ReLU", "ReLU6", "Scale", "ShuffleChannel", "Sigmoid", "Softmax"),
    *("Split", "Swish", "TanH", "Threshold"),
)


class CoordMap(NamedTuple):
    """Output coordinate = `scale` * input coordinate + `shift`, on the axes after `axis` (None: on all).

    Each value is one number, or an array with one entry for each axis.
    """

    axis: int | None = None
    scale: Any = 1
    shift: Any = 0

    def after(self, first: CoordMap) -> CoordMap:
        axis = first.axis if self.axis is None else self.axis
        return CoordMap(axis, self.scale * first.scale, self.scale * first.shift + self.shift)

    def inverse(self) -> CoordMap:
        return CoordMap(self.axis, 1 / self.scale, -self.shift / self.scale)


def window_of(spec: LayerParameter) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The channel axis, stride, dilated kernel and pad of a pooling layer or any kind of convolution."""
    pools = spec.type == "Pooling"
    settings: Any = spec.pooling_param if pools else spec.convolution_param

    def read(name: str, field: str, default: int) -> np.ndarray:
        if settings.HasField(f"{name}_h") or settings.HasField(f"{name}_w"):
            return np.array([getattr(settings, f"{name}_h"), getattr(settings, f"{name}_w")])
        return np.array(getattr(settings, field) or default, int, ndmin=1)

    dilation = np.array(1 if pools else settings.dilation or 1, int)
    extent = dilation * (read("kernel", "kernel_size", 1) - 1) + 1
    return 1 if pools else settings.axis, read("stride", "stride", 1), extent, read("pad", "pad", 0)


def layer_map(spec: LayerParameter, offsets: Sequence[int] | None = None) -> CoordMap | None:
    """The map from a layer's first bottom to its tops, if there is one. `offsets` replace a Crop's own."""
    if spec.type in PASS_THROUGH or (spec.type == "Concat" and spec.concat_param.axis in (0, 1)):
        return CoordMap()
    if spec.type == "Crop":
        shift = -np.array(offsets or spec.crop_param.offset or 0, int, ndmin=1)
        return CoordMap(spec.crop_param.axis - 1, 1, shift)
    if spec.type in (*CONVOLUTIONS, "Deconvolution", "Pooling") and not spec.pooling_param.global_pooling:
        axis, stride, extent, pad = window_of(spec)
        spread = CoordMap(axis, stride, (extent - 1) / 2 - pad)
        return spread if spec.type == "Deconvolution" else spread.inverse()
    return None
