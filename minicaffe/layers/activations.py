"""Element-wise layers that differ only by a formula and its derivative."""

from __future__ import annotations

import math
from typing import Any

from minicaffe.backends.ops import Array
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register


def sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (xp.exp(-x) + 1)


def softplus(xp: Any, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log(xp.exp(-xp.abs(x)) + 1)


def linear(x: Array, scale: float, shift: float) -> Array:
    """scale x + shift, without the passes that would change nothing."""
    scaled = x if scale == 1 else x * scale
    return scaled + shift if shift else scaled


def power(x: Array, exponent: float) -> Array:
    if exponent == 0 or exponent not in range(-8, 9):
        return x**exponent
    product = math.prod([x] * int(abs(exponent) - 1), start=x)  # many times quicker than a general power
    return product if exponent > 0 else 1 / product


class Activation(Layer):
    """y = value(x), element by element."""

    family = Family.ACTIVATION
    keeps_positions = True

    def value(self, xp: Any, x: Array) -> Array:
        raise NotImplementedError

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        raise NotImplementedError

    def forward(self, run: Run, x: Array) -> tuple[Array, Any]:
        y = run.ops.elementwise(self.value, x)
        return y, y if self.saves_top else (x, y)

    def backward(self, run: Run, saved: Any, dy: Array) -> Array:
        return run.ops.elementwise(self._chain_rule, dy, *((saved,) if self.saves_top else saved[::-1]))

    def _chain_rule(self, xp: Any, dy: Array, y: Array, x: Array | None = None) -> Array:
        return dy * self.derivative(xp, x, y)


@register("Sigmoid")
class Sigmoid(Activation):
    """y = 1 / (1 + exp(-x))."""

    saves_top = True

    def value(self, xp: Any, x: Array) -> Array:
        return sigmoid(xp, x)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return (1 - y) * y

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("Sigmoid")


@register("TanH")
class TanH(Activation):
    """y = tanh(x)."""

    saves_top = True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.tanh(x)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return 1 - y * y

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("Tanh")


@register("ELU")
class ELU(Activation):
    """y = x where x > 0, and `alpha` (exp(x) - 1) elsewhere."""

    def value(self, xp: Any, x: Array) -> Array:
        return linear(xp.exp(xp.minimum(x, 0)) - 1, self.spec.elu_param.alpha, 0) + xp.maximum(x, 0)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return (y + self.spec.elu_param.alpha) * (x <= 0) + (x > 0)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("Elu", alpha=self.spec.elu_param.alpha)


@register("BNLL")
class BNLL(Activation):
    """y = log(1 + exp(x)), also called softplus."""

    def value(self, xp: Any, x: Array) -> Array:
        return softplus(xp, x)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return xp.exp(x - y)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("Softplus")


@register("AbsVal")
class AbsVal(Activation):
    """y = |x|. The gradient at 0 is 0."""

    def value(self, xp: Any, x: Array) -> Array:
        return xp.abs(x)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return xp.sign(x)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("Abs")


@register("Swish")
class Swish(Activation):
    """y = x sigmoid(`beta` x)."""

    def setup(self) -> None:
        self.beta = self.spec.swish_param.beta

    def value(self, xp: Any, x: Array) -> Array:
        return sigmoid(xp, linear(x, self.beta, 0)) * x

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        scaled = linear(y, self.beta, 0)
        return sigmoid(xp, linear(x, self.beta, 0)) * (1 - scaled) + scaled

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x * linear(x, self.beta, 0).op("Sigmoid")


@register("Clip")
class Clip(Activation):
    """y = x clamped to [`min`, `max`]. The gradient passes on that closed interval."""

    def setup(self) -> None:
        settings = self.spec.clip_param
        if not (settings.HasField("min") and settings.HasField("max")):
            raise self.error("clip_param", "Clip needs both bounds", "add clip_param { min: 0 max: 6 }")
        self.low, self.high = settings.min, settings.max
        if self.low > self.high:
            raise self.error("clip_param.min", f"min {self.low:g} is above max {self.high:g}")

    def value(self, xp: Any, x: Array) -> Array:
        return xp.clip(x, self.low, self.high)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return x == y

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("Clip", self.low, self.high)


@register("Threshold")
class Threshold(Layer):
    """y = 1 where x > `threshold`, and 0 elsewhere. It has no gradient."""

    family = Family.ACTIVATION
    keeps_positions = is_discontinuous = True

    def value(self, xp: Any, x: Array) -> Array:
        return (x > self.spec.threshold_param.threshold).astype(x.dtype)

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        return run.ops.elementwise(self.value, x), None

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return (x > self.spec.threshold_param.threshold).floats()


@register("Power")
class Power(Activation):
    """y = (`shift` + `scale` x) ^ `power`."""

    def setup(self) -> None:
        settings = self.spec.power_param
        self.power, self.scale, self.shift = settings.power, settings.scale, settings.shift
        self.constant = self.power * self.scale == 0

    def value(self, xp: Any, x: Array) -> Array:
        base = xp.full_like(x, self.shift) if self.constant else linear(x, self.scale, self.shift)
        return power(base, self.power)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        if self.constant or self.power == 1:
            return self.power * self.scale
        return power(linear(x, self.scale, self.shift), self.power - 1) * (self.power * self.scale)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        base = linear(x, self.scale, self.shift)
        return base if self.power == 1 else base.op("Pow", self.power)


def _log_of_base(layer: Layer, field: str) -> float:
    base = getattr(layer.spec, field).base
    if base != -1 and not base > 0:
        raise layer.error(f"{field}.base", f"base must be positive, or -1 for e; got {base:g}")
    return 1.0 if base == -1 else math.log(base)


@register("Exp")
class Exp(Activation):
    """y = `base` ^ (`shift` + `scale` x), where a base of -1 means e."""

    def setup(self) -> None:
        log_base = _log_of_base(self, "exp_param")
        self.scale, self.shift = log_base * self.spec.exp_param.scale, log_base * self.spec.exp_param.shift

    def value(self, xp: Any, x: Array) -> Array:
        return xp.exp(linear(x, self.scale, self.shift))

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return linear(y, self.scale, 0)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return linear(x, self.scale, self.shift).op("Exp")


@register("Log")
class Log(Activation):
    """y = the logarithm of (`shift` + `scale` x) to `base`, where a base of -1 means e."""

    def setup(self) -> None:
        self.log_base = _log_of_base(self, "log_param")
        if self.log_base == 0:
            raise self.error("log_param.base", "there is no logarithm to base 1")
        self.scale, self.shift = self.spec.log_param.scale, self.spec.log_param.shift

    def value(self, xp: Any, x: Array) -> Array:
        return linear(xp.log(linear(x, self.scale, self.shift)), 1 / self.log_base, 0)

    def derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return self.scale / self.log_base / linear(x, self.scale, self.shift)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return linear(linear(x, self.scale, self.shift).op("Log"), 1 / self.log_base, 0)
