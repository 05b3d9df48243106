"""Joining blobs along an axis, and cutting one apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from minicaffe.backends.ops import Array, Shape
from minicaffe.errors import quoted, shape_text
from minicaffe.layers.base import MANY, Layer, Run
from minicaffe.layers.checks import wrong_shape
from minicaffe.layers.exporting import END, Builder, Value
from minicaffe.layers.geometry import POINTWISE, Footprint
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import LayerParameter


def _chosen_axis(layer: Layer, group: str, old_name: str) -> tuple[int, str]:
    """The axis, under its present or its old name, and the field that gave it."""
    settings = getattr(layer.spec, group)
    if settings.HasField(old_name) and settings.HasField("axis"):
        raise layer.error(f"{group}.{old_name}", f"axis and {old_name} are both set", f"remove {old_name}")
    name = old_name if settings.HasField(old_name) else "axis"
    return getattr(settings, name), f"{group}.{name}"


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _cut(x: Array, axis: int, edges: Sequence[int]) -> list[Array]:
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, slice(start, stop))] for start, stop in pairwise(edges)]


def _join(run: Run, parts: Sequence[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else run.ops.concatenate(parts, axis % parts[0].ndim)


@register("Concat")
class Concat(Layer):
    """Joins the bottoms along `axis`. Their other axes must agree."""

    bottom_count = (1, MANY)
    allows_bfloat16 = True

    def setup(self) -> None:
        self.along, self.field = _chosen_axis(self, "concat_param", "concat_dim")

    def shapes(self, *bottoms: Shape) -> Shape:
        first = bottoms[0]
        axis = self.axis(self.along, first, self.field)
        for index, shape in enumerate(bottoms):
            if len(shape) != len(first) or _resized(shape, axis, first[axis]) != first:
                wanted = f"match {quoted(self.spec.bottom[0])} ({shape_text(first)}) on every axis but {axis}"
                raise wrong_shape(self, index, shape, wanted)
        return _resized(first, axis, sum(shape[axis] for shape in bottoms))

    def forward(self, run: Run, *parts: Array) -> tuple[Array, list[int]]:
        return _join(run, parts, self.along), [0, *accumulate(part.shape[self.along] for part in parts)]

    def backward(self, run: Run, edges: list[int], dy: Array) -> list[Array]:
        return _cut(dy, self.along, edges)

    def to_onnx(self, b: Builder, *bottoms: Value) -> Value:
        return b.concat(bottoms, self.along)

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint | None:
        return POINTWISE if spec.concat_param.axis in (0, 1) else None


@register("Slice")
class Slice(Layer):
    """Cuts the bottom along `axis` at each `slice_point`, or into equal parts if there are none."""

    top_count = (1, MANY)

    def setup(self) -> None:
        self.along, self.field = _chosen_axis(self, "slice_param", "slice_dim")
        self.points = list(self.spec.slice_param.slice_point)
        if self.points and len(self.points) != len(self.spec.top) - 1:
            message = f"{len(self.spec.top)} tops need one slice_point fewer, got {len(self.points)}"
            raise self.error("slice_param.slice_point", message)
        if any(start >= stop for start, stop in pairwise([0, *self.points])):
            raise self.error("slice_param.slice_point", f"slice points must rise from 1, got {self.points}")

    def edges(self, size: int) -> list[int]:
        parts = len(self.spec.top)
        if self.points and self.points[-1] > size:
            message = f"slice_point {self.points[-1]} is past the end of an axis of size {size}"
            raise self.error(f"slice_param.slice_point.{parts - 2}", message)
        if not self.points and size % parts:
            message = f"an axis of size {size} does not divide into {parts} equal parts"
            raise self.error("slice_param", message, "give a slice_point for each cut")
        return [0, *(self.points or (size // parts * i for i in range(1, parts))), size]

    def shapes(self, x: Shape) -> list[Shape]:
        axis = self.axis(self.along, x, self.field)
        return [_resized(x, axis, stop - start) for start, stop in pairwise(self.edges(x[axis]))]

    def forward(self, run: Run, x: Array) -> tuple[list[Array], None]:
        return _cut(x, self.along, self.edges(x.shape[self.along])), None

    def backward(self, run: Run, saved: None, *diffs: Array) -> Array:
        return _join(run, diffs, self.along)

    def to_onnx(self, b: Builder, x: Value) -> list[Value]:
        axis, points = self.along, self.points
        if not points:
            return x.split(axis, len(self.spec.top))
        return [x.slice(axis, start, stop) for start, stop in zip([0, *points], [*points, END])]
