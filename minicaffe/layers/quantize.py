"""The layer that rounds a blob to eight bits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe import int8
from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import LayerParameter


@register("Quantize")
class Quantize(Layer):
    """minicaffe's own: y = (q - `zero_point`) `scale`, for the q from 0 to 255 that brings y nearest to x.

    The gradient passes straight through, except where x was clipped.
    """

    keeps_positions = True

    def setup(self) -> None:
        self.scale, self.zero_point = self.spec.quantize_param.scale, self.spec.quantize_param.zero_point
        if not int8.SMALLEST_STEP <= self.scale < math.inf:
            message = f"scale must be finite and at least {int8.SMALLEST_STEP:g}, got {self.scale:g}"
            raise self.error("quantize_param.scale", message, "minicaffe quantize finds it from sample data")
        if self.zero_point > int8.LARGEST_BYTE:
            message = f"zero_point must be from 0 to {int8.LARGEST_BYTE}, got {self.zero_point}"
            raise self.error("quantize_param.zero_point", message)
        self.low, self.high = ((q - self.zero_point) * self.scale for q in (0, int8.LARGEST_BYTE))

    def forward(self, run: Run, x: Array) -> tuple[Array, Array]:
        q = run.ops.quantize(x, self.scale, self.zero_point)
        return run.ops.dequantize(q, self.scale, self.zero_point), x

    def backward(self, run: Run, x: Array, dy: Array) -> Array:
        return run.ops.elementwise(self._unless_clipped, dy, x)

    def _unless_clipped(self, xp: Any, dy: Array, x: Array) -> Array:
        return dy * (x > self.low - self.scale / 2) * (x < self.high + self.scale / 2)

    def sample(self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape) -> np.ndarray:
        return random.uniform(self.low, self.high, shape)

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        scale, zero_point = spec.quantize_param.scale, spec.quantize_param.zero_point
        return [f"{-zero_point * scale:.3g} to {(int8.LARGEST_BYTE - zero_point) * scale:.3g}"]
