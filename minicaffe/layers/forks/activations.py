"""The forks' element-wise layers."""

from __future__ import annotations

from typing import Any

from minicaffe.backends.ops import Array
from minicaffe.layers.activations import Activation
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register


@register("ReLU6")
class ReLU6(Activation):
    """y = min(max(x, 0) + `negative_slope` min(x, 0), 6). From MobileNet-YOLO."""

    def setup(self) -> None:
        self.slope = self.spec.relu6_param.negative_slope or self.spec.relu_param.negative_slope

    def value(self, xp: Any, x: Array) -> Array:
        return (
            xp.minimum(xp.maximum(x, 0) + xp.minimum(x, 0) * self.slope, 6)
            if self.slope
            else xp.clip(x, 0, 6)
        )

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return (xp.maximum(xp.sign(x), 0) * (1 - self.slope) + self.slope) * (y < 6)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("LeakyRelu", alpha=self.slope).op("Min", 6.0) if self.slope else x.op("Clip", 0.0, 6.0)
