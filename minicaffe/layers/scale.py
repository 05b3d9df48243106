"""Scale and Bias: an operand spread over the bottom's other axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, identity, plus, product, product_plus
from minicaffe.errors import shape_text
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import FillerParameter


class Spread(Layer):
    """The operand is the second bottom, or else a blob. It must equal the bottom's axes from `axis` on."""

    bottom_count = (1, 2)
    param_name: str
    onnx_operators: tuple[str, ...]  # one for each operand
    family = Family.NORMALIZATION
    keeps_positions = True

    def setup(self) -> None:
        self.settings: Any = getattr(self.spec, self.param_name)

    def operand_shape(self, x: Shape, given: Shape | None = None) -> Shape:
        count = self.settings.num_axes if given is None else len(given)
        if count == 0:
            return ()
        start = self.axis(self.settings.axis, x, f"{self.param_name}.axis")
        shape = x[start:] if count == -1 else x[start : start + count]
        if given is not None and given != shape:
            wanted = f"equal the axes of the {shape_text(x)} bottom from axis {start} on"
            raise wrong_shape(
                self, 1, given, wanted, "axes of size 1 are not spread: remove them with Flatten or Reshape"
            )
        if count != -1 and count != len(shape):
            message = f"num_axes is {count}, but the bottom has {len(x) - start} axes from axis {start} on"
            raise self.error(f"{self.param_name}.num_axes", message)
        return shape

    def shapes(self, *bottoms: Shape) -> Shape:
        self.operand_shape(*bottoms)
        return bottoms[0]

    def spread(self, run: Run, operand: Array, x: Shape) -> Array:
        after = len(x) - self.settings.axis % len(x) - operand.ndim if operand.ndim else 0
        return run.ops.reshape(operand, operand.shape + (1,) * after)

    def gather(self, run: Run, operand: Shape, dy: Array, *factor: Array) -> Array:
        """The gradient of `spread`, for a diff of `dy` times any `factor`."""
        start = self.settings.axis % dy.ndim if operand else 0
        axes = (*range(start), *range(start + len(operand), dy.ndim))
        return run.ops.reshape(run.ops.total(product if factor else identity, axes, dy, *factor), operand)

    def to_onnx(self, b: Builder, x: Value, *operands: Value | np.ndarray) -> Value:
        own = len(self.operand_shape(*b.bottom_shapes))
        trailing = tuple(range(own, b.rank - self.settings.axis % b.rank)) if own else ()
        for op_type, operand in zip(self.onnx_operators, operands):
            shaped = (
                operand.unsqueeze(*trailing)
                if isinstance(operand, Value)
                else np.expand_dims(operand, trailing)
            )
            x = x.op(op_type, shaped)
        return x


@register("Bias")
class Bias(Spread):
    """y = x + b, where b is the second bottom, or a blob shaped like `num_axes` axes of x from `axis` on."""

    param_name = "bias_param"
    onnx_operators = ("Add",)

    def params(self, *bottoms: Shape) -> list[Param]:
        return [Param(self.operand_shape(*bottoms), self.settings.filler)] if len(bottoms) == 1 else []

    def forward(self, run: Run, x: Array, b: Array) -> tuple[Array, Shape]:
        return run.ops.elementwise(plus, x, self.spread(run, b, x.shape)), b.shape

    def backward(self, run: Run, operand: Shape, dy: Array) -> list[Array | None]:
        return [dy, self.gather(run, operand, dy) if run.needs[1] else None]


@register("Scale")
class Scale(Spread):
    """y = s x, plus a blob b with `bias_term`.

    s is the second bottom, or a blob that starts at 1 and is shaped like `num_axes` axes of x from `axis` on.
    """

    param_name = "scale_param"
    onnx_operators = ("Mul", "Add")
    allows_bfloat16 = True

    def params(self, *bottoms: Shape) -> list[Param]:
        settings, shape = self.settings, self.operand_shape(*bottoms)
        multiplier = Param(
            shape, settings.filler if settings.HasField("filler") else FillerParameter(value=1)
        )
        return [multiplier, Param(shape, settings.bias_filler)][len(bottoms) - 1 : 1 + settings.bias_term]

    def forward(self, run: Run, x: Array, *operands: Array) -> tuple[Array, Any]:
        s, *b = (self.spread(run, operand, x.shape) for operand in operands)
        return run.ops.elementwise(product_plus if b else product, x, s, *b), (x, operands[0])

    def backward(self, run: Run, saved: Any, dy: Array) -> list[Array | None]:
        x, s = saved
        return [
            run.ops.elementwise(product, dy, self.spread(run, s, x.shape)) if run.needs[0] else None,
            self.gather(run, s.shape, dy, x) if run.needs[1] else None,
            self.gather(run, s.shape, dy) if any(run.needs[2:]) else None,
        ]
