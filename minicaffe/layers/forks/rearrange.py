"""The forks' layers that move values about."""

from __future__ import annotations

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_axes, positive, wrong_shape
from minicaffe.layers.crop import Cropping, Region
from minicaffe.layers.exporting import END, Builder, Value
from minicaffe.layers.registry import register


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

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.transpose(*self.order(b.rank))


@register("ShuffleChannel")
class ShuffleChannel(Layer):
    """Interleaves `group` runs of channels: channel k of run g becomes channel k `group` + g.

    From ShuffleNet.
    """

    keeps_positions = True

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

    def to_onnx(self, b: Builder, x: Value) -> Value:
        group, channels = self.spec.shuffle_channel_param.group, b.bottom_shapes[0][1]
        return x.reshape(0, group, channels // group, -1).transpose(0, 2, 1, 3).reshape(x.shape())


def _interleave(run: Run, x: Array, runs: int) -> Array:
    # Along the last axis, so that the result is channels-last, as the next convolution wants it.
    sources = np.arange(x.shape[1]).reshape(runs, -1).T.ravel()
    return run.xp.moveaxis(run.xp.take(run.xp.moveaxis(x, 1, -1), sources, axis=-1, mode="clip"), -1, 1)


@register("CropCenter")
class CropCenter(Cropping):
    """Removes `crop_size`[i] entries from both ends of axis i. From waifu2x."""

    def region(self, x: Shape) -> Region:
        margins = self.spec.crop_center_param.crop_size
        if len(margins) != len(x):
            message = f"the bottom has {len(x)} axes and needs a crop_size for each, got {len(margins)}"
            raise self.error("crop_center_param.crop_size", message)
        if any(2 * margin > size for margin, size in zip(margins, x)):
            raise wrong_shape(self, 0, x, f"be large enough to lose {list(margins)} from both ends")
        return tuple(slice(margin, size - margin) for margin, size in zip(margins, x))

    def to_onnx(self, b: Builder, x: Value) -> Value:
        margins = list(self.spec.crop_center_param.crop_size)
        return x.op("Slice", margins, [-margin or END for margin in margins])
