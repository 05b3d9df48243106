"""The layer that rounds a blob to eight bits."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from minicaffe import int8
from minicaffe.backends.ops import Array, Shape
from minicaffe.errors import CaffeError
from minicaffe.formats.weights import int8_axis
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import LayerParameter


def grid_of(layer: Layer, field: str) -> tuple[float, int]:
    """The scale and zero point in one of the layer's messages, checked."""
    settings = getattr(layer.spec, field)
    if not int8.SMALLEST_STEP <= settings.scale < math.inf:
        message = f"scale must be finite and at least {int8.SMALLEST_STEP:g}, got {settings.scale:g}"
        raise layer.error(f"{field}.scale", message, "minicaffe quantize finds it from sample data")
    if settings.zero_point > int8.LARGEST_BYTE:
        message = f"zero_point must be from 0 to {int8.LARGEST_BYTE}, got {settings.zero_point}"
        raise layer.error(f"{field}.zero_point", message)
    return settings.scale, settings.zero_point


def _is_quantized(spec: LayerParameter) -> bool:
    """Whether the layer rounds its top or its weights to eight bits, here or in an export."""
    return spec.type == "Quantize" or spec.HasField("onnx_rounding") or int8_axis(spec) is not None


def refuse_quantized(specs: Iterable[LayerParameter], what: str) -> None:
    """`what` is something that only a net in floats can be, such as "exported to PyTorch"."""
    if any(map(_is_quantized, specs)):
        raise CaffeError(f"a quantized net cannot be {what}", help="give the net that it was made from")


@register("Quantize")
class Quantize(Layer):
    """minicaffe's own: y = (q - `zero_point`) `scale`, for the q from 0 to 255 that brings y nearest to x.

    The gradient passes straight through, except where x was clipped.
    """

    keeps_positions = True

    def setup(self) -> None:
        self.scale, self.zero_point = grid_of(self, "quantize_param")
        self.low, self.high = ((q - self.zero_point) * self.scale for q in (0, int8.LARGEST_BYTE))

    def forward(self, run: Run, x: Array) -> tuple[Array, Array]:
        q = run.ops.quantize(x, self.scale, self.zero_point)
        return run.ops.dequantize(q, self.scale, self.zero_point), x

    def backward(self, run: Run, x: Array, dy: Array) -> Array:
        return run.ops.elementwise(self._unless_clipped, dy, x)

    def _unless_clipped(self, xp: Any, dy: Array, x: Array) -> Array:
        return dy * (x > self.low - self.scale / 2) * (x < self.high + self.scale / 2)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return b.rounded(x, self.scale, self.zero_point)

    def sample(self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape) -> np.ndarray:
        return random.uniform(self.low, self.high, shape)

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        scale, zero_point = spec.quantize_param.scale, spec.quantize_param.zero_point
        return [f"{-zero_point * scale:.3g} to {(int8.LARGEST_BYTE - zero_point) * scale:.3g}"]
