"""The gate and shortcut of a squeeze-and-excitation block."""

from __future__ import annotations

from minicaffe.backends.ops import Array, Shape, product, product_plus
from minicaffe.errors import quoted, shape_text
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_axes, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register


@register("Axpy")
class Axpy(Layer):
    """a x + y, for the bottoms a, x and y, where a has one value for each item and channel. From SENet."""

    bottom_count = (3, 3)

    def shapes(self, a: Shape, x: Shape, y: Shape) -> Shape:
        need_axes(self, 1, x, 2)
        if a[:2] != x[:2] or any(size != 1 for size in a[2:]):
            raise wrong_shape(self, 0, a, f"have one value for each item and channel: {shape_text(x[:2])}")
        if y != x:
            raise wrong_shape(self, 2, y, f"match {quoted(self.spec.bottom[1])} ({shape_text(x)})")
        return x

    def forward(self, run: Run, a: Array, x: Array, y: Array) -> tuple[Array, tuple[Shape, Array, Array]]:
        gate = a.reshape(x.shape[:2] + (1,) * (x.ndim - 2))
        return run.ops.elementwise(product_plus, x, gate, y), (a.shape, gate, x)

    def backward(self, run: Run, saved: tuple[Shape, Array, Array], dy: Array) -> list[Array]:
        shape, gate, x = saved
        sums = run.ops.total(product, tuple(range(2, x.ndim)), dy, x)
        return [run.ops.reshape(sums, shape), run.ops.elementwise(product, dy, gate), dy]

    def to_onnx(self, b: Builder, a: Value, x: Value, y: Value) -> Value:
        return a.unsqueeze(*range(b.rank, len(b.bottom_shapes[1]))) * x + y
