"""What a layer's `to_onnx` works with. The ONNX package itself is needed only by the builder behind it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError

END = np.iinfo(np.int64).max  # a slice's stop
LOWEST = float(np.finfo(np.float32).min)
_FLOAT, _INT64 = 1, 7  # ONNX's numbers for these types


def unsupported(what: str, *field: str) -> CaffeError:
    return CaffeError(f"{what} cannot be exported to ONNX", field=field)


def per_channel(values: np.ndarray, rank: int) -> np.ndarray:
    """`values` shaped to broadcast along axis 1 of a tensor with `rank` axes."""
    return values.reshape(-1, *[1] * (rank - 2))


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.builder.op(name, *((other, self) if swapped else (self, other)))


class Value:
    """A tensor of the model. In its arithmetic, a Python float is a float32 and an int is an int64."""

    __array_ufunc__ = None  # so that `array + value` comes here

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder = builder
        self.name = name

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)  # of ints, it truncates
    __matmul__ = _operator("MatMul")
    __gt__, __ge__, __lt__ = _operator("Greater"), _operator("GreaterOrEqual"), _operator("Less")
    __and__ = _operator("And")

    def op(self, op_type: str, *others: Any, **attributes: Any) -> Value:
        return self.builder.op(op_type, self, *others, **attributes)

    def shape(self, start: int = 0, end: int = END) -> Value:
        return self.op("Shape", start=start, end=None if end == END else end)

    def reshape(self, *parts: Any) -> Value:
        """Each part is a size, or a value that holds some. A 0 copies the size in that place."""
        return self.op("Reshape", self.builder.sizes(*parts))

    def slice(self, axis: int, start: int, stop: int = END, step: int = 1) -> Value:
        return self.op("Slice", [start], [stop], [axis], [step])

    def split(self, axis: int, count: int, sizes: Any = None) -> list[Value]:
        return self.builder.ops("Split", count, self, sizes, axis=axis)

    def take(self, index: Any, axis: int = 0) -> Value:
        return self.op("Gather", index, axis=axis)

    def transpose(self, *order: int) -> Value:
        return self.op("Transpose", perm=order)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op("Unsqueeze", axes) if axes else self

    def floats(self) -> Value:
        return self.op("Cast", to=_FLOAT)

    def ints(self) -> Value:
        return self.op("Cast", to=_INT64)


class Builder(Protocol):
    """Adds the nodes of one layer to a model of opset 17."""

    # As the net has them now. Read any size that may vary, such as the batch's, from `Value.shape` instead.
    bottom_shapes: list[Shape]

    @property
    def rank(self) -> int:
        """How many axes the first bottom has."""
        return len(self.bottom_shapes[0])

    def value(self, thing: Any) -> Value:
        """A number, list or array as a constant; a Value as it is."""

    def ops(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """A node with `count` outputs. An input or attribute of None is left out."""

    def body(self, step: Callable[..., Sequence[Value]], count: int) -> Any:
        """`step` as a subgraph with `count` inputs, for a loop."""

    def rounded(self, x: Value, scale: float, zero_point: int) -> Value:
        """`x` quantized to unsigned bytes, and dequantized again."""

    def rearranged(self, x: Value, op_type: str, **attributes: Any) -> Value:
        """An operator that only moves values. If `x` was `rounded`, the result is marked so too."""

    def int8_params(self, x: Value, axis: int, weights: Any, bias: Any = None) -> list[Value]:
        """A product's rounded parameters, as integers if `x` was `rounded`. `axis` has the outputs."""

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def concat(self, parts: Sequence[Any], axis: int) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def sizes(self, *parts: Any) -> Value:
        """A shape, from sizes and from values that hold some."""
        if not any(isinstance(part, Value) for part in parts):
            return self.value(np.array(parts, np.int64))
        return self.concat([part if isinstance(part, Value) else [part] for part in parts], 0)

    def full(self, fill: float, *shape: Any) -> Value:
        return self.op("Expand", fill, self.sizes(*shape))

    def count_to(self, size: Value) -> Value:
        """0.0, 1.0, ... up to the one entry of `size`."""
        return self.op("Range", 0, size.take(0), 1).floats()

    def where(self, condition: Value, then: Any, otherwise: Any) -> Value:
        return self.op("Where", condition, then, otherwise)
