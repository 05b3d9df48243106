"""Layers that rearrange one blob's values."""

from __future__ import annotations

import math

import numpy as np

from minicaffe.backends.ops import Array, Shape, identity
from minicaffe.errors import shape_text
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_axes, positive, wrong_shape
from minicaffe.layers.registry import register


class Reshaping(Layer):
    """The same values in the same order, in the shape that `shapes` gives."""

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


@register("Permute")
class Permute(Layer):
    """A transpose: axis i of the top is axis `order`[i] of the bottom. The rest follow in order. From SSD."""

    def order(self, rank: int) -> list[int]:
        listed = list(self.spec.permute_param.order)
        for index, axis in enumerate(listed):
            if axis >= rank or axis in listed[:index]:
                fault = f"out of range for a bottom with {rank} axes" if axis >= rank else "listed twice"
                raise self.error(f"permute_param.order.{index}", f"axis {axis} is {fault}")
        return listed + [axis for axis in range(rank) if axis not in listed]

    def shapes(self, x: Shape) -> Shape:
        return tuple(x[axis] for axis in self.order(len(x)))

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        return x.transpose(self.order(x.ndim)), None

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return dy.transpose(np.argsort(self.order(dy.ndim)).tolist())


@register("ShuffleChannel")
class ShuffleChannel(Layer):
    """Interleaves `group` runs of channels: channel k of run g becomes channel k `group` + g.

    From ShuffleNet.
    """

    def setup(self) -> None:
        self.group = positive(self, "shuffle_channel_param.group")

    def shapes(self, x: Shape) -> Shape:
        need_axes(self, 0, x, 2)
        if x[1] % self.group:
            raise wrong_shape(self, 0, x, f"have channels that divide into {self.group} groups")
        return x

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        return _interleave(run, x, self.group), None

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return _interleave(run, dy, max(dy.shape[1] // self.group, 1))


def _interleave(run: Run, x: Array, runs: int) -> Array:
    # Along the last axis, so that the result is channels-last, as the next convolution wants it.
    sources = np.arange(x.shape[1]).reshape(runs, -1).T.ravel()
    return run.xp.moveaxis(run.xp.take(run.xp.moveaxis(x, 1, -1), sources, axis=-1, mode="clip"), -1, 1)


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
