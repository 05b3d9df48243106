"""The rectifier."""

from __future__ import annotations

from minicaffe.backends.ops import Array
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register


@register("ReLU")
class ReLU(Layer):
    """y = max(x, 0) + `negative_slope` min(x, 0). At 0 the gradient is the slope."""

    family = Family.ACTIVATION
    keeps_positions = True
    allows_bfloat16 = True

    def setup(self) -> None:
        self.slope = self.spec.relu_param.negative_slope
        self.saves_top = self.slope >= 0 and self.spec.bottom == self.spec.top

    def forward(self, run: Run, x: Array) -> tuple[Array, Array]:
        y = run.ops.rectify(x, self.slope)
        return y, y if self.slope >= 0 else x  # y has the signs of x, and is kept anyway

    def backward(self, run: Run, signs: Array, dy: Array) -> Array:
        return run.ops.rectify_grad(dy, signs, self.slope)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("LeakyRelu", alpha=self.slope) if self.slope else x.op("Relu")
