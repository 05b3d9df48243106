"""Layers that rearrange one blob's values."""

from __future__ import annotations

import math
from typing import Any

from minicaffe.backends.ops import Array, Shape, identity
from minicaffe.errors import shape_text
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import positive
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register


class Reshaping(Layer):
    """The same values in the same order, in the shape that `shapes` gives."""

    shows_bottom = True

    def shapes(self, x: Shape) -> Shape:
        raise NotImplementedError

    def forward(self, run: Run, x: Array) -> tuple[Array, Shape]:
        return run.ops.reshape(x, self.shapes(x.shape)), x.shape

    def backward(self, run: Run, shape: Shape, dy: Array) -> Array:
        return run.ops.reshape(dy, shape)


@register("Flatten")
class Flatten(Reshaping):
    """Merges the axes from `axis` to `end_axis`, inclusive, into one."""

    def shapes(self, x: Shape) -> Shape:
        first = self.axis(self.spec.flatten_param.axis, x, "flatten_param.axis")
        last = self.axis(self.spec.flatten_param.end_axis, x, "flatten_param.end_axis")
        if last < first - 1:
            raise self.error("flatten_param.end_axis", f"end_axis {last} comes before axis {first}")
        return (*x[:first], math.prod(x[first : last + 1]), *x[last + 1 :])

    def to_onnx(self, b: Builder, x: Value) -> Value:
        settings, rank = self.spec.flatten_param, b.rank
        return _replace_axes(b, x, settings.axis % rank, settings.end_axis % rank + 1, -1)


@register("Reshape")
class Reshape(Reshaping):
    """Replaces `num_axes` axes (-1: all the rest), from `axis` on, by `shape`.

    A dim of 0 copies the bottom's, and one dim of -1 is inferred. An `axis` of -1 is after the last.
    """

    def setup(self) -> None:
        self.dims = tuple(self.spec.reshape_param.shape.dim)
        if self.dims.count(-1) > 1 or min(self.dims, default=0) < -1:
            raise self.error("reshape_param.shape", "only one dim may be negative, and it must be -1")

    def shapes(self, x: Shape) -> Shape:
        axis, count = self.spec.reshape_param.axis, self.spec.reshape_param.num_axes
        start = axis if axis >= 0 else len(x) + axis + 1
        if not 0 <= start <= len(x):
            message = f"axis {axis} is out of range for a bottom with {len(x)} axes"
            raise self.error("reshape_param.axis", message)
        end = len(x) if count == -1 else start + count
        if not start <= end <= len(x):
            message = f"num_axes must be from -1 to {len(x) - start} for this bottom, got {count}"
            raise self.error("reshape_param.num_axes", message)
        if 0 in self.dims[len(x) - start :]:
            message = f"a dim of 0 copies the bottom's, but {shape_text(x)} has no axis in that place"
            raise self.error("reshape_param.shape", message)
        asked = top = (*x[:start], *(dim or x[start + i] for i, dim in enumerate(self.dims)), *x[end:])
        if -1 in asked:
            # An empty batch holds no values to count, so count those of one item.
            whole = math.prod(filter(None, x) if 0 in asked else x)
            top = tuple(whole // -math.prod(filter(None, asked)) if dim == -1 else dim for dim in asked)
        if math.prod(top) != math.prod(x):
            message = f"cannot reshape {shape_text(x)} ({math.prod(x)} values) to {shape_text(asked)}"
            raise self.error("reshape_param.shape", message, "a dim of 0 copies, and one of -1 is inferred")
        return top

    def to_onnx(self, b: Builder, x: Value) -> Value:
        settings, rank = self.spec.reshape_param, b.rank
        start = settings.axis % (rank + 1)
        end = rank if settings.num_axes == -1 else start + settings.num_axes
        return _replace_axes(b, x, start, end, *settings.shape.dim)


@register("Tile")
class Tile(Layer):
    """Repeats the whole of `axis` `tiles` times: abc becomes abcabc."""

    def setup(self) -> None:
        self.tiles = positive(self, "tile_param.tiles")

    def shapes(self, x: Shape) -> Shape:
        axis = self.axis(self.spec.tile_param.axis, x, "tile_param.axis")
        return (*x[:axis], x[axis] * self.tiles, *x[axis + 1 :])

    def forward(self, run: Run, x: Array) -> tuple[Array, tuple[Shape, Shape]]:
        axis = self.spec.tile_param.axis % x.ndim
        copies = (math.prod(x.shape[:axis]), self.tiles, math.prod(x.shape[axis:]))
        spread = run.xp.broadcast_to(run.ops.reshape(x, (copies[0], 1, copies[2])), copies)
        flat = run.ops.reshape(spread, (spread.size,))
        return flat.reshape(self.shapes(x.shape)), (x.shape, copies)

    def backward(self, run: Run, saved: tuple[Shape, Shape], dy: Array) -> Array:
        shape, copies = saved
        return run.ops.total(identity, (1,), run.ops.reshape(dy, copies)).reshape(shape)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        repeats = [1] * b.rank
        repeats[self.spec.tile_param.axis] = self.spec.tile_param.tiles
        return x.op("Tile", repeats)


def _replace_axes(b: Builder, x: Value, start: int, end: int, *sizes: Any) -> Value:
    rest = [x.shape(end)] if end < b.rank else []
    return x.reshape(*[0] * start, *sizes, *rest)
