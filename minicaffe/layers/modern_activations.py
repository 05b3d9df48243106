"""Activations from after Caffe's time, which pretrained and imported nets need."""

from __future__ import annotations

import math
from typing import Any

from minicaffe.backends.ops import Array
from minicaffe.layers.activations import Activation
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register

# Abramowitz and Stegun's 7.1.26: for a >= 0, the normal distribution's tail beyond a is within 8e-8 of
# exp(-a^2 / 2) times this polynomial in t = 1 / (1 + TAIL_SCALE a). The first term is that of t^1.
TAIL_SCALE = 0.3275911 / math.sqrt(2)
TAIL_TERMS = tuple(c / 2 for c in (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))


@register("HardSigmoid")
class HardSigmoid(Activation):
    """minicaffe's own: y = x / 6 + 1/2, clamped to [0, 1]."""

    saves_top = True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.clip(x * (1 / 6) + 0.5, 0, 1)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return xp.sign(y * (1 - y)) * (1 / 6)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("HardSigmoid", alpha=1 / 6, beta=0.5)


@register("HardSwish")
class HardSwish(Activation):
    """minicaffe's own: y = x HardSigmoid(x)."""

    def value(self, xp: Any, x: Array) -> Array:
        return xp.clip(x * (1 / 6) + 0.5, 0, 1) * x

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return (x * (1 / 3) + 0.5) * (xp.abs(x) < 3) + (x >= 3)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("HardSwish")


def _tail(xp: Any, a: Array) -> Array:
    t, total = 1 / (a * TAIL_SCALE + 1), 0.0
    for term in reversed(TAIL_TERMS):
        total = t * (total + term)
    return total * xp.exp(a * a * -0.5)


@register("GELU")
class GELU(Activation):
    """minicaffe's own: y = x P(x), where P is the standard normal distribution function, to within 1e-7."""

    def value(self, xp: Any, x: Array) -> Array:
        size = xp.minimum(xp.abs(x), 40)  # the tail is 0 by then, and infinity times it is not
        return xp.maximum(x, 0) - size * _tail(xp, size)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        density = xp.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return xp.sign(x) * (0.5 - _tail(xp, xp.abs(x))) + 0.5 + x * density

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x * ((x * math.sqrt(0.5)).op("Erf") + 1.0) * 0.5
