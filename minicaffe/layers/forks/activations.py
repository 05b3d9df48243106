"""The forks' element-wise layers."""

from __future__ import annotations

import math
from typing import Any

from minicaffe.backends.ops import Array
from minicaffe.layers.activations import Activation, sigmoid, softplus
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.exporting import Builder, Value, unsupported
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN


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


@register("Mish")
class Mish(Activation):
    """y = x tanh(log(1 + exp(x))). From the ports of YOLOv4."""

    def value(self, xp: Any, x: Array) -> Array:
        return x * xp.tanh(softplus(xp, x))

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        gate = xp.tanh(softplus(xp, x))
        return gate + x * (1 - gate * gate) * sigmoid(xp, x)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x * x.op("Softplus").op("Tanh")


@register("NegSquare")
class NegSquare(Activation):
    """y = -x^2. From LiteFlowNet."""

    def value(self, xp: Any, x: Array) -> Array:
        return -(x * x)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return x * -2

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return (x * x).op("Neg")


def _leak(xp: Any, x: Array, signs: Array, divisors: Array) -> Array:
    return x * (signs > 0) + x * (signs <= 0) / divisors


@register("Insanity")
class Insanity(Layer):
    """y = max(x, 0) + min(x, 0) / a: the randomized rectifier, from happynear's fork.

    TRAIN draws each a from `lb` to `ub`. In TEST it is (`ub` - `lb`) / log(`ub` / `lb`).
    """

    family = Family.ACTIVATION
    keeps_positions = True

    def setup(self) -> None:
        self.low, self.high = self.spec.insanity_param.lb, self.spec.insanity_param.ub
        if not (self.low < self.high and self.low * self.high > 0):
            raise self.error("insanity_param", "lb must be below ub, and 0 cannot lie between them")
        self.slope = math.log(self.high / self.low) / (self.high - self.low)

    def forward(self, run: Run, x: Array) -> tuple[Array, Array]:
        return self.backward(run, x, x) if self.is_random else run.ops.rectify(x, self.slope), x

    def backward(self, run: Run, x: Array, dy: Array) -> Array:
        if not self.is_random:
            return run.ops.rectify_grad(dy, x, self.slope)
        divisors = (
            run.ops.uniform(run.key, x.shape) * (self.high - self.low) + self.low
        )  # the key repeats them
        return run.ops.elementwise(_leak, dy, x, divisors)

    @property
    def is_random(self) -> bool:
        return self.phase == TRAIN

    def to_onnx(self, b: Builder, x: Value) -> Value:
        if self.is_random:
            raise unsupported("Insanity in TRAIN", "phase")
        return x.op("LeakyRelu", alpha=self.slope)
